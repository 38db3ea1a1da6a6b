"""Products of int8 matrices. Every kernel gives the same sums, so the choice is one of speed."""

import functools
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from edgefl_models.architectures.base import Runtime
from edgefl_models.architectures.pretrained.quantization import LARGEST

# From (T, K) activations and (K, N) weights, maybe a transposed view, into (T, N) float32.
Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]

CLEAR_MARGIN = 1.3
VECTORIZED_GAIN = 2.5  # over floats; only with instructions made for int8
_VALUES_AT_ONCE = 1 << 22
_held = threading.local()


def _torch(activations: Tensor, weights: Tensor, out: Tensor) -> Tensor:
    return out.copy_(torch._int_mm(activations, weights, out=out.view(torch.int32)))


def _onnxruntime(activations: Tensor, weights: Tensor, out: Tensor) -> Tensor:
    transposed = not weights.is_contiguous()
    inputs = {
        "activations": (activations.view(torch.uint8) ^ 128).numpy(),
        "weights": (weights.t() if transposed else weights).numpy(),
    }
    (sums,) = _session(transposed, torch.get_num_threads()).run(None, inputs)
    return out.copy_(torch.from_numpy(sums))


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


def _float(activations: Tensor, weights: Tensor, out: Tensor) -> Tensor:
    x, columns = activations.float(), _VALUES_AT_ONCE // len(weights)
    for part, sums in zip(weights.split(columns, dim=1), out.split(columns, dim=1), strict=True):
        torch.mm(x, part.float(), out=sums)
    return out


KERNELS: dict[str, Kernel] = {"torch": _torch, "onnxruntime": _onnxruntime, "float": _float}


def kernel_for(runtime: Runtime) -> Kernel:
    if runtime.device.type != "cpu":
        return _float
    return KERNELS[runtime.choices.remember("integer kernel", fastest_kernel)]


@functools.cache
def fastest_kernel() -> str:
    """Of the kernels that are about as fast as the fastest, the first in the table."""
    seconds = {name: _seconds(KERNELS[name]) for name in ("torch", "float")}
    if seconds["torch"] * VECTORIZED_GAIN <= seconds["float"]:
        return "torch"  # without loading ONNX Runtime, which takes 50 MB
    seconds["onnxruntime"] = _seconds(_onnxruntime)
    return next(name for name in KERNELS if seconds[name] <= CLEAR_MARGIN * min(seconds.values()))


def _seconds(kernel: Kernel) -> float:
    """Times a forward and a backward product. A kernel whose sums overflow never wins."""
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (512, 384), generator=generator, dtype=torch.int8) * 2 - 1
    activations, weights = signs[:128] * 127, signs[128:] * LARGEST
    out = torch.empty(128, 384)
    if not torch.equal(kernel(activations, weights, out), activations.float() @ weights.float()):
        return math.inf
    best = math.inf
    for _ in range(5):
        started = time.thread_time()  # unlike the wall clock, blind to other programs
        kernel(activations, weights, out)
        kernel(activations, weights.t(), out)
        best = min(best, time.thread_time() - started)
    return best


def scaled_product(
    x: Tensor, scale: Tensor, weights: Tensor, kernel: Kernel, out: Tensor | None = None
) -> Tensor:
    """(x * scale) @ weights. Each token is rounded to 8 bits on its own, so rows never interact."""
    x = torch.mul(x, scale, out=scratch("scaled", x, len(scale)))
    step = torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True))
    step = step.div_(127).clamp_(min=1e-30)
    rounded = scratch("rounded", x, len(scale), torch.int8).copy_(x.div_(step).round_())
    out = x.new_empty(len(x), weights.shape[1]) if out is None else out
    return kernel(rounded, weights, out).mul_(step)


def scratch(use: str, like: Tensor, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """(len(like), width), valid until this thread next asks for the same use.

    Fresh tensors for short-lived values would leave the heap full of holes between those that the
    backward pass keeps: a third of the process, with a page fault for each new page.
    """
    buffers, shape, key = vars(_held), (len(like), width), f"{use} {like.device}"
    size = math.prod(shape)
    if key not in buffers or len(buffers[key]) < size:
        # With room to grow, which costs nothing until it is touched.
        buffers[key] = torch.empty(2 * size, dtype=dtype, device=like.device)
    return buffers[key][:size].view(shape)
