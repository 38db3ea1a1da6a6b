"""The architectures that a job's model.name can choose. Importing this needs no torch."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

from edgefl_models.errors import EdgeflError
from edgefl_models.settings import PRETRAINED_PREFIX
from edgefl_models.spec import ModelSpec, Role

if TYPE_CHECKING:
    from edgefl_models.architectures.base import Backbone, Runtime

ARCHITECTURES = {
    "transformer": "edgefl_models.architectures.transformer",
    "moe": "edgefl_models.architectures.moe",
    "hf:NAME": "edgefl_models.architectures.pretrained.architecture",
    "FILE.py:FUNCTION": "edgefl_models.architectures.custom",
}


class Architecture(Protocol):
    """What each module in the table provides."""

    def prepare(
        self, folder: Path, spec: ModelSpec, role: Role, texts: Callable[[], list[str]]
    ) -> ModelSpec:
        """Runs once, at the gateway. Writes the tokenizer and any other files into the package.

        Returns the spec with its vocabulary, train.lr and train.lora_rank set, or refuses
        the model. `texts` gives the sample's texts, none if there is no sample.
        """

    def load(self, folder: Path, spec: ModelSpec, role: Role, runtime: Runtime) -> Backbone:
        """Builds the backbone from the package. The caller fills the trainable parameters."""


def code_file(name: str) -> Path | None:
    """The file of a model named FILE.py:FUNCTION."""
    own = ".py:" in name and not name.startswith(PRETRAINED_PREFIX)
    return Path(name.rpartition(":")[0]) if own else None


def architecture_module(name: str) -> str:
    if name.startswith(PRETRAINED_PREFIX):
        name = "hf:NAME"
    elif code_file(name):
        name = "FILE.py:FUNCTION"
    if name not in ARCHITECTURES:
        raise EdgeflError(f'model.name is "{name}". Choose from: {", ".join(ARCHITECTURES)}.')
    return ARCHITECTURES[name]


def architecture(name: str) -> Architecture:
    return cast(Architecture, importlib.import_module(architecture_module(name)))
