"""A row of numbers."""

from edgefl_models.modalities.base import Modality


class TableModality(Modality):
    """A row of numbers."""
