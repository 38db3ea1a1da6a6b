"""How a published model uses its special tokens, where a model from scratch does otherwise."""

import msgspec
from msgspec.structs import replace

from edgefl_models.spec import ModelSpec

FEATURE = "special-tokens"


class SpecialTokens(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The value of a spec's feature. A spec that needs only the defaults has none."""

    start: tuple[int, ...] = ()  # these precede a decoder's text
    ends: tuple[int, ...] = ()  # these end a generation, as the vocabulary's own does
    in_text: bool = False  # one that a text spells out, such as a chat's marker, is one token
    spaced: bool = False  # the space before a token is written only after another token
    classifier: bool = False  # the published head answers, from the first or the last token

    @classmethod
    def of(cls, spec: ModelSpec) -> "SpecialTokens":
        return msgspec.convert(spec.features.get(FEATURE, {}), cls)

    def added_to(self, spec: ModelSpec) -> ModelSpec:
        value = msgspec.to_builtins(self)
        return replace(spec, features={**spec.features, FEATURE: value}) if value else spec
