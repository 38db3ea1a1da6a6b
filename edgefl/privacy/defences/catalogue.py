"""The defences' names and strengths. Needs no torch."""

from collections.abc import Iterator
from typing import NamedTuple

NONE = "none"
LARGEST_SHARE = 0.999


class Entry(NamedTuple):
    """A greater strength always hides more. The audit tries `strengths`."""

    title: str
    code: str
    strengths: tuple[float, ...]
    strongest: float = 100.0
    needs_text: bool = True

    @property
    def default(self) -> float:
        return self.strengths[len(self.strengths) // 2]


_SHARES = (0.1, 0.3, 0.6)
DEFENCES = {
    "laplace": Entry("Laplace noise", "laplace:Laplace", (1, 3, 6), needs_text=False),
    "sparsify": Entry(
        "Sparsification", "sparsify:Sparsify", (0.9, 0.98, 0.995), LARGEST_SHARE, needs_text=False
    ),
    "santext": Entry("SanText", "santext:SanText", _SHARES, 0.9),
    "custext": Entry("CusText", "custext:CusText", _SHARES, 0.9),
    "rantext": Entry("RanText", "rantext:RanText", _SHARES, 0.9),
    "denoise": Entry("Split-and-Denoise", "denoise:SplitAndDenoise", (1, 3, 6), needs_text=False),
    "adversarial": Entry("Adversarial training", "adversarial:Adversarial", (0.3, 3, 30)),
    "mid": Entry("MID", "mid:Bottleneck", (0.3, 3, 30), needs_text=False),
    "obfuscator": Entry("TextObfuscator", "obfuscator:TextObfuscator", (0.5, 1.5, 4)),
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
