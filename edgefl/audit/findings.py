"""What audit.json holds."""

from msgspec import Struct

FORMAT = 1


class Result(Struct, frozen=True):
    """`recovery`, `chance` and `control` are on one scale: 0 is a guess, and 1 is certain."""

    measure: str
    defence: str
    recovery: float
    score: float
    auc: float
    chance: float
    control: float
    leaks: bool


class DefenceResult(Struct, frozen=True):
    name: str
    score: float
    codec: str
    epsilon: float | None
    delta: float | None
    trainable_parameters: int


class Gap(Struct, frozen=True):
    """Without a `measure`, none was taken under that defence."""

    measure: str | None
    defence: str
    reason: str


class Findings(Struct, kw_only=True):
    format: int = FORMAT
    model: str
    task: str
    metric: str = ""
    devices: int
    rounds: int
    results: list[Result] = []
    defences: list[DefenceResult] = []
    not_measured: list[Gap] = []
    notes: list[str] = []
