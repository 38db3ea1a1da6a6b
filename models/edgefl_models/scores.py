"""How well a model does on a file."""

from msgspec import Struct, field


class Score(Struct):
    metric: str
    value: float
    higher_is_better: bool
    others: dict[str, float] = field(default_factory=dict)
    expert_shares: list[list[float]] = field(default_factory=list)  # by layer, then by expert
