"""How well a model does on a file."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from edgefl_models.errors import EdgeflError
from edgefl_models.examples import TOO_FEW_FOR_A_WINDOW, Indexes

TASK_METRICS = {
    "classify": ("accuracy", "balanced_accuracy", "macro_f1", "loss"),
    "regress": ("rmse", "mae", "pearson"),
    "masked-lm": ("loss", "perplexity", "accuracy"),
    "causal-lm": ("loss", "perplexity"),
    "seq2seq": ("bleu", "chrf"),
    "span-qa": ("f1", "exact_match"),
}
LOWER_IS_BETTER = ("loss", "perplexity", "rmse", "mae")
NOTABLE_SHARE = 0.02  # of the scored examples
RESAMPLES = 200
MAX_RESAMPLED = 10_000

Metrics = dict[str, float]


class Score(Struct):
    """A model's result on a data set: the metric that counts, and the task's others."""

    metric: str
    value: float
    higher_is_better: bool
    others: Metrics = field(default_factory=dict)
    expert_shares: list[list[float]] = field(default_factory=list)  # by layer, then by expert
    examples: int = 0  # how many were scored
    stderrs: Metrics = field(default_factory=dict)  # standard errors, of any of the metrics
    baselines: Metrics = field(default_factory=dict)  # of the best answer that ignores the inputs
    recalls: Metrics = field(default_factory=dict)  # of each label that the examples have
    left_out: dict[str, int] = field(default_factory=dict)  # of a file's rows, by cause
    far_out: int = 0  # examples with a number far outside the range of the job's sample

    @property
    def stderr(self) -> float | None:
        """The standard error of `value`, if the task gives one."""
        return self.stderrs.get(self.metric)

    @property
    def baseline(self) -> float | None:
        """What `value` would be if every example got the commonest label, or the mean."""
        return self.baselines.get(self.metric)

    def warnings(self) -> list[str]:
        """Every reason that it gives to doubt the model, or the score itself."""
        found, baseline, sign = [], self.baseline, 1 if self.higher_is_better else -1
        if baseline is not None and not sign * self.value > sign * baseline:
            found.append(
                f"The {self.metric} of {self.value:.4f} is no better than the {baseline:.4f} "
                "that one answer for every input would score."
            )
        missed = [f'"{label}"' for label, recall in self.recalls.items() if not recall]
        if missed and self.metric in ("balanced_accuracy", "macro_f1"):
            more = f" and {len(missed) - 5} more" if missed[5:] else ""
            found.append(f"The model found no example of {', '.join(missed[:5])}{more}.")
        if self.far_out > NOTABLE_SHARE * self.examples:
            found.append(
                f"{self.far_out:,} of the {self.examples:,} scored examples lie far outside the "
                "data that the model was made for. `predict` lowers or withholds their answers."
            )
        return found + [
            line
            for cause, line in self.left_out_lines().items()
            if self.left_out[cause] > NOTABLE_SHARE * self.examples
            and cause != TOO_FEW_FOR_A_WINDOW
        ]

    def left_out_lines(self) -> dict[str, str]:
        return {why: f"Left out of the score, {why}: {n:,}." for why, n in self.left_out.items()}

    def by(self, metric: str | None) -> "Score":
        """The same result, with that metric as the one that counts."""
        if metric is None or metric == self.metric:
            return self
        others = {self.metric: self.value} | self.others
        check_metric(metric, [*others])
        value, higher = others.pop(metric), metric not in LOWER_IS_BETTER
        return replace(self, metric=metric, value=value, higher_is_better=higher, others=others)


def check_metric(metric: str, known: Sequence[str]) -> None:
    if metric not in known:
        advice = f"Choose from {', '.join(known)}." if known else "Remove it."
        raise EdgeflError(f'data.metric is "{metric}", which the task does not offer. {advice}')


def bootstrapped(measure: Callable[[Indexes], Metrics], count: int, baselines: Metrics) -> Score:
    """A score with standard errors. `measure` scores the examples at some indexes.

    Its first metric is the one that counts.
    """
    others = measure(np.arange(count))
    random, size = np.random.default_rng(0), min(count, MAX_RESAMPLED)
    draws = [[*measure(random.integers(count, size=size)).values()] for _ in range(RESAMPLES)]
    with np.errstate(invalid="ignore"):  # a model that diverged
        spreads = np.std(draws, axis=0) * math.sqrt(size / count)
    stderrs = {n: float(s) for n, s in zip(others, spreads, strict=True) if math.isfinite(s)}
    metric = next(iter(others))
    value, higher = others.pop(metric), metric not in LOWER_IS_BETTER
    return Score(metric, value, higher, others, [], count, stderrs, baselines)
