"""The defences' names and strengths. Needs no torch."""

from collections.abc import Iterator
from typing import NamedTuple

from edgefl.methods.split.model.cut import Placement
from edgefl_models.errors import EdgeflError

NONE = "none"
LARGEST_SHARE = 0.999


class DefenceInfo(NamedTuple):
    """A defence's description. A greater strength hides more; the audit tries `strengths`."""

    title: str
    code: str
    strengths: tuple[float, ...]
    strongest: float = 100.0
    needs_text: bool = True
    needs_body: bool = False
    needs_training: bool = False
    learns: bool = False  # so it hides less in the first steps than in the last

    @property
    def default(self) -> float:
        return self.strengths[len(self.strengths) // 2]


_SHARES, _RATIOS = (0.2, 0.4, 0.6), (1, 2, 4)
DEFENCES = {
    "laplace": DefenceInfo("Laplace noise", "laplace:Laplace", _RATIOS, needs_text=False),
    "sparsify": DefenceInfo(
        "Sparsification", "sparsify:Sparsify", (0.9, 0.97, 0.99), LARGEST_SHARE, needs_text=False
    ),
    "santext": DefenceInfo("SanText", "replacement:SanText", _SHARES, 0.9),
    "custext": DefenceInfo("CusText", "replacement:CusText", _SHARES, 0.9),
    "rantext": DefenceInfo("RanText", "replacement:RanText", _SHARES, 0.9),
    "denoise": DefenceInfo(
        "Split-and-Denoise", "denoise:SplitAndDenoise", _RATIOS, needs_text=False, needs_body=True
    ),
    "adversarial": DefenceInfo(
        "Adversarial training",
        "adversarial:Adversarial",
        (2, 4, 8),
        needs_training=True,
        learns=True,
    ),
    "mid": DefenceInfo("MID", "mid:Bottleneck", (0.5, 1, 2), needs_text=False, learns=True),
    "obfuscator": DefenceInfo("TextObfuscator", "obfuscator:TextObfuscator", _RATIOS, learns=True),
}


def objections(name: str, strength: float | None) -> Iterator[str]:
    """To a job's split.defence and split.strength."""
    if name == NONE:
        if strength is not None:
            yield "split.strength is a defence's. Set split.defence, or leave it out."
    elif name not in DEFENCES:
        yield f'split.defence is "{name}". Choose from: {", ".join([NONE, *DEFENCES])}.'
    elif strength is not None and not 0 < strength <= DEFENCES[name].strongest:
        yield (
            f'split.strength is {strength:g}. For "{name}", give more than 0 and at most '
            f"{DEFENCES[name].strongest:g}."
        )


def misfit(name: str, placement: Placement) -> str | None:
    """Why a defence cannot work on a model, if it cannot."""
    entry = DEFENCES[name]
    if entry.needs_text and not placement.package.modality.reads_tokens:
        return "It works on tokens, and the inputs are numbers."
    if placement.causal and placement.remote != "body":
        return 'With shape "head-tail" the gateway gets the targets, which are the text.'
    if entry.needs_body and placement.remote != "body":
        return 'It cleans what the gateway returns, and with shape "head-tail" nothing does.'
    package = placement.package
    idle = package.spec.train.only == "head" or (package.adapters and not placement.layers["head"])
    if entry.needs_training and idle:
        return "It only trains the layers before the cut, and this job trains none of them."
    return None


def check_fit(name: str, placement: Placement) -> None:
    if name != NONE and (reason := misfit(name, placement)):
        others = [other for other in DEFENCES if not misfit(other, placement)]
        raise EdgeflError(
            f'split.defence is "{name}". {reason} Choose from: {", ".join([NONE, *others])}.'
        )
