"""Factors as one zstd frame. docs/compression.md has the layout."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from edgefl.codecs.factors import MAX_LEVEL, MAX_RANK, Factors, Levels
from edgefl.codecs.payload import PayloadError, Reader, compress, finite
from edgefl.codecs.streams import byte_planes, read_byte_planes
from edgefl.codecs.top_k import SMALLEST

# A token is one byte: up to three zeros in its top two bits, then a level plus OFFSET.
RUN, OFFSET = 4, MAX_LEVEL + 1
CLASS_BORDERS = (0.12, 0.25, 0.5, 1.0, 2.0, 4.0)  # of a vector's mean absolute level

Matrices = Mapping[str, tuple[int, int]]  # rows and columns, in a payload's order


def write_factors(factors: Mapping[str, Factors], matrices: Matrices) -> bytes:
    """Vectors with levels of like size lie together, and share a Huffman code."""
    sent = [factors[name] for name in matrices if name in factors]
    ranks = [len(factors[name].gains) if name in factors else 0 for name in matrices]
    sides = [side for each in sent for side in (each.left, each.right)]
    vectors = [vector for side in sides for vector in side]
    sizes = _joined([np.abs(side).mean(axis=1) for side in sides], np.float64)
    classes = np.digitize(sizes, CLASS_BORDERS).astype(np.uint8)
    scales = np.array([each.scale for each in sent], np.float32)
    outline = [
        np.array(ranks, np.uint8),
        *byte_planes(scales.view(np.uint32)),
        *(each.gains for each in sent),
    ]
    rows = np.packbits(_joined([each.rows for each in sent], np.bool_))
    tokens = [
        _tokens(np.concatenate([vectors[index] for index in np.flatnonzero(classes == kind)]))
        for kind in np.unique(classes)
    ]
    return compress([np.concatenate(outline), rows, classes, *tokens])


def read_factors(frame: Reader, matrices: Matrices) -> dict[str, Factors]:
    limit = sum(6 + n // 8 + min(m, MAX_RANK) * (n + m + 3) for n, m in matrices.values())
    reader = frame.decompressed(limit)
    listed = zip(matrices, reader.array(np.uint8, len(matrices)).tolist(), strict=True)
    ranks = {name: rank for name, rank in listed if rank}
    if any(rank > min(MAX_RANK, matrices[name][1]) for name, rank in ranks.items()):
        raise PayloadError("a matrix has too many factors")
    scales = finite(read_byte_planes(reader, len(ranks)).astype(np.uint32).view(np.float32))
    if (scales < SMALLEST).any():
        raise PayloadError("a matrix's scale is not above zero")
    gains = [reader.array(np.uint8, rank) for rank in ranks.values()]
    heights = [matrices[name][0] for name in ranks]
    marks = np.unpackbits(reader.array(np.uint8, -(-sum(heights) // 8))).astype(bool)
    rows = np.split(marks, np.cumsum(heights, dtype=int))[:-1]
    sides = [
        (rank, length)
        for (name, rank), marked in zip(ranks.items(), rows, strict=True)
        for length in (int(marked.sum()), matrices[name][1])
    ]
    vectors = iter(_read_vectors(reader, [length for rank, length in sides for _ in range(rank)]))
    levels = [np.stack([next(vectors) for _ in range(rank)]) for rank, _ in sides]
    parts = zip(scales, gains, rows, levels[::2], levels[1::2], strict=True)
    return {name: Factors(*part) for name, part in zip(ranks, parts, strict=True)}


def _read_vectors(reader: Reader, lengths: Sequence[int]) -> list[Levels]:
    order = np.argsort(reader.array(np.uint8, len(lengths)), kind="stable")
    runs, codes = np.divmod(reader.array(np.uint8, len(reader.rest)), 2 * OFFSET)
    ends = np.cumsum(runs + 1, dtype=np.int64)
    if (ends[-1] if len(ends) else 0) != sum(lengths):
        raise PayloadError("the factors have too many or too few levels")
    if not codes.all():
        raise PayloadError("a factor's level is out of range")
    levels = np.zeros(sum(lengths), np.int8)
    levels[ends - 1] = codes.astype(np.int8) - OFFSET
    pieces = np.split(levels, np.cumsum(np.array(lengths, int)[order]))
    return [pieces[place] for place in np.argsort(order)]


def _tokens(levels: Levels) -> NDArray[np.uint8]:
    """A token for every level but zero, for the last level, and for every fourth zero in a row."""
    ends = np.append(np.flatnonzero(levels[:-1]), len(levels) - 1)
    fillers, runs = np.divmod(np.diff(ends, prepend=-1) - 1, RUN)
    places = np.cumsum(fillers + 1) - 1
    tokens = np.full(places[-1] + 1, (RUN - 1) * 2 * OFFSET + OFFSET, np.uint8)
    tokens[places] = runs * 2 * OFFSET + levels[ends] + OFFSET
    return tokens


def _joined(arrays: Sequence[NDArray], dtype: type) -> NDArray:
    return np.concatenate([np.empty(0, dtype), *arrays])
