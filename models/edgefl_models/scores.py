"""How well a model does on a file."""

from msgspec import Struct, field


class Score(Struct):
    """A model's result on a data set: its task's main metric, and others."""

    metric: str
    value: float
    higher_is_better: bool
    others: dict[str, float] = field(default_factory=dict)
    expert_shares: list[list[float]] = field(default_factory=list)  # by layer, then by expert
