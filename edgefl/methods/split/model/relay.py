"""Runs a model's parts one after another, wherever each lies. Importing this needs no torch."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgefl.methods.split.model.cut import Part, Placement, graph_file
from edgefl_models.examples import Batch
from edgefl_models.graphs import CacheShape, Engine

Outputs = list[NDArray[Any]]
# Takes a part's inputs, and how many positions a decoder has been given before them.
Stage = Callable[[Batch, int], Outputs]


class LocalStage:
    """A Stage on an engine that has the part's graph. It keeps a decoder's cache."""

    def __init__(self, engine: Engine, placement: Placement, part: Part) -> None:
        self._engine, self._causal, self._file = engine, placement.causal, graph_file(part)
        self._tensors = 2 * len(placement.layers[part])
        self._cache: Outputs = []

    def __call__(self, inputs: Batch, earlier: int) -> Outputs:
        if not self._causal:
            return self._engine.run(self._file, inputs)
        if not (earlier and self._tensors):
            _, heads, head_width = self._engine.cache_shape
            rows = len(inputs["hidden" if "hidden" in inputs else "ids"])
            blank = np.zeros((rows, heads, earlier, head_width), np.float32)
            self._cache = [blank] * max(1, self._tensors)
        past = {f"past_{place}": tensor for place, tensor in enumerate(self._cache)}
        output, *self._cache = self._engine.run(self._file, {**inputs, **past})
        return [output]


class Relay:
    """An Engine for the whole model. The cache that it hands out only counts positions."""

    cache_shape: CacheShape = (1, 1, 1)

    def __init__(self, placement: Placement, stages: Mapping[Part, Stage]) -> None:
        self._causal, self._stages = placement.causal, [stages[part] for part in placement.layers]

    def run(self, graph: str, inputs: Batch) -> Outputs:
        earlier = inputs["past_0"].shape[2] if self._causal else 0
        first, *others = self._stages
        outputs = first(inputs, earlier)
        rows, length, _ = outputs[0].shape
        places: Batch = {name: inputs[name] for name in ("mask", "positions") if name in inputs}
        for stage in others:
            outputs = stage({"hidden": outputs[0], **places}, earlier)
        counted = np.zeros((rows, 1, earlier + length, 1), np.float32)
        return [*outputs, counted] if self._causal else outputs
