"""The kinds of input that a job's data.modality can choose. Loading one does not import torch."""

from edgefl_models.modalities.base import Modality
from edgefl_models.plugins import Registry

MODALITIES: Registry[type[Modality]] = Registry("edgefl.modalities", "data.modality")
