"""How well a model does on a file."""

from msgspec import Struct, field
from msgspec.structs import replace

LOWER_IS_BETTER = ("loss", "perplexity", "rmse", "mae", "mse", "false_alarm_rate")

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
    irregular: dict[str, int] = field(default_factory=dict)  # what was read all the same
    far_out: int = 0  # examples with a number far outside the range of the job's sample

    @property
    def stderr(self) -> float | None:
        """The standard error of `value`, if the task gives one."""
        return self.stderrs.get(self.metric)

    @property
    def baseline(self) -> float | None:
        """What `value` would be if every example got the commonest label, or the mean."""
        return self.baselines.get(self.metric)

    def by(self, metric: str | None) -> "Score":
        """The same result, with that metric as the one that counts, if these data gave it."""
        if metric not in self.others:
            return self
        assert metric
        others = {self.metric: self.value} | self.others
        value, higher = others.pop(metric), metric not in LOWER_IS_BETTER
        return replace(self, metric=metric, value=value, higher_is_better=higher, others=others)
