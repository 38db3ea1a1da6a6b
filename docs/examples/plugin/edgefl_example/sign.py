"""Blockwise sign compression: a bit for each value, and a scale for each block of values."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from edgefl.codecs import Codec, Exchange, Trainables
from edgefl.codecs.payload import Reader, finite, flat_tensors, unflatten, value_count
from edgefl.job import Job
from edgefl_models.plugins import PluginSettings
from edgefl_models.weights import Shapes, Weights


class SignSettings(PluginSettings, frozen=True, kw_only=True):
    """The job's [sign] table. A smaller `block` loses less, and costs more bytes."""

    table = "sign"

    block: Annotated[int, Meta(ge=8, le=2**20)] = 128


class SignCodec(Codec):
    """A codec that sends each value as plus or minus its block's mean size."""

    Settings = SignSettings

    def __init__(self, shapes: Shapes, block: int) -> None:
        super().__init__(shapes)
        self.count = value_count(shapes)
        self.starts = np.arange(0, self.count, block)
        self.lengths = np.diff(self.starts, append=self.count)

    @classmethod
    def exchange(cls, job: Job, model: Trainables) -> Exchange:
        codec = cls(model.shapes, SignSettings.of(job).block)
        return Exchange(up=codec, down=codec)

    def encode(self, update: Weights, plan: bytes) -> bytes:
        values = finite(np.concatenate(flat_tensors(update, self.shapes)))
        scales = np.add.reduceat(np.abs(values), self.starts, dtype=np.float64) / self.lengths
        return scales.astype("<f4").tobytes() + np.packbits(values < 0).tobytes()

    def decode(self, payload: bytes) -> Weights:
        reader = Reader(payload)  # raises PayloadError on a wrong length, a NaN or an infinity
        sizes = np.repeat(reader.floats(len(self.starts)), self.lengths)
        negative = np.unpackbits(reader.array(np.uint8, (self.count + 7) // 8), count=self.count)
        reader.finish()
        # Nothing is rounded here, so every CPU gets the same bits.
        return unflatten(np.where(negative, -sizes, sizes), self.shapes)
