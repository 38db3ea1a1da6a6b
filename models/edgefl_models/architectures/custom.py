"""A user's own torch model, named as FILE.py:FUNCTION. The job carries only the file's hash."""

import hashlib
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from edgefl_models.architectures import batch_norm, code_file
from edgefl_models.architectures.base import Backbone, Runtime, check_size, prepare_from_scratch
from edgefl_models.architectures.batch_norm import BATCH_NORM, RunningStatistics
from edgefl_models.errors import EdgeflError
from edgefl_models.modalities import modality_of
from edgefl_models.parameters import Recipe
from edgefl_models.spec import ModelSpec, Role

SHORTEST_QUANTIZED_ROW = 16  # a scale for fewer values saves little
FLAT_KERNELS = "flat-kernels"  # a spec's feature
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Sizes(NamedTuple):
    """The job's sizes, which the user's function is given."""

    width: int
    layers: int
    heads: int
    columns: int
    window: int | None
    vocabulary: int | None
    max_tokens: int
    shape: tuple[int, ...]  # of one example


def prepare(folder: Path, spec: ModelSpec, role: Role, texts: Callable[[], list[str]]) -> ModelSpec:
    name = spec.model.name
    if role != "encoder" or spec.train.lora_rank:
        raise EdgeflError(
            f'"{name}" is a custom model. It cannot predict tokens, and takes no '
            "train.lora_rank. Change the job, or use a built-in or pretrained model."
        )
    path = code_file(name)
    assert path is not None
    spec = replace(
        prepare_from_scratch(folder, spec, role, texts),
        model=replace(spec.model, name=f"{path.name}:{name.rpartition(':')[2]}"),
        code_sha256=hashlib.sha256(_read(path)).hexdigest(),
    )
    try:
        with _building(spec, Runtime(code=path)) as build, torch.device("meta"):
            module = build()
    except EdgeflError:  # it reads its tensors' values, or has a fault that this will name
        with _building(spec, Runtime(code=path)) as build:
            module = build()
    if not isinstance(module, nn.Module):
        return spec
    check_size(module, spec)
    features = dict(spec.features)
    if layers := batch_norm.layers_of(module):
        features[BATCH_NORM] = "frozen" if all(map(batch_norm.is_frozen, layers)) else "shared"
    # Any other model may have to start from one whose kernels were not flat.
    is_new = layers or spec.modality in ("image", "audio")
    if is_new and any(isinstance(each, _CONVOLUTIONS) for each in module.modules()):
        features[FLAT_KERNELS] = True
    return replace(spec, features=features)


def load(folder: Path, spec: ModelSpec, role: Role, runtime: Runtime) -> Backbone:
    with _building(spec, runtime) as build:
        return CustomModel(build(), spec)


@contextmanager
def _building(spec: ModelSpec, runtime: Runtime) -> Iterator[Callable[[], nn.Module]]:
    """Runs the user's file, and yields its function with the job's sizes filled in."""
    model, path = spec.model, runtime.code
    file, _, function = model.name.rpartition(":")
    if path is None:
        raise EdgeflError(
            f"This job's model is in {file}, and code is never sent to a device. "
            "Copy the file here, and name it with --code."
        )
    source = _read(path)
    if hashlib.sha256(source).hexdigest() != spec.code_sha256:
        raise EdgeflError(
            f"{path} is not the job's {file}, whose SHA-256 is {spec.code_sha256}. "
            "Copy the file that the gateway was given."
        )
    vocabulary = spec.vocabulary.size if spec.vocabulary else None
    shape = (
        len(modality_of(spec).channels),
        spec.data.window,
        vocabulary,
        spec.max_tokens,
        modality_of(spec).shape,
    )
    torch.backends.mha.set_fastpath_enabled(False)  # its fused operators cannot be exported
    if (beside := str(path.absolute().parent)) not in sys.path:
        sys.path.append(beside)
    module = sys.modules["edgefl_own_model"] = types.ModuleType("edgefl_own_model")
    module.__file__ = str(path)
    # Frozen values never travel, so every party has to draw the same ones.
    with blaming(path), torch.random.fork_rng(devices=[]):
        torch.manual_seed(runtime.building_seed)
        # Runs the bytes that were checked, not whatever the file holds by now.
        exec(compile(source, path, "exec"), vars(module))
        if not callable(build := getattr(module, function, None)):
            raise NameError(f"it defines no function {function}")
        yield partial(build, Sizes(model.width, model.layers, model.heads, *shape))


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turns a failure of the user's code into an error that names its line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        cause = f"{type(error).__name__}: {error}".rstrip(".")
        raise EdgeflError(f"{place}: {cause}. Fix the model.") from error


