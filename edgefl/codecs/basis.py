"""Fits a matrix's clusters and directions to the last step, with the same bits on every CPU.

So they cost no bytes, and can lie among the shared weights, under their hash. Every sum here is
of whole numbers that float64 holds exactly, so the order in which a CPU adds does not matter.
"""

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgefl.codecs.projection import Floats, Projection, Sizes
from edgefl_models.weights import Weights

PREFIX = "basis/"
UNIT = 2.0**14  # the length of a unit vector
FINE = 2.0**20
KMEANS_ITERATIONS = 3
POWER_ITERATIONS = 3
FILLING = 2.0**10  # far below any direction that matters

Whole = NDArray[np.float64]


class _Basis(NamedTuple):
    """A matrix's directions, and for each row its cluster and its gain along the centroid."""

    directions: Whole
    assignment: NDArray[np.intp]
    gains: Whole


def without_basis(shared: Weights) -> Weights:
    """The model's own tensors."""
    return {name: tensor for name, tensor in shared.items() if not name.startswith(PREFIX)}


def refitted(name: str, sizes: Sizes, shared: Weights, step: Floats, seed: bytes) -> Weights:
    """The basis after a matrix's step. A step of zeros leaves a random one.

    Along the last basis, the devices have just sent all that they owed. So the new directions
    follow what the last ones missed of the step, and so do the new clusters. A basis that
    followed the whole step would stay where it is, and leave twice as much unsent.
    """
    if not step.any():
        return _stored(name, _seeded(sizes, seed + name.encode()))
    last, whole = _basis_of(name, sizes, shared), _scaled(step, UNIT)
    missed = whole - np.rint(np.rint(whole @ last.directions.T / UNIT) @ last.directions / UNIT)
    directions = _leading(_scaled(missed, UNIT), sizes.directions, seed + name.encode())
    members = _members(last.assignment, last.gains, sizes.clusters)
    centroids = members @ whole * UNIT / np.square(members).sum(axis=1, keepdims=True).clip(1)
    missed = whole - np.rint(np.rint(centroids)[last.assignment] * last.gains[:, None] / UNIT)
    return _stored(name, _Basis(directions, *_clustered(_scaled(missed, UNIT), sizes.clusters)))


def projection_of(name: str, sizes: Sizes, shared: Weights) -> Projection:
    directions, assignment, gains = _basis_of(name, sizes, shared)
    clusters = _members(assignment, gains.astype(np.float32), sizes.clusters)
    clusters /= np.linalg.norm(clusters, axis=1, keepdims=True).clip(1)
    return Projection(clusters, (directions / UNIT).astype(np.float32))


def _stored(name: str, basis: _Basis) -> Weights:
    # Adding zero drops a zero's sign, which could still depend on the order.
    parts = basis._asdict().items()
    return {f"{PREFIX}{part}/{name}": (each + 0.0).astype(np.float32) for part, each in parts}


def _basis_of(name: str, sizes: Sizes, shared: Weights) -> _Basis:
    """A seeded one, unless the shared weights hold one of these sizes."""
    keys = [f"{PREFIX}{part}/{name}" for part in _Basis._fields]
    if shared.keys() >= set(keys):
        directions, assignment, gains = (shared[key].astype(np.float64) for key in keys)
        if len(directions) == sizes.directions and assignment.max() < sizes.clusters:
            return _Basis(directions, assignment.astype(np.intp), gains)
    return _seeded(sizes, name.encode())


def _seeded(sizes: Sizes, seed: bytes) -> _Basis:
    directions = _orthonormal(_random(seed, (sizes.directions, sizes.columns)))
    drawn = _random(seed + b"/rows", (2, sizes.rows))
    assignment = np.argsort(drawn[0], kind="stable") % sizes.clusters
    return _Basis(directions, assignment, np.where(drawn[1] < 0, -UNIT, UNIT))


def _leading(matrix: Whole, count: int, seed: bytes) -> Whole:
    """By power iteration. Where the matrix has too few directions, random ones fill up."""
    gram = _scaled(matrix.T @ matrix, FINE)
    directions = drawn = _random(seed, (count, len(gram)))
    for _ in range(POWER_ITERATIONS):
        directions = _orthonormal(_unit(directions) @ gram + FILLING * drawn)
    return directions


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
    members[assignment, np.arange(len(gains))] = gains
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
