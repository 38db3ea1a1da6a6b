"""Bytes written in hexadecimal, such as the data of a CAN frame."""

from typing import Annotated

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from edgefl_models.modalities import ParsedModality
from edgefl_models.plugins import PluginSettings


class HexSettings(PluginSettings, frozen=True, kw_only=True):
    """The job's [hex] table. A CAN frame has up to 8 bytes, and a CAN FD frame up to 64."""

    table = "hex"

    max_bytes: Annotated[int, Meta(ge=1, le=1500)] = 8


class HexModality(ParsedModality):
    """A modality with an input for each bit: 1 or -1, and 0 past the end of a short frame."""

    Settings = HexSettings

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.spec.inputs) * 8 * HexSettings.of(self.spec).max_bytes,)

    def parse(self, *cells: str) -> NDArray[np.float32]:
        values = np.zeros(self.shape, np.float32)
        for cell, part in zip(cells, np.split(values, len(cells)), strict=True):
            bits = np.unpackbits(np.frombuffer(bytes.fromhex(cell), np.uint8))
            if len(bits) > len(part):
                raise ValueError(f"{len(bits) // 8} bytes are more than hex.max_bytes")
            part[: len(bits)] = np.where(bits, 1, -1)
        return values