class CustomModel(Backbone):
    """A backbone around the module that the user's function builds."""

    quantized_head = True

    def __init__(self, module: nn.Module, spec: ModelSpec) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"it returns {type(module).__name__}, not a torch.nn.Module")
        self.statistics = [*map(RunningStatistics, batch_norm.layers_of(module))]
        if FLAT_KERNELS in spec.features:
            _flatten_kernels(module)
        self.module, self.tuning = module, modality_of(spec).tuning
        self.label_smoothing, self.head_std = self.tuning.label_smoothing, self.tuning.head_std
        for name, tensor in module.named_parameters():
            if tensor.requires_grad and tensor.dtype != torch.float32:
                raise TypeError(f"its parameter {name} is {tensor.dtype}, not torch.float32")
            quantized = tensor.ndim > 1 and tensor.shape[-1] >= SHORTEST_QUANTIZED_ROW
            measured = name.endswith(batch_norm.STATISTICS)
            tensor.recipe = Recipe(quantized=quantized, as_built=True, measured=measured)  # type: ignore[attr-defined]
        self.width = self._measure_width(spec)

    def lr_factor(self, progress: float) -> float:
        return self.tuning.lr_factor(progress)

    def begin_round(self, progress: float) -> None:
        for each in self.statistics:
            each.is_held = progress >= batch_norm.HELD_FROM

    def encode(self, ids: Tensor, mask: Tensor, segments: Tensor | None = None) -> Tensor:
        return self.module(ids, mask)

    def encode_numbers(self, values: Tensor) -> Tensor:
        return self.module(values)

    @torch.no_grad()
    def _measure_width(self, spec: ModelSpec) -> int:
        modality = modality_of(spec)
        inputs = [*map(torch.from_numpy, modality.largest_batch(3).values())]
        output = self.module.eval()(*inputs)
        leading = [3, modality.max_tokens] if modality.reads_tokens else [3]
        if not isinstance(output, Tensor):
            raise TypeError(f"its output is a {type(output).__name__}, not a tensor")
        if output.dtype != torch.float32:
            raise TypeError(f"its output is {output.dtype}, not torch.float32")
        if (shape := list(output.shape))[:-1] != leading:
            raise ValueError(f"its output has the shape {shape}, not {[*leading, 'features']}")
        return shape[-1]


class _Kernel(nn.Module):
    """A convolution's weight, from a matrix with a row for each output channel."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, matrix: Tensor) -> Tensor:
        return matrix.reshape(self.shape)

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight.flatten(1)


def _flatten_kernels(module: nn.Module) -> None:
    """Quantizing and the codecs work on a tensor's last axis, which in a kernel is too short."""
    layers = [each for each in module.modules() if isinstance(each, _CONVOLUTIONS)]
    for layer, shape in [(each, each.weight.shape) for each in layers]:
        if isinstance(layer.weight, nn.Parameter) and layer.weight.requires_grad:
            register_parametrization(layer, "weight", _Kernel(shape), unsafe=True)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise EdgeflError(f"{path}: {error.strerror}. Check the model file's path.") from error
