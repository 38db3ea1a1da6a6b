"""The labels that a job's devices agree on."""

from collections.abc import Iterable

from msgspec.structs import replace

from edgefl_models.errors import EdgeflError
from edgefl_models.spec import NUMBERED_LABELS, ModelSpec

MAX_LABELS = 20_000


def with_labels(spec: ModelSpec, found: Iterable[str] | None) -> ModelSpec:
    """The job's own, or else those found in its sample."""
    if not spec.labels and found is None:
        raise EdgeflError(
            "The job has no labels. List them in data.labels, or give a file with --sample."
        )
    labels = spec.labels or tuple(sorted(set(filter(str.strip, found or ()))))
    if not 2 <= len(labels) <= MAX_LABELS or len(set(labels)) < len(labels):
        raise EdgeflError(
            f'Column "{spec.data.target}" has {len(labels)} label(s). Classifying takes 2 to '
            f"{MAX_LABELS:,}, each named once. Check data.target and data.labels."
        )
    return replace(spec, data=replace(spec.data, labels=labels))


def with_listed_labels(spec: ModelSpec, found: Iterable[str] | None) -> ModelSpec:
    """For a task whose target is a list. The order of labels that are found means nothing."""
    numbered = {NUMBERED_LABELS: True} if spec.labels else {}
    return with_labels(replace(spec, input_metadata=spec.input_metadata | numbered), found)


def label_places(spec: ModelSpec) -> dict[str, int]:
    """Where the job lists names, a number in a list stands for the label at that place."""
    places = {label: place for place, label in enumerate(spec.labels)}
    if NUMBERED_LABELS not in spec.input_metadata or any(map(str.isdigit, places)):
        return places
    return places | {str(place): place for place in places.values()}
