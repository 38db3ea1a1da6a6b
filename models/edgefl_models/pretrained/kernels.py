"""Products of int8 matrices. Every kernel gives the same sums, so the choice is one of speed."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from edgefl_models.backbones.base import Runtime
from edgefl_models.pretrained.quantization import LARGEST

# (T, K) activations and (K, N) weights, maybe a transposed view, to (T, N) float32.
Kernel = Callable[[Tensor, Tensor], Tensor]

CLEAR_MARGIN = 1.3
_VALUES_AT_ONCE = 1 << 22


def _as_float(sums: Tensor) -> Tensor:
    return sums.view(torch.float32).copy_(sums)


def _torch(activations: Tensor, weights: Tensor) -> Tensor:
    return _as_float(torch._int_mm(activations, weights))


def _onnxruntime(activations: Tensor, weights: Tensor) -> Tensor:
    transposed = not weights.is_contiguous()
    inputs = {
        "activations": (activations.view(torch.uint8) ^ 128).numpy(),
        "weights": (weights.t() if transposed else weights).numpy(),
    }
    (sums,) = _session(transposed, torch.get_num_threads()).run(None, inputs)
    return _as_float(torch.from_numpy(sums))


@functools.cache
def _session(transposed: bool, threads: int) -> Any:
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        product (uint8[T, K] activations, int8[A, B] weights) => (int32[T, N] sums)
        <uint8 zero = {{128}}> {{
            upright = {"Transpose" if transposed else "Identity"}(weights)
            sums = MatMulInteger(activations, upright, zero)
        }}""")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_mem_pattern = options.enable_cpu_mem_arena = False  # shapes never repeat
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def _float(activations: Tensor, weights: Tensor) -> Tensor:
    x = activations.float()
    parts = [x @ part.float() for part in weights.split(_VALUES_AT_ONCE // len(weights), dim=1)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


KERNELS: dict[str, Kernel] = {"torch": _torch, "onnxruntime": _onnxruntime, "float": _float}


def kernel_for(runtime: Runtime) -> Kernel:
    if runtime.device.type != "cpu":
        return _float
    return KERNELS[runtime.choices.remember("integer kernel", fastest_kernel)]


@functools.cache
def fastest_kernel() -> str:
    """Of the kernels that are about as fast as the fastest, the first in the table."""
    seconds = {name: _seconds(kernel) for name, kernel in KERNELS.items()}
    return next(name for name in KERNELS if seconds[name] <= CLEAR_MARGIN * min(seconds.values()))


def _seconds(kernel: Kernel) -> float:
    """Times a forward and a backward product. A kernel whose sums overflow never wins."""
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (512, 384), generator=generator, dtype=torch.int8) * 2 - 1
    activations, weights = signs[:128] * 127, signs[128:] * LARGEST
    if not torch.equal(kernel(activations, weights), _float(activations, weights)):
        return math.inf
    best = math.inf
    for _ in range(5):
        started = time.thread_time()  # unlike the wall clock, blind to other programs
        kernel(activations, weights), kernel(activations, weights.t())
        best = min(best, time.thread_time() - started)
    return best


def scaled_product(x: Tensor, scale: Tensor, weights: Tensor, kernel: Kernel) -> Tensor:
    """(x * scale) @ weights. Each token is rounded to 8 bits on its own, so rows never interact."""
    x = x * scale
    step = torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True))
    step = step.div_(127).clamp_(min=1e-30)
    return kernel(x.div_(step).round_().to(torch.int8), weights).mul_(step)
