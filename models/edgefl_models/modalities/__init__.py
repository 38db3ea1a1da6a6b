"""The kinds of input that a job's data.modality can choose. Loading one does not import torch."""

from pathlib import Path

from edgefl_models.modalities.base import Modality
from edgefl_models.modalities.parsed import ParsedModality
from edgefl_models.plugins import Registry
from edgefl_models.spec import ModelSpec

__all__ = ["MODALITIES", "Modality", "ParsedModality", "modality_of"]

MODALITIES: Registry[type[Modality]] = Registry("edgefl.modalities", "data.modality")


def modality_of(spec: ModelSpec, folder: Path | None = None) -> Modality:
    return MODALITIES[spec.modality](spec, folder)
