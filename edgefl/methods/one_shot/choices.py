"""Settles what a one-shot job leaves open, and refuses a gate that cannot serve its model."""

from msgspec.structs import replace

from edgefl.job import Job
from edgefl.method_settings import Gate, OneShotSettings
from edgefl_models.errors import EdgeflError
from edgefl_models.spec import ModelSpec

# The best comes first. An untrained model's features tell numbers apart, but hardly texts.
FOR_NUMBERS: tuple[Gate, ...] = ("centroids", "generator", "uniform", "average")
FOR_PRETRAINED_TEXT: tuple[Gate, ...] = ("centroids", "uniform", "generator", "average")
FOR_NEW_TEXT: tuple[Gate, ...] = ("uniform", "generator", "centroids", "average")


def resolve_settings(job: Job, spec: ModelSpec) -> OneShotSettings:
    settings, possible = job.one_shot, _possible_gates(spec)
    if settings.gate and settings.gate not in possible:
        raise EdgeflError(
            f'one_shot.gate "{settings.gate}" cannot serve {spec.task} with the model '
            f'"{spec.model.name}". Choose from: {", ".join(possible)}.'
        )
    # Centroids come from the rows themselves, and so are outside differential privacy.
    allowed = [gate for gate in possible if gate != "centroids" or job.privacy.epsilon is None]
    # Text is harder to make up, but each step costs seconds on a pretrained model.
    slow = spec.input_kind == "text" and not spec.model.pretrained
    steps = settings.generator_steps or (200 if slow else 60)
    return replace(settings, gate=settings.gate or allowed[0], generator_steps=steps)


def top_k(settings: OneShotSettings, experts: int) -> int:
    """A gate that has never seen a real row is too unsure to leave an expert out."""
    usual = experts if settings.gate == "generator" else 2
    return min(settings.top_k or usual, experts)


def _possible_gates(spec: ModelSpec) -> tuple[Gate, ...]:
    if spec.task not in ("classify", "regress"):
        return ("average",)
    text, gates = spec.input_kind == "text", FOR_NUMBERS
    if text:
        gates = FOR_PRETRAINED_TEXT if spec.model.pretrained else FOR_NEW_TEXT
    # The generator needs labels to aim at, and for text a table of embeddings that it knows.
    generates = spec.task == "classify" and not (text and spec.code_sha256)
    return tuple(gate for gate in gates if generates or gate != "generator")
