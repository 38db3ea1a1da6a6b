"""Numbers, positions and labels as streams of bytes that a Huffman code packs tightly."""

import numpy as np
from numpy.typing import NDArray

from edgefl.codecs.payload import PayloadError, Reader

LONG_GAP = 255
# Fewer gaps than this do not repay a Huffman table of their own.
MIN_GAPS_IN_A_STREAM = 1000


def byte_planes(numbers: NDArray[np.integer], size: int = 4) -> list[NDArray[np.uint8]]:
    """All the lowest bytes, then all the next ones, and so on."""
    return list(numbers.astype(f"<u{size}").view(np.uint8).reshape(-1, size).T)


def read_byte_planes(reader: Reader, count: int, size: int = 4) -> NDArray[np.int64]:
    planes = reader.array(np.uint8, size * count).reshape(size, count)
    return np.ascontiguousarray(planes.T).view(f"<u{size}").ravel().astype(np.int64)


def position_streams(
    positions: NDArray[np.int64], offsets: NDArray[np.int64]
) -> list[NDArray[np.uint8]]:
    """Rising positions as the gaps between them, cut where a tensor brings another density."""
    total = int(offsets[-1])
    if 2 * len(positions) > total:
        positions = _others(positions, total)
    gaps = np.diff(positions, prepend=-1) - 1
    cuts = [0]
    for cut in np.searchsorted(positions, offsets):
        if min(cut - cuts[-1], len(gaps) - cut) >= MIN_GAPS_IN_A_STREAM:
            cuts.append(cut)
    short = np.minimum(gaps, LONG_GAP).astype(np.uint8)
    return [*np.split(short, cuts[1:]), *byte_planes(gaps[gaps >= LONG_GAP] - LONG_GAP)]


def read_positions(reader: Reader, count: int, total: int) -> NDArray[np.int64]:
    gaps = reader.array(np.uint8, min(count, total - count)).astype(np.int64)
    long = np.flatnonzero(gaps == LONG_GAP)
    gaps[long] += read_byte_planes(reader, len(long))
    positions = np.cumsum(gaps + 1) - 1
    if len(positions) and positions[-1] >= total:
        raise PayloadError("a position lies past the end of the model")
    return _others(positions, total) if 2 * count > total else positions


def _others(positions: NDArray[np.int64], total: int) -> NDArray[np.int64]:
    absent = np.ones(total, bool)
    absent[positions] = False
    return np.flatnonzero(absent)


def label_stream(labels: NDArray[np.uint8], centroids: int) -> NDArray[np.uint8]:
    """Several labels to a byte, as a Huffman code spends at least one bit on a symbol."""
    shifts = _label_shifts(centroids)
    groups = np.pad(labels, (0, -len(labels) % len(shifts))).reshape(-1, len(shifts))
    packed = np.zeros(len(groups), np.uint8)
    for column, shift in zip(groups.T, shifts, strict=True):
        packed |= column << shift
    return packed


def read_labels(reader: Reader, count: int, centroids: int) -> NDArray[np.uint8]:
    shifts = _label_shifts(centroids)
    packed = reader.array(np.uint8, -(-count // len(shifts)))
    mask = np.uint8(2 ** (8 // len(shifts)) - 1)
    labels = ((packed[:, None] >> shifts) & mask).ravel()[:count]
    if count and int(labels.max()) >= centroids:
        raise PayloadError("a label names no centroid")
    return labels


def _label_shifts(centroids: int) -> NDArray[np.uint8]:
    bits = next(bits for bits in (1, 2, 4, 8) if centroids <= 2**bits)
    return np.arange(0, 8, bits, dtype=np.uint8)
