"""The architectures that a job's model.name can choose. Importing this needs no torch."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from edgefl_models.plugins import MissingPlugin, Registry
from edgefl_models.settings import PRETRAINED_PREFIX
from edgefl_models.spec import ModelSpec, Role

if TYPE_CHECKING:
    from edgefl_models.architectures.base import Backbone, Runtime

# How a job's model.name spells the architectures that take an argument.
_SPELLINGS = {"hf": "hf:NAME", "custom": "FILE.py:FUNCTION"}


class Architecture(Protocol):
    """A family of models: a module, or any object, with these two functions.

    It may also have a `Settings` attribute, a PluginSettings subclass for its own job table.
    """

    def prepare(
        self, folder: Path, spec: ModelSpec, role: Role, texts: Callable[[], list[str]]
    ) -> ModelSpec:
        """Runs once, at the gateway. Writes the tokenizer and any other files into the package.

        Returns the spec with its vocabulary, train.lr and train.lora_rank set, or refuses
        the model. `texts` gives the sample's texts, none if there is no sample.
        """

    def load(self, folder: Path, spec: ModelSpec, role: Role, runtime: Runtime) -> Backbone:
        """Builds the backbone from the package. The caller fills the trainable parameters."""


ARCHITECTURES: Registry[Architecture] = Registry("edgefl.architectures", "model.name")


def code_file(name: str) -> Path | None:
    """The file of a model named FILE.py:FUNCTION."""
    own = ".py:" in name and not name.startswith(PRETRAINED_PREFIX)
    return Path(name.rpartition(":")[0]) if own else None


def architecture_name(model_name: str) -> str:
    """The entry-point name for a job's model.name. It need not be installed."""
    return "custom" if code_file(model_name) else model_name.partition(":")[0]


def check_model_name(model_name: str) -> None:
    """Raises MissingPlugin unless an installed architecture takes it. Imports none of them."""
    name = architecture_name(model_name)
    lacks_argument = name in _SPELLINGS and not (
        model_name.startswith(PRETRAINED_PREFIX) or code_file(model_name)
    )
    if lacks_argument or name not in ARCHITECTURES:
        known = ", ".join(_SPELLINGS.get(each, each) for each in ARCHITECTURES)
        raise MissingPlugin(
            f'model.name is "{model_name}". Choose from: {known}. '
            "Or install the plugin that has it."
        )


def architecture(model_name: str) -> Architecture:
    check_model_name(model_name)
    return ARCHITECTURES[architecture_name(model_name)]
