"""Points a traced graph at the files that will hold its tensors."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import onnx
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from edgefl_models.spec import BASE_FILE, WEIGHTS_FILE, Parameter
from edgefl_models.weights_file import scale_bytes, value_bytes

_TYPES = {32: TensorProto.FLOAT, 8: TensorProto.INT8, 4: TensorProto.INT4}


def link_tensors(
    graph: onnx.GraphProto,
    folder: Path,
    parameters: Iterable[Parameter],
    tensors: Mapping[str, Tensor],
    prefix: str,
) -> None:
    """Makes initializers of the inputs whose names are `prefix` and a key of `tensors`."""
    trainable = {parameter.name: parameter for parameter in parameters}
    frozen = _base_places(folder / BASE_FILE)
    used = {name for node in graph.node for name in node.input}
    dequantizing: list[onnx.NodeProto] = []
    for value in list(graph.input):
        if not value.name.startswith(prefix):
            continue
        graph.input.remove(value)
        if value.name not in used:
            continue
        key = value.name.removeprefix(prefix)
        if key in trainable:
            dequantizing += link_parameter(graph, value.name, trainable[key])
        elif key in frozen:
            kind, shape = value.type.tensor_type.elem_type, tensors[key].shape
            graph.initializer.append(_external(value.name, kind, shape, BASE_FILE, *frozen[key]))
        else:
            graph.initializer.append(numpy_helper.from_array(tensors[key].numpy(), value.name))
    for place, node in enumerate(dequantizing):
        graph.node.insert(place, node)


def link_parameter(graph: onnx.GraphProto, name: str, stored: Parameter) -> list[onnx.NodeProto]:
    """Returns the nodes that turn a quantized parameter into the float tensor `name`."""
    kind, start, size = _TYPES[stored.bits], stored.offset, value_bytes(stored)
    if stored.bits == 32:
        graph.initializer.append(_external(name, kind, stored.shape, WEIGHTS_FILE, start, size))
        return []
    levels, scales, shape, flat = (f"{name}:{part}" for part in ("levels", "scales", "shape", "2d"))
    skip = scale_bytes(stored)
    rows = skip // 4
    graph.initializer.extend(
        [
            _external(scales, TensorProto.FLOAT, [rows], WEIGHTS_FILE, start, skip),
            _external(levels, kind, [rows, stored.shape[-1]], WEIGHTS_FILE, start + skip, size),
        ]
    )
    # Matrices are reshaped too: ONNX Runtime 1.23 breaks a graph that dequantizes, then transposes.
    dimensions = helper.make_tensor(shape, TensorProto.INT64, [len(stored.shape)], stored.shape)
    graph.initializer.append(dimensions)
    return [
        helper.make_node("DequantizeLinear", [levels, scales], [flat], axis=0),
        helper.make_node("Reshape", [flat, shape], [name]),
    ]


def _external(
    name: str, kind: int, shape: Sequence[int], file: str, offset: int, length: int
) -> TensorProto:
    tensor = TensorProto(name=name, data_type=kind, dims=shape, data_location=TensorProto.EXTERNAL)
    for key, value in {"location": file, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def _base_places(path: Path) -> dict[str, tuple[int, int]]:
    """The offset and length of each tensor of a safetensors file, by its name in the network."""
    if not path.exists():
        return {}
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    header.pop("__metadata__", None)
    spans = {f"backbone.{name}": entry["data_offsets"] for name, entry in header.items()}
    return {name: (data_start + begin, end - begin) for name, (begin, end) in spans.items()}
