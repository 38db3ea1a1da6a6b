"""The layout of a bundle's weights file.

A float32 parameter is its values. A quantized one is a float32 scale for each run along its last
axis, then its signed levels: one a byte, or two a byte with the first in the low half.
"""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edgefl_models.spec import Parameter
from edgefl_models.weights import Weights

ALIGNMENT = 16
SMALLEST_SCALE = 1e-12


def top_level(bits: int) -> int:
    return 2 ** (bits - 1) - 1


def scale_bytes(parameter: Parameter) -> int:
    return 0 if parameter.bits == 32 else 4 * math.prod(parameter.shape[:-1])


def value_bytes(parameter: Parameter) -> int:
    return (math.prod(parameter.shape) * parameter.bits + 7) // 8


def end_of(parameter: Parameter) -> int:
    return parameter.offset + scale_bytes(parameter) + value_bytes(parameter)


def lay_out(parameters: Iterable[Parameter]) -> tuple[Parameter, ...]:
    placed: list[Parameter] = []
    for parameter in parameters:
        used = end_of(placed[-1]) if placed else 0
        placed.append(replace(parameter, offset=used + -used % ALIGNMENT))
    return tuple(placed)


def write_weights(path: Path, parameters: Iterable[Parameter], weights: Weights) -> None:
    with path.open("wb") as file:
        for parameter in parameters:
            file.seek(parameter.offset)
            file.write(_pack(weights[parameter.name], parameter.bits))


def write_slice(
    file: BinaryIO, parameter: Parameter, index: int, values: NDArray[np.float32]
) -> None:
    """Writes a parameter's values at `index` of its first axis. They must fill whole bytes."""
    packed, count = _pack(values, parameter.bits), parameter.shape[0]
    scales, levels = scale_bytes(parameter) // count, value_bytes(parameter) // count
    assert len(packed) == scales + levels
    file.seek(parameter.offset + index * scales)
    file.write(packed[:scales])
    file.seek(parameter.offset + count * scales + index * levels)
    file.write(packed[scales:])


def read_weights(path: Path, parameters: Iterable[Parameter]) -> Weights:
    content = np.fromfile(path, np.uint8)
    return {each.name: _unpack(content[each.offset : end_of(each)], each) for each in parameters}


def scales_of(values: NDArray[np.float32], bits: int) -> NDArray[np.float32]:
    largest = np.abs(values).max(axis=-1, keepdims=True)
    return np.maximum(largest / np.float32(top_level(bits)), np.float32(SMALLEST_SCALE))


def _pack(values: NDArray[np.float32], bits: int) -> bytes:
    if bits == 32:
        return values.astype("<f4").tobytes()
    scales = scales_of(values, bits)
    levels = np.rint(values / scales).astype(np.int8).ravel().view(np.uint8)
    if bits == 4:
        levels = np.pad(levels, (0, len(levels) % 2))
        levels = (levels[0::2] & 15) | (levels[1::2] << 4)
    return scales.astype("<f4").tobytes() + levels.tobytes()


def _unpack(content: NDArray[np.uint8], parameter: Parameter) -> NDArray[np.float32]:
    if parameter.bits == 32:
        return content.view("<f4").reshape(parameter.shape)
    scales = content[: scale_bytes(parameter)].view("<f4").reshape(*parameter.shape[:-1], 1)
    levels = content[scale_bytes(parameter) :].view(np.int8)
    if parameter.bits == 4:
        levels = (np.stack([levels << 4, levels], axis=1) >> 4).ravel()
    return levels[: math.prod(parameter.shape)].reshape(parameter.shape) * scales
