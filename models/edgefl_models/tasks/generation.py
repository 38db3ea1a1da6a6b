"""Greedy generation, a token a step, with the earlier keys and values kept in a cache."""

from collections.abc import Sequence

import numpy as np

from edgefl_models.examples import Batch
from edgefl_models.graphs import Engine


def empty_past(engine: Engine, rows: int) -> Batch:
    tensors, heads, head_width = engine.cache_shape
    empty = np.zeros((rows, heads, 0, head_width), np.float32)
    return {f"past_{place}": empty for place in range(tensors)}


def generate(
    engine: Engine, graph: str, inputs: Batch, *, limit: int, ends: Sequence[int]
) -> list[list[int]]:
    """Continues `inputs["ids"]`, which has no padding. The other inputs go into every step."""
    written: list[list[int]] = [[] for _ in inputs["ids"]]
    writing = np.arange(len(written))
    inputs = {**inputs, **empty_past(engine, len(written))}
    for _ in range(limit):
        logits, *present = engine.run(graph, inputs)
        tokens = logits[:, -1].argmax(-1)
        inputs["ids"] = tokens[:, None]
        inputs.update({f"past_{place}": tensor for place, tensor in enumerate(present)})
        if not (going := ~np.isin(tokens, ends)).all():
            inputs = {name: array[going] for name, array in inputs.items()}
            writing, tokens = writing[going], tokens[going]
        if not len(writing):
            break
        for row, token in zip(writing.tolist(), tokens.tolist(), strict=True):
            written[row].append(token)
    return written
