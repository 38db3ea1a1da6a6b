"""How well a model does on a file."""

import math
from collections.abc import Callable

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from edgefl_models.errors import EdgeflError
from edgefl_models.examples import Indexes

LOWER_IS_BETTER = ("loss", "perplexity", "rmse", "mae")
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

    @property
    def stderr(self) -> float | None:
        """The standard error of `value`, if the task gives one."""
        return self.stderrs.get(self.metric)

    @property
    def baseline(self) -> float | None:
        """What `value` would be if every example got the commonest label, or the mean."""
        return self.baselines.get(self.metric)

    def by(self, metric: str | None) -> "Score":
        """The same result, with that metric as the one that counts."""
        if metric is None or metric == self.metric:
            return self
        others = {self.metric: self.value} | self.others
        if metric not in others:
            raise EdgeflError(
                f'data.metric is "{metric}", which the task does not report. '
                f"Choose from {', '.join(others)}."
            )
        value, higher = others.pop(metric), metric not in LOWER_IS_BETTER
        return replace(self, metric=metric, value=value, higher_is_better=higher, others=others)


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
