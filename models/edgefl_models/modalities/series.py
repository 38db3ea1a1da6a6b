"""A window of sensor readings."""

from edgefl_models.modalities.base import Modality


class SeriesModality(Modality):
    """A window of sensor readings."""
