"""The tasks that a job's data.task can choose. Loading one does not import torch."""

from edgefl_models.plugins import Registry
from edgefl_models.tasks.base import Task

TASKS: Registry[type[Task]] = Registry("edgefl.tasks", "data.task")
