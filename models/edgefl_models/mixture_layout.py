"""A mixture's tensors, and their place in a bundle. This needs neither torch nor onnx."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from edgefl_models.spec import GRAPH_FILE, SPEC_FILE, WEIGHTS_FILE, ModelSpec, Parameter
from edgefl_models.weights import Weights
from edgefl_models.weights_file import lay_out, write_weights

EXPERTS, TRUNK, GATE = "experts/", "trunk/", "gate/"
GRAPH, TOP_K = "graph", "top_k"


class Mixture(NamedTuple):
    """The weights of a one-shot mixture: whole models as experts, behind a gate.

    `experts` holds each of the job's parameters, stacked along a new first axis. The gate reads
    the pooled features of the job's model under the weights `trunk`, in which an adapter that is
    left out adds nothing. Without a gate, the experts are weighted equally.
    """

    experts: Weights
    trunk: Weights
    gate: Weights
    top_k: int

    @property
    def size(self) -> int:
        return len(next(iter(self.experts.values())))

    def expert(self, index: int) -> Weights:
        return {name: tensor[index] for name, tensor in self.experts.items()}

    def tensors(self) -> Weights:
        parts = {EXPERTS: self.experts, TRUNK: self.trunk, GATE: self.gate}
        return {key + name: tensor for key, part in parts.items() for name, tensor in part.items()}

    def with_graph(self, graph: bytes) -> Weights:
        """The form in which it is handed around in the place of a plain model's weights."""
        top_k = np.array([self.top_k], np.float32)
        return {**self.tensors(), TOP_K: top_k, GRAPH: np.frombuffer(graph, np.uint8)}


def part(weights: Weights, prefix: str) -> Weights:
    return {key[len(prefix) :]: value for key, value in weights.items() if key.startswith(prefix)}


def mixture_in(weights: Weights) -> Mixture | None:
    if GRAPH not in weights:
        return None
    experts, trunk, gate = (part(weights, prefix) for prefix in (EXPERTS, TRUNK, GATE))
    return Mixture(experts, trunk, gate, int(weights[TOP_K][0]))


def stacked(experts: list[Weights]) -> Weights:
    return {name: np.stack([expert[name] for expert in experts]) for name in experts[0]}


def trunk_of(weights: Weights) -> Weights:
    """Without the head, and without adapters that have not been trained."""
    idle = {
        name.removesuffix("b") + half
        for name, tensor in weights.items()
        if name.endswith(".lora_b") and not tensor.any()
        for half in "ab"
    }
    return {n: t for n, t in weights.items() if not n.startswith("head.") and n not in idle}


def stored_parameters(spec: ModelSpec, mixture: Mixture) -> tuple[Parameter, ...]:
    """One model keeps its adapters as floats. Ten sets of them would outweigh the base."""
    adapted = bool(spec.train.lora_rank) and spec.train.bits < 32
    bits = {
        prefix + each.name: 8 if adapted and len(each.shape) == 2 else each.bits
        for each in spec.parameters
        for prefix in (EXPERTS, TRUNK)
    }
    return lay_out(
        Parameter(name=name, shape=tensor.shape, bits=bits.get(name, 32))
        for name, tensor in sorted(mixture.tensors().items())
    )


def write_mixture(spec: ModelSpec, mixture: Mixture, graph: bytes, folder: Path) -> None:
    """Replaces the files in which a mixture's bundle differs from its package."""
    parameters = stored_parameters(spec, mixture)
    described = replace(spec, parameters=parameters).encode()
    for name, content in ((SPEC_FILE, described), (GRAPH_FILE, graph)):
        (folder / name).unlink()  # it may be a link to the package's own
        (folder / name).write_bytes(content)
    write_weights(folder / WEIGHTS_FILE, parameters, mixture.tensors())
