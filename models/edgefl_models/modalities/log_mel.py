"""The log-mel spectrogram, as Whisper defines it."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

RATE = 16_000
FRAME, HOP = 400, 160  # 25 ms, every 10 ms
DECADES = 8  # of power below the loudest value; what is fainter is raised to that
UNITS_A_DECADE = 0.25

_HANN = np.hanning(FRAME + 1)[:-1]


def log_mel(samples: NDArray[np.float32], bands: int) -> NDArray[np.float32]:
    """(frames * HOP,) at RATE -> (frames, bands), mostly from -1 to 1."""
    frames = sliding_window_view(np.pad(samples, FRAME // 2, "reflect"), FRAME)[:-1:HOP]
    power = np.abs(np.fft.rfft(frames * _HANN)) ** 2
    decades = np.log10(np.maximum(_filtered(power, bands), 1e-10))
    return (np.maximum(decades, decades.max() - DECADES) * UNITS_A_DECADE + 1).astype(np.float32)


def _filtered(power: NDArray[np.float64], bands: int) -> NDArray[np.float64]:
    """A matrix product, without BLAS: its threads would spin beside the model's."""
    bins, weights, starts = _filters(bands)
    return np.add.reduceat(power[:, bins] * weights, starts, axis=1)


@cache
def _filters(bands: int) -> tuple[NDArray[np.intp], NDArray[np.float64], NDArray[np.intp]]:
    """Triangles of equal area on Slaney's scale: their bins, weights, and where each starts."""
    per_octave = 27 / np.log2(6.4)  # above 1 kHz, which is 15 mels; below, the scale is linear
    mels = np.linspace(0, 15 + per_octave * np.log2(RATE / 2000), bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * 2 ** ((mels - 15) / per_octave))
    low, peak, high = (edges[first : first + bands, None] for first in range(3))
    hertz = np.fft.rfftfreq(FRAME, 1 / RATE)
    heights = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
    weights = heights.clip(0) * 2 / (high - low)
    band, bins = np.nonzero((weights > 0) | (np.arange(len(hertz)) == 0))  # no band is empty
    return bins, weights[band, bins], np.searchsorted(band, np.arange(bands))
