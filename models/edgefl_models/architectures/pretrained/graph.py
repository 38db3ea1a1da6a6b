"""How quantized matrices appear in an exported graph."""

from typing import Any

import torch
from torch import Tensor

from edgefl_models.architectures.pretrained.quantization import GROUP

_ONNX_FLOAT = 1


def _constant(graph: Any, value: Any, dtype: torch.dtype = torch.float32) -> Any:
    return graph.op("Constant", value_t=torch.tensor(value, dtype=dtype))


class ExportedProduct(torch.autograd.Function):
    """Stands for an integer product while a graph is traced. Only its shape is computed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> Tensor:
        *_, (outputs, _), _ = arguments
        return x.new_zeros(x.shape[0], outputs)

    @staticmethod
    def symbolic(
        graph: Any,
        x: Any,
        codes: Any,
        multipliers: Any,
        row_scale: Any,
        bias: Any,
        shape: tuple[int, int],
        by_row: bool,
    ) -> Any:
        result = x.type().with_sizes([None, shape[0]])
        if multipliers is None:
            codes = graph.op("Transpose", codes, perm_i=[1, 0]) if by_row else codes
            y = _product_8(graph, x, codes, row_scale, result)
        else:
            y = _product_4(graph, x, codes, multipliers, row_scale, shape).setType(result)
        return y if bias is None else graph.op("Add", y, bias)


def _product_8(graph: Any, x: Any, codes: Any, row_scale: Any, result: Any) -> Any:
    """ONNX Runtime's own dynamic quantization would share one scale among a batch's rows."""
    peak = graph.op("ReduceMax", graph.op("Abs", x), _constant(graph, [1], torch.int64))
    peak = graph.op("Add", peak, _constant(graph, 1e-28))
    step, zero = _constant(graph, 1 / 127), _constant(graph, 128, torch.uint8)
    rounded = graph.op("QuantizeLinear", graph.op("Div", x, peak), step, zero)
    y = graph.op("com.microsoft::MatMulIntegerToFloat", rounded, codes, step, row_scale, zero)
    return graph.op("Mul", y.setType(result), peak)


def _product_4(
    graph: Any, x: Any, codes: Any, multipliers: Any, row_scale: Any, shape: tuple[int, int]
) -> Any:
    scales = graph.op(
        "Mul",
        graph.op("Cast", multipliers, to_i=_ONNX_FLOAT),
        graph.op("Unsqueeze", row_scale, _constant(graph, [1], torch.int64)),
    )
    return graph.op(
        "com.microsoft::MatMulNBits", x, codes, scales,
        N_i=shape[0], K_i=shape[1], bits_i=4, block_size_i=GROUP, accuracy_level_i=4,
    )  # fmt: skip


def exported_unpack(codes: Tensor, multipliers: Tensor) -> Tensor:
    """(T, groups, GROUP / 2) bytes -> (T, groups * GROUP) floats, by looking each byte up."""
    halves = torch.tensor([[byte % 16 - 8.0, byte // 16 - 8.0] for byte in range(256)])
    return (halves[codes.long()] * multipliers.float()[:, :, None, None]).flatten(1)
