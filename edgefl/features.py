"""What a job may need of a device. A fleet never upgrades all at once."""

from edgefl_models.blueprint import FORMAT, Blueprint
from edgefl_models.tasks import TASKS

KNOWN = frozenset({f"kit:{FORMAT}", *(f"task:{task}" for task in TASKS)})


def needs_of(blueprint: Blueprint) -> tuple[str, ...]:
    """A new job key that a device must not ignore belongs here, whenever the job sets it."""
    return f"kit:{blueprint.format}", f"task:{blueprint.task}"
