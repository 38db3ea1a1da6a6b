"""Fits a matrix's clusters and directions to the last step, with the same bits on every CPU.

So they cost no bytes, and can lie among the shared weights, under their hash. Every sum here is
of whole numbers that float64 holds exactly, so the order in which a CPU adds does not matter.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from edgefl.codecs.projection import Floats, Projection, Sizes
from edgefl_models.weights import Weights

PREFIX = "basis/"
UNIT = 2.0**14  # the length of a unit vector
FINE = 2.0**20
KMEANS_ITERATIONS = 3
POWER_ITERATIONS = 1

Whole = NDArray[np.float64]


def without_basis(shared: Weights) -> Weights:
    """The model's own tensors."""
    return {name: tensor for name, tensor in shared.items() if not name.startswith(PREFIX)}


def refitted(name: str, sizes: Sizes, shared: Weights, step: Floats, seed: bytes) -> Weights:
    """The basis after a matrix's step. A step of zeros leaves a random one."""
    seed += name.encode()
    whole = _scaled(step, UNIT) if step.any() else _random(seed, step.shape)
    fresh = _random(seed + b"/directions", (sizes.directions, sizes.columns))
    directions = shared[_keys(name)[0]] if _holds(shared, name, sizes) else fresh
    gram = _scaled(whole.T @ whole, FINE)
    for _ in range(POWER_ITERATIONS):
        # Where the step has too few directions, random ones fill up.
        directions = _orthonormal(directions @ gram + UNIT * fresh)
    fitted = directions, *_clustered(whole, sizes.clusters)
    # A zero's sign could still depend on the order.
    return {
        key: (each + 0.0).astype(np.float32) for key, each in zip(_keys(name), fitted, strict=True)
    }


def projection_of(name: str, sizes: Sizes, shared: Weights) -> Projection:
    """Before the first step, that of a seeded basis."""
    if not _holds(shared, name, sizes):
        shared = refitted(name, sizes, {}, np.zeros(sizes[:2], np.float32), b"")
    directions, assignment, gains = (shared[key] for key in _keys(name))
    clusters = _members(assignment, gains, sizes.clusters)
    clusters /= np.linalg.norm(clusters, axis=1, keepdims=True).clip(1)
    return Projection(clusters, directions / np.float32(UNIT))


def _keys(name: str) -> list[str]:
    return [f"{PREFIX}{part}/{name}" for part in ("directions", "assignment", "gains")]


def _holds(shared: Weights, name: str, sizes: Sizes) -> bool:
    directions, assignment, _ = (shared.get(key) for key in _keys(name))
    if directions is None or assignment is None:
        return False
    fits = directions.shape == (sizes.directions, sizes.columns)
    return fits and assignment.max() < sizes.clusters


def _clustered(matrix: Whole, clusters: int) -> tuple[NDArray[np.intp], Whole]:
    """K-means on the rows' directions, from the longest rows: each row's cluster, and its gain."""
    longest = np.argsort(-np.einsum("ij,ij->i", matrix, matrix), kind="stable")
    centroids = matrix[longest[:clusters]]
    for iteration in range(KMEANS_ITERATIONS):
        along = matrix @ _unit(centroids).T
        assignment = np.abs(along).argmax(axis=1)
        gains = _scaled(along[np.arange(len(matrix)), assignment], UNIT)
        if iteration + 1 < KMEANS_ITERATIONS:
            centroids = _members(assignment, gains, clusters) @ matrix
    return assignment, gains


def _members(assignment: NDArray, gains: NDArray, clusters: int) -> NDArray:
    members = np.zeros((clusters, len(gains)), gains.dtype)
    members[assignment.astype(np.intp), np.arange(len(gains))] = gains
    return members


def _orthonormal(vectors: Whole) -> Whole:
    """Gram-Schmidt, twice over, as one pass leaves its rounding behind."""
    done = np.zeros_like(vectors)
    for index, vector in enumerate(vectors):
        for _ in range(2):
            vector = _scaled(vector, FINE)
            vector -= np.rint(np.rint(done @ vector / UNIT) @ done / UNIT)
        done[index] = _unit(vector)
    return done


def _unit(vectors: Whole) -> Whole:
    vectors = np.rint(vectors * (UNIT / np.abs(vectors).max(-1, keepdims=True).clip(1)))
    return np.rint(vectors * (UNIT / np.sqrt(np.square(vectors).sum(-1, keepdims=True).clip(1))))


def _scaled(values: NDArray, largest: float) -> Whole:
    scaled = values.astype(np.float64)
    scaled *= largest / (float(np.abs(values).max()) or 1.0)
    return np.rint(scaled, out=scaled)


def _random(seed: bytes, shape: tuple[int, ...]) -> Whole:
    stream = hashlib.shake_128(seed).digest(int(np.prod(shape)))
    return np.frombuffer(stream, np.int8).reshape(shape).astype(np.float64)
