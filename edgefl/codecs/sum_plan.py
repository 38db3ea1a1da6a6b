"""What the devices of one sum must agree on, and its bytes."""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgefl.codecs.payload import Kind, PayloadError, header, open_payload
from edgefl_models.weights import Shapes

FEWEST_BITS, MOST_BITS = 2, 24
SMALLEST, LARGEST = 1e-20, 1e12  # of a spacing or a norm; their squares fit float64 with ease
LEVELS_AN_OCTAVE = 8
_FIELDS = struct.Struct("<IBIBdddd")


class SumPlan(NamedTuple):
    """`length` numbers of `bits` travel, each a multiple of `spacing`.

    A tensor is first divided by its scale, which `levels` holds as a logarithm. `usual` and
    `bound` are norms after that.
    """

    round_number: int
    sums: int  # how many were opened before, as far as that matters
    length: int
    bits: int
    spacing: float
    deviation: float  # that is expected of the sum's values
    usual: float
    bound: float
    levels: NDArray[np.int8]

    @property
    def scales(self) -> NDArray[np.float32]:
        return np.exp2(self.levels / LEVELS_AN_OCTAVE).astype(np.float32)

    def pack(self, shapes: Shapes) -> bytes:
        return header(Kind.SUM_PLAN, shapes) + _FIELDS.pack(*self[:-1]) + self.levels.tobytes()


def read_plan(content: bytes, shapes: Shapes, most_numbers: int) -> SumPlan:
    reader = open_payload(content, Kind.SUM_PLAN, shapes)
    fields = _FIELDS.unpack(reader.array(np.uint8, _FIELDS.size).tobytes())
    plan = SumPlan._make([*fields, reader.array(np.int8, len(shapes))])
    reader.finish()
    sizes = plan.spacing, plan.deviation, plan.usual, plan.bound
    if not (
        0 < plan.length <= most_numbers
        and FEWEST_BITS <= plan.bits <= MOST_BITS
        and all(SMALLEST <= size <= LARGEST for size in sizes)
    ):
        raise PayloadError("a number in the plan is out of range")
    return plan
