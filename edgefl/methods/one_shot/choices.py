"""Settles what a one-shot job leaves open, and refuses a gate that cannot serve its model."""

from msgspec.structs import replace

from edgefl.job import Job
from edgefl.one_shot_settings import Gate, OneShotSettings
from edgefl_models.blueprint import Blueprint
from edgefl_models.errors import EdgeflError


def settle(job: Job, blueprint: Blueprint) -> OneShotSettings:
    settings, possible = job.one_shot, _possible_gates(blueprint)
    if settings.gate and settings.gate not in possible:
        raise EdgeflError(
            f'one_shot.gate "{settings.gate}" cannot serve {blueprint.task} with the model '
            f'"{blueprint.model.name}". Choose from: {", ".join(possible)}.'
        )
    # Centroids come from the rows themselves, and so are outside differential privacy.
    allowed = [gate for gate in possible if gate != "centroids" or job.privacy.epsilon is None]
    return replace(settings, gate=settings.gate or allowed[0])


def top_k(settings: OneShotSettings, experts: int) -> int:
    """A gate that has never seen a real row needs more experts to fall back on."""
    usual = experts // 2 + 1 if settings.gate == "generator" else 2
    return min(settings.top_k or usual, experts)


def _possible_gates(blueprint: Blueprint) -> tuple[Gate, ...]:
    """The best comes first."""
    if blueprint.task not in ("classify", "regress"):
        return ("average",)
    # The generator needs labels to aim at, and for text a table of embeddings that it knows.
    if blueprint.task == "regress" or (blueprint.code_sha256 and blueprint.input_kind == "text"):
        return "centroids", "uniform", "average"
    return "centroids", "generator", "uniform", "average"
