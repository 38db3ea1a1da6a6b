"""The metrics that a job may choose, how sure a score is, and when to doubt it."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from edgefl_models.errors import EdgeflError
from edgefl_models.examples import TOO_FEW_FOR_A_WINDOW, Indexes
from edgefl_models.scores import LOWER_IS_BETTER, Metrics, Score

TASK_METRICS = {
    "classify": ("accuracy", "balanced_accuracy", "macro_f1", "loss"),
    "regress": ("rmse", "mae", "pearson"),
    "anomaly": ("auc", "f1", "loss"),
    "forecast": ("mse", "mae"),
    "masked-lm": ("loss", "perplexity", "accuracy"),
    "causal-lm": ("loss", "perplexity"),
    "seq2seq": ("bleu", "chrf"),
    "span-qa": ("f1", "exact_match"),
    "tag": ("f1", "precision", "recall", "exact_match", "accuracy", "loss"),
    "multi-label": ("f1", "macro_f1", "exact_match", "loss"),
    "chat": ("loss", "perplexity", "accuracy", "exact_match"),
}
NOTABLE_SHARE = 0.02  # of the scored examples
RESAMPLES = 200
MAX_RESAMPLED = 10_000
FEWEST_BLOCKS = 10


def check_metric(metric: str | None, known: Sequence[str]) -> None:
    if metric is not None and metric not in known:
        advice = f"Choose from {', '.join(known)}." if known else "Remove it."
        raise EdgeflError(f'data.metric is "{metric}", which the task does not offer. {advice}')


def bootstrapped(
    measure: Callable[[Indexes], Metrics], count: int, baselines: Metrics, block: int = 1
) -> Score:
    """A score with standard errors. `measure` scores the examples at some indexes.

    Its first metric is the one that counts. Where windows overlap, `block` neighbours are drawn
    together, as they are not independent.
    """
    others = measure(np.arange(count))
    random, size = np.random.default_rng(0), min(count, MAX_RESAMPLED)
    block = max(1, min(block, size // FEWEST_BLOCKS))
    firsts = (random.integers(count, size=(size // block, 1)) for _ in range(RESAMPLES))
    draws = [[*measure((each + np.arange(block)).ravel() % count).values()] for each in firsts]
    with np.errstate(invalid="ignore"):  # a model that diverged
        spreads = np.std(draws, axis=0) * math.sqrt(size / count)
    stderrs = {n: float(s) for n, s in zip(others, spreads, strict=True) if math.isfinite(s)}
    metric = next(iter(others))
    value, higher = others.pop(metric), metric not in LOWER_IS_BETTER
    return Score(metric, value, higher, others, [], count, stderrs, baselines)


def score_warnings(score: Score) -> list[str]:
    """Every reason that a score gives to doubt the model, or the score itscore."""
    found, baseline, sign = [], score.baseline, 1 if score.higher_is_better else -1
    if baseline is not None and not sign * score.value > sign * baseline:
        found.append(
            f"The {score.metric} of {score.value:.4f} is no better than the {baseline:.4f} "
            "that one answer for every input would score."
        )
    missed = [f'"{label}"' for label, recall in score.recalls.items() if not recall]
    if missed and score.metric in ("balanced_accuracy", "macro_f1"):
        more = f" and {len(missed) - 5} more" if missed[5:] else ""
        found.append(f"The model found no example of {', '.join(missed[:5])}{more}.")
    if score.far_out > NOTABLE_SHARE * score.examples:
        found.append(
            f"{score.far_out:,} of the {score.examples:,} scored examples lie far outside the "
            "data that the model was made for. `predict` lowers or withholds their answers."
        )
    found += [f"In the scored data, {why}: {n:,}." for why, n in score.irregular.items()]
    return found + [
        line
        for cause, line in left_out_lines(score).items()
        if score.left_out[cause] > NOTABLE_SHARE * score.examples and cause != TOO_FEW_FOR_A_WINDOW
    ]


def left_out_lines(score: Score) -> dict[str, str]:
    return {why: f"Left out of the score, {why}: {n:,}." for why, n in score.left_out.items()}
