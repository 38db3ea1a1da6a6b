"""A user's own torch model, named as FILE.py:FUNCTION. The job carries only the file's hash."""

import hashlib
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from edgefl_models.backbones import code_file
from edgefl_models.backbones.base import Backbone, Recipe, Runtime
from edgefl_models.blueprint import Blueprint, Role
from edgefl_models.errors import EdgeflError
from edgefl_models.text.vocabulary import write_tokenizer
from edgefl_models.training.defaults import tuning

SHORTEST_QUANTIZED_ROW = 16  # a scale for fewer values saves little


class Sizes(NamedTuple):
    """What the user's function is given."""

    width: int
    layers: int
    heads: int
    columns: int
    window: int | None
    vocabulary: int | None
    max_tokens: int


def prepare(
    folder: Path, blueprint: Blueprint, role: Role, texts: Callable[[], list[str]]
) -> Blueprint:
    name, train, tuned = blueprint.model.name, blueprint.train, tuning(blueprint)
    if role != "encoder" or train.lora_rank:
        raise EdgeflError(
            f'"{name}" is your own model. It can do classify, regress and span-qa, and takes no '
            "train.lora_rank. Change the job, or use a built-in or pretrained model."
        )
    path = code_file(name)
    assert path is not None
    if blueprint.input_kind == "text":
        vocabulary = write_tokenizer(folder, texts(), role, tuned.vocabulary)
        blueprint = replace(blueprint, vocabulary=vocabulary)
    return replace(
        blueprint,
        model=replace(blueprint.model, name=f"{path.name}:{name.rpartition(':')[2]}"),
        train=replace(train, lora_rank=0, lr=train.lr or tuned.lr),
        code_sha256=hashlib.sha256(_read(path)).hexdigest(),
    )


def load(folder: Path, blueprint: Blueprint, role: Role, runtime: Runtime) -> Backbone:
    model, path = blueprint.model, runtime.code
    file, _, function = model.name.rpartition(":")
    if path is None:
        raise EdgeflError(
            f"This job's model is in {file}, and code is never sent to a device. "
            "Copy the file here, and name it with --code."
        )
    source = _read(path)
    if hashlib.sha256(source).hexdigest() != blueprint.code_sha256:
        raise EdgeflError(
            f"{path} is not the job's {file}, whose SHA-256 is {blueprint.code_sha256}. "
            "Copy the file that the gateway was given."
        )
    vocabulary = blueprint.vocabulary.size if blueprint.vocabulary else None
    shape = (len(blueprint.inputs), blueprint.data.window, vocabulary, blueprint.max_tokens)
    torch.backends.mha.set_fastpath_enabled(False)  # its fused operators cannot be exported
    try:
        # Runs the bytes that were checked, not whatever the file holds by now.
        module = sys.modules["edgefl_own_model"] = types.ModuleType("edgefl_own_model")
        module.__file__ = str(path)
        exec(compile(source, path, "exec"), vars(module))
        built = getattr(module, function)(Sizes(model.width, model.layers, model.heads, *shape))
        return OwnModel(built, blueprint)
    except Exception as error:
        raise EdgeflError(f"{path}, {function}(): {error!r}. Fix the model.") from error


class OwnModel(Backbone):
    quantized_head = True

    def __init__(self, module: nn.Module, blueprint: Blueprint) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"it returns {type(module).__name__}, not a torch.nn.Module")
        if any(getattr(each, "track_running_stats", False) for each in module.modules()):
            raise TypeError("running statistics are not shared: use GroupNorm or LayerNorm")
        self.module, self.tuning = module, tuning(blueprint)
        self.label_smoothing, self.head_std = self.tuning.label_smoothing, self.tuning.head_std
        for tensor in module.parameters():
            quantized = tensor.ndim > 1 and tensor.shape[-1] >= SHORTEST_QUANTIZED_ROW
            tensor.recipe = Recipe(quantized=quantized, as_built=True)  # type: ignore[attr-defined]
        self.width = self._measure_width(blueprint)

    def lr_factor(self, progress: float) -> float:
        return self.tuning.lr_factor(progress)

    def encode(self, ids: Tensor, mask: Tensor, segments: Tensor | None = None) -> Tensor:
        return self.module(ids, mask)

    def encode_numbers(self, values: Tensor) -> Tensor:
        return self.module(values)

    @torch.no_grad()
    def _measure_width(self, blueprint: Blueprint) -> int:
        if blueprint.input_kind == "text":
            ids = torch.zeros(3, blueprint.max_tokens, dtype=torch.int64)
            shape, leading = self.encode(ids, ids == 0).shape, list(ids.shape)
        else:
            window = [blueprint.data.window] if blueprint.data.window else []
            values = torch.zeros(3, *window, len(blueprint.inputs))
            shape, leading = self.encode_numbers(values).shape, [3]
        if list(shape[:-1]) != leading:
            raise ValueError(f"its output has the shape {list(shape)}, not {[*leading, 'width']}")
        return shape[-1]


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise EdgeflError(f"{path}: {error.strerror}. Check the model file's path.") from error
