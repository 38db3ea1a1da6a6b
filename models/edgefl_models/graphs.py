"""The inputs of a model's graphs, by name. torch and ONNX Runtime run them alike."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from edgefl_models.examples import Batch
from edgefl_models.spec import ModelSpec

CacheShape = tuple[int, int, int]  # tensors, heads, head width


class Engine(Protocol):
    @property
    def cache_shape(self) -> CacheShape: ...

    def run(self, graph: str, inputs: Batch) -> list[NDArray[Any]]:
        """Runs the graph of that file name. Inputs that it does not take are ignored."""


def dynamic_axes(name: str) -> dict[int, str]:
    if name in ("ids", "mask", "segments", "hidden"):
        return {0: "batch", 1: "length"}
    if name == "memory_mask":
        return {0: "batch", 1: "source_length"}
    if name.startswith("memory_"):
        return {0: "batch", 2: "source_length"}
    if name.startswith("past_"):
        return {0: "batch", 2: "past_length"}
    return {0: "masked" if name == "positions" else "batch"}


def made_up_input(name: str, spec: ModelSpec, engine: Engine) -> NDArray[Any]:
    """A small fixed input, for tracing a graph and for probing it."""
    rows = 3
    if name == "values":
        assert spec.input_scaling is not None
        window = [spec.data.window] if spec.data.window else []
        values = _wave(rows, *window, len(spec.inputs))
        scaling = spec.input_scaling
        return (values * scaling.spread + scaling.centre).astype(np.float32)
    length = min(4, max(2, spec.max_tokens // 2))
    if name == "ids":
        return (np.arange(1, rows * length + 1) * 7919 % spec.tokens.size).reshape(rows, -1)
    if name == "hidden":
        return _wave(rows, length, spec.model.width)
    if name == "mask":
        return np.ones((rows, length), bool)
    if name == "segments":
        return np.zeros((rows, length), np.int64)
    if name == "positions":
        return np.arange(2)
    if name == "memory_mask":
        return np.ones((rows, 5), bool)
    _, heads, head_width = engine.cache_shape
    earlier = 5 if name.startswith("memory_") else min(2, spec.max_tokens - length)
    return _wave(rows, heads, earlier, head_width)


def _wave(*shape: int) -> NDArray[np.float32]:
    return (np.arange(np.prod(shape)) * 37 % 101 / 50 - 1).astype(np.float32).reshape(shape)
