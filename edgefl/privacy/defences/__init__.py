"""What a device of a split job can do to the tokens, activations and gradients that it sends."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING

from edgefl.privacy.defences.catalogue import DEFENCES, NONE
from edgefl_models.errors import EdgeflError

if TYPE_CHECKING:
    from edgefl.privacy.defences.base import Defence
    from edgefl_models.backbones.base import Backbone
    from edgefl_models.kit import Kit


def make_defence(name: str, strength: float | None, kit: Kit, backbone: Backbone) -> Defence:
    """For one device, once its weights are loaded. Calling this loads torch."""
    from edgefl.privacy.defences.base import Defence
    from edgefl.privacy.defences.lexicon import Lexicon

    lexicon = Lexicon(kit, backbone)
    if name == NONE:
        return Defence(0.0, lexicon)
    entry = DEFENCES[name]
    if entry.needs_text and kit.blueprint.input_kind != "text":
        others = ", ".join(other for other, each in DEFENCES.items() if not each.needs_text)
        raise EdgeflError(
            f'split.defence "{name}" works on tokens, and the inputs are numbers. '
            f"Choose from: {others}."
        )
    return pkgutil.resolve_name(f"{__name__}.{entry.code}")(strength or entry.default, lexicon)
