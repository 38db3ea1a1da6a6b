"""What audit.json holds for a split job, or for pooled experts."""

from msgspec import Struct

from edgefl.audit.findings import FORMAT, Gap
from edgefl.methods.split.defences.catalogue import NONE

VANILLA, RELAXED, BISR = INVERSIONS = ("vanilla-inversion", "relaxed-inversion", "bisr")
BATCH_LABELS, NORM_SCORING = "batch-labels", "norm-scoring"
MEASURES = (*INVERSIONS, BATCH_LABELS, NORM_SCORING)


class Setting(Struct, frozen=True):
    """A defence at one strength."""

    defence: str = NONE
    strength: float | None = None

    def __str__(self) -> str:
        return self.defence if self.strength is None else f"{self.defence} {self.strength:g}"


class Excerpt(Struct, frozen=True):
    """A text, beside what an attack made of it."""

    original: str
    recovered: str


class Leak(Struct, kw_only=True):
    """The attacks' results. `recovery` is the strongest's; `controls` are of shuffled rows."""

    recovery: float
    measures: dict[str, float]
    controls: dict[str, float] = {}
    excerpts: list[Excerpt] = []


class DefenceTrial(Struct, kw_only=True):
    """One trial's result. `score` is with the defence at work, and `bundle_score` without it."""

    setting: Setting
    score: float
    bundle_score: float
    leak: Leak
    cost: float = 0.0
    dcs: float = 0.0


class AttackResult(Struct, frozen=True, omit_defaults=True):
    """One attack's recovery under one setting."""

    measure: str
    defence: str
    recovery: float
    score: float
    strength: float | None = None
    control: float | None = None
    layer: int | None = None
    round: int | None = None


class Effort(Struct, frozen=True):
    """The work of one trial. `attacked` counts tokens."""

    steps: int
    scored_rows: int
    attacked: int


class ActivationFindings(Struct, kw_only=True):
    """The fields that both audits of activations have."""

    format: int = FORMAT
    method: str
    model: str
    task: str
    metric: str
    results: list[AttackResult]
    not_measured: list[Gap]
    notes: list[str]


class SplitFindings(ActivationFindings, kw_only=True):
    """A split job's audit. `ranking` has the best first; `confirmed` repeats a few, for longer."""

    cut: str
    effort: Effort
    ranking: list[DefenceTrial]
    confirming_effort: Effort
    confirmed: list[DefenceTrial]
    halving: Setting | None
    verdict: list[str]
    job_lines: list[str]


class HostView(Struct, frozen=True):
    """A host's attack on one layer, counted from 1, after so many rounds."""

    layer: int
    round: int
    score: float
    leak: Leak


class PooledFindings(ActivationFindings, kw_only=True):
    """The audit of pooled experts."""

    views: list[HostView]
    verdict: list[str]


def results_of(leak: Leak, setting: Setting, score: float, **place: int) -> list[AttackResult]:
    return [
        AttackResult(
            name, setting.defence, found, score, setting.strength, leak.controls.get(name), **place
        )
        for name, found in leak.measures.items()
    ]
