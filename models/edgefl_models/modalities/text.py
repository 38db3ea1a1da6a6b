"""One text, or a pair."""

from edgefl_models.modalities.base import Modality


class TextModality(Modality):
    """One text, or a pair."""
