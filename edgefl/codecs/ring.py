"""Vectors of whole numbers that wrap, and their bytes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from edgefl.codecs.payload import PayloadError

Numbers = NDArray[np.uint32]


@dataclass(frozen=True)
class Ring:
    """The layout of a vector: runs of (how many numbers, their bits), each from 1 to 32 bits.

    Only a number's low bits travel. So vectors add up as uint32, with or without masks, and only
    their sum must fit.
    """

    runs: tuple[tuple[int, int], ...]

    @cached_property
    def length(self) -> int:
        return sum(count for count, _ in self.runs)

    @cached_property
    def size(self) -> int:
        """In bytes."""
        return -(-sum(count * bits for count, bits in self.runs) // 8)

    def pack(self, numbers: Numbers) -> bytes:
        """Negative numbers come as `.astype(np.int32).view(np.uint32)`."""
        planes = [
            run & np.uint32(1 << bit) != 0
            for run, bits in self._split(numbers)
            for bit in range(bits)
        ]
        return np.packbits(np.concatenate(planes)).tobytes()

    def unpack(self, payload: bytes) -> Numbers:
        if len(payload) != self.size:
            raise PayloadError(f"it has {len(payload)} bytes, where the plan takes {self.size}")
        planes, at = np.unpackbits(np.frombuffer(payload, np.uint8)), 0
        numbers = np.zeros(self.length, np.uint32)
        for run, bits in self._split(numbers):
            for bit in range(bits):
                run |= planes[at : at + len(run)].astype(np.uint32) << np.uint32(bit)
                at += len(run)
        return numbers

    def signed(self, numbers: Numbers) -> list[NDArray[np.int32]]:
        """Each run, as the numbers nearest to zero that have its low bits."""
        return [
            (run << np.uint32(32 - bits)).view(np.int32) >> np.int32(32 - bits)
            for run, bits in self._split(numbers)
        ]

    def _split(self, numbers: Numbers) -> list[tuple[Numbers, int]]:
        ends = np.cumsum([count for count, _ in self.runs])
        runs = np.split(numbers, ends[:-1])
        return [(run, bits) for run, (_, bits) in zip(runs, self.runs, strict=True)]
