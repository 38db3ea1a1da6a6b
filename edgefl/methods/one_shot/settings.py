"""The job's [one_shot] table, what a single upload rules out, and the gates that suit a model."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from edgefl.job import Job
from edgefl.job.conflicts import ruled_out
from edgefl_models.errors import EdgeflError
from edgefl_models.modalities import modality_of
from edgefl_models.plugins import PluginSettings
from edgefl_models.spec import ModelSpec

Gate = Literal["centroids", "generator", "uniform", "average"]

# The best comes first. An untrained model's features tell numbers apart, but hardly texts.
FOR_NUMBERS: tuple[Gate, ...] = ("centroids", "generator", "uniform", "average")
FOR_PRETRAINED_TEXT: tuple[Gate, ...] = ("centroids", "uniform", "generator", "average")
FOR_NEW_TEXT: tuple[Gate, ...] = ("uniform", "generator", "centroids", "average")


class OneShotSettings(PluginSettings, frozen=True, kw_only=True):
    """The [one_shot] table. None is chosen from the model."""

    table = "one_shot"

    gate: Gate | None = None
    top_k: Annotated[int, Meta(ge=1, le=256)] | None = None
    centroids: Annotated[int, Meta(ge=1, le=256)] = 64
    min_cluster: Annotated[int, Meta(ge=2, le=4096)] = 8
    generator_steps: Annotated[int, Meta(ge=1, le=100_000)] | None = None


_RULED_OUT = {
    "privacy.secure_sum privacy.unit aggregate.rule aggregate.norm_bound "
    "aggregate.optimizer": "keeps each device's model as an expert",
    "exchange.keep_down": "passes the uploads on as they are",
    "exchange.momentum round.buffer round.sample round.staleness round.new_rows "
    "simulate.faults.away": "has each device train and upload once",
}


def conflicts_of(job: Job) -> Iterator[str]:
    yield from ruled_out(job, 'method "one-shot"', _RULED_OUT)
    if job.exchange.codec not in ("kmeans", "none", "auto"):
        yield (
            f'exchange.codec "{job.exchange.codec}" needs later rounds to make up for what it '
            'drops, and method "one-shot" has none. Choose "kmeans" or "none".'
        )
    if OneShotSettings.of(job).gate == "centroids" and job.privacy.epsilon is not None:
        yield (
            'one_shot.gate "centroids" sends means of the rows without noise, which '
            "privacy.epsilon would not cover. Choose another gate."
        )


def resolve_settings(job: Job, spec: ModelSpec) -> OneShotSettings:
    settings, possible = OneShotSettings.of(job), _possible_gates(spec)
    if settings.gate and settings.gate not in possible:
        raise EdgeflError(
            f'one_shot.gate "{settings.gate}" cannot serve {spec.task} with the model '
            f'"{spec.model.name}". Choose from: {", ".join(possible)}.'
        )
    # Centroids come from the rows themselves, and so are outside differential privacy.
    allowed = [gate for gate in possible if gate != "centroids" or job.privacy.epsilon is None]
    # Text is harder to make up, but each step costs seconds on a pretrained model.
    slow = modality_of(spec).reads_tokens and not spec.model.pretrained
    steps = settings.generator_steps or (200 if slow else 60)
    return replace(settings, gate=settings.gate or allowed[0], generator_steps=steps)


def top_k(settings: OneShotSettings, experts: int) -> int:
    """A gate that has never seen a real row is too unsure to leave an expert out."""
    usual = experts if settings.gate == "generator" else 2
    return min(settings.top_k or usual, experts)


def _possible_gates(spec: ModelSpec) -> tuple[Gate, ...]:
    if spec.task not in ("classify", "regress"):
        return ("average",)
    text, gates = modality_of(spec).reads_tokens, FOR_NUMBERS
    if text:
        gates = FOR_PRETRAINED_TEXT if spec.model.pretrained else FOR_NEW_TEXT
    # The generator needs labels to aim at, and for text a table of embeddings that it knows.
    generates = spec.task == "classify" and not (text and spec.code_sha256)
    return tuple(gate for gate in gates if generates or gate != "generator")
