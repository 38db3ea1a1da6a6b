"""What a device of a split job can do to the tokens, activations and gradients that it sends."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING

from edgefl.methods.split.defences.catalogue import DEFENCES, NONE, check_fit

if TYPE_CHECKING:
    from edgefl.methods.split.model.guard import Guard
    from edgefl.methods.split.model.parts import Parts


def make_defence(name: str, strength: float | None, device: Parts) -> Guard:
    """For `device.guard`. Calling this loads torch."""
    from edgefl.methods.split.defences.lexicon import TokenEmbeddings
    from edgefl.methods.split.model.guard import Guard

    if name == NONE:
        return Guard()
    check_fit(name, device.placement)
    entry = DEFENCES[name]
    kind = pkgutil.resolve_name(f"{__name__}.{entry.code}")
    return kind(strength or entry.default, TokenEmbeddings(device.placement.package, device))
