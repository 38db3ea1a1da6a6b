"""The trainable tensors of a model, as every other part sees them."""

import hashlib

import numpy as np
from numpy.typing import NDArray

Weights = dict[str, NDArray[np.float32]]
Shapes = dict[str, tuple[int, ...]]


def shapes_of(weights: Weights) -> Shapes:
    return {name: tensor.shape for name, tensor in weights.items()}


def zeros(shapes: Shapes) -> Weights:
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def add(left: Weights, right: Weights) -> Weights:
    return {name: tensor + right[name] for name, tensor in left.items()}


def subtract(left: Weights, right: Weights) -> Weights:
    return {name: tensor - right[name] for name, tensor in left.items()}


def scale(weights: Weights, factor: float) -> Weights:
    return {name: tensor * np.float32(factor) for name, tensor in weights.items()}


def norm(weights: Weights) -> float:
    # Summed without BLAS, whose result changes with the number of threads.
    squares = (np.square(weights[name]).sum(dtype=np.float64) for name in sorted(weights))
    return float(np.sqrt(sum(squares)))


def weights_sha256(weights: Weights) -> bytes:
    """Hashes names, shapes and little-endian values, in the order of the names."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(f"{name}{list(weights[name].shape)}".encode())
        digest.update(np.ascontiguousarray(weights[name], "<f4").data)
    return digest.digest()
