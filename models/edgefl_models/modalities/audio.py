"""Sound: WAV, FLAC and Ogg at any rate, as log-mel spectrograms of back-to-back windows."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from edgefl_models.modalities.log_mel import HOP, RATE, UNITS_A_DECADE, log_mel
from edgefl_models.modalities.media import Floats, MediaModality
from edgefl_models.tuning import Tuning

if TYPE_CHECKING:
    from soundfile import SoundFile
    from torch import nn

FORMATS = ("WAV", "WAVEX", "RF64", "FLAC", "OGG")
MAX_SECONDS = 3600
MAX_SAMPLES = 2**30  # over all channels
MAX_RATE = 768_000
SECONDS = 1.0
BANDS = "mel_bands"  # in a spec's input_metadata
SCRATCH_BANDS = 40
FRAMES_A_PATCH, MAX_PATCHES = 4, 64
BLOCK_SAMPLES = 2**18
SHIFT = 0.1  # of a window
GAIN_DB = 6.0

# libsndfile reads what there is of a file that ends early, and says so only in its log.
_PROMISED_BYTES = re.compile(r"^data *: (\d+) \(should be", re.MULTILINE)
_ENDS_EARLY = re.compile("lacks an end-of-stream bit|ended unexpectedly|Calculated frame count")
_UNKNOWN_BYTES = 0x7FFF0000  # what a recorder that writes to a pipe puts in the header, or more
_HALF_WRITTEN = "it ends before its header says, as a half-written file does"


class AudioModality(MediaModality):
    """A window of data.seconds, in one channel at 16 kHz, as (frames, mel bands).

    A recording is cut into as many windows as come nearest to its length. The last gets what is
    left: its loudest stretch if that is too long, and silence after it if too short.
    """

    decoders = ("soundfile", "soxr")
    noun = "sound"
    limit = (MAX_SECONDS, "seconds")
    scaling = (-0.5, 0.5)

    @property
    def shape(self) -> tuple[int, ...]:
        frames = 2 * round((self.spec.data.seconds or SECONDS) * RATE / HOP / 2)  # as Whisper needs
        return frames, self.spec.input_metadata.get(BANDS, SCRATCH_BANDS)

    @property
    def seconds(self) -> float:
        return self.shape[0] * HOP / RATE

    def share_of_limit(self, file: BinaryIO) -> float:
        with _sound(file) as sound:
            seconds, samples = sound.frames / sound.samplerate, sound.frames * sound.channels
        return max(seconds / MAX_SECONDS, samples / MAX_SAMPLES)

    def count_parts(self, file: BinaryIO) -> int:
        with _sound(file) as sound:
            for part in range(count := self._windows(sound)):
                _mono(sound, *self._span(sound, part))
        return count

    def decode(self, file: BinaryIO, part: int) -> Floats:
        with _sound(file) as sound:
            return self._window(sound, part)

    def decode_all(self, file: BinaryIO) -> Iterator[tuple[Floats, dict[str, object]]]:
        with _sound(file) as sound:
            for part in range(self._windows(sound)):
                start, end = (round(at / sound.samplerate, 3) for at in self._span(sound, part))
                yield self._window(sound, part), {"start_s": start, "end_s": end}

    def augmented(self, values: Floats, random: np.random.Generator) -> Floats:
        """Starts it later or earlier, wrapping around, and changes its volume."""
        reach = math.ceil(SHIFT * len(values))
        gain = random.uniform(-GAIN_DB, GAIN_DB) / 10 * UNITS_A_DECADE
        return np.roll(values, random.integers(-reach // 4, reach + 1), axis=0) + np.float32(gain)

    def first_layer(self) -> nn.Module:
        from edgefl_models.modalities.embeddings import SpectrogramEmbedding

        return SpectrogramEmbedding(self.shape, self.spec.model.width, self.tuning)

    @property
    def tuning(self) -> Tuning:
        patches = min(MAX_PATCHES, math.ceil(self.shape[0] / FRAMES_A_PATCH))
        return Tuning(label_smoothing=0.05, patches=patches, feed_forward=2, expert_feed_forward=1)

    def _windows(self, sound: SoundFile) -> int:
        return max(1, round(sound.frames / sound.samplerate / self.seconds))

    def _span(self, sound: SoundFile, part: int) -> tuple[int, int]:
        """In the file's own frames."""
        if part >= (count := self._windows(sound)):
            raise ValueError("it has become shorter")
        start, end = (round(at * self.seconds * sound.samplerate) for at in (part, part + 1))
        return start, sound.frames if part == count - 1 else end

    def _window(self, sound: SoundFile, part: int) -> Floats:
        import soxr

        samples, (frames, bands) = _mono(sound, *self._span(sound, part)), self.shape
        if sound.samplerate != RATE:
            samples = soxr.resample(samples, sound.samplerate, RATE)
        if (spare := len(samples) - (size := frames * HOP)) > 0:
            energy = np.concatenate([[0], np.cumsum(np.square(samples, dtype=np.float64))])
            samples = samples[int((energy[size:] - energy[:-size]).argmax()) :][:size]
        return log_mel(np.pad(samples, (0, max(0, -spare))), bands)


@contextmanager
def _sound(file: BinaryIO) -> Iterator[SoundFile]:
    """Opens it, and refuses what its header shows."""
    import soundfile

    try:
        with soundfile.SoundFile(_Nameless(file)) as sound:
            _check_header(sound)
            yield sound
    except soundfile.SoundFileError as error:
        raise ValueError("it is no whole WAV, FLAC or Ogg file") from error


class _Nameless:
    """A file whose format soundfile must tell by its content, and whose seeks never raise."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.read, self.tell = file, file.read, file.tell

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return self._file.seek(offset, whence)
        except (ValueError, OSError):  # raised in libsndfile's callback, it would only be printed
            return self._file.seek(0, 2)


def _check_header(sound: SoundFile) -> None:
    if sound.format not in FORMATS:
        raise ValueError(f"it is {sound.format}, not WAV, FLAC or Ogg")
    promised = _PROMISED_BYTES.search(log := sound.extra_info)
    if _ENDS_EARLY.search(log) or (promised and int(promised[1]) < _UNKNOWN_BYTES):
        raise ValueError(_HALF_WRITTEN)
    if not sound.frames:
        raise ValueError("it has no samples")
    if sound.samplerate > MAX_RATE:
        raise ValueError(f"its rate is over {MAX_RATE:,} Hz")
    if sound.frames > MAX_SECONDS * sound.samplerate:
        raise ValueError(f"its header gives no length, or one of over {MAX_SECONDS:,} seconds")
    if sound.frames * sound.channels > MAX_SAMPLES:
        raise ValueError(f"it has over {MAX_SAMPLES:,} samples")


def _mono(sound: SoundFile, start: int, end: int) -> Floats:
    """The mean of the channels, which may be many, so they are read in blocks."""
    if sound.tell() != start:
        sound.seek(start)
    samples, step = np.empty(end - start, np.float32), max(1, BLOCK_SAMPLES // sound.channels)
    for first in range(0, len(samples), step):
        wanted = samples[first : first + step]
        if len(block := sound.read(len(wanted), "float32", always_2d=True)) < len(wanted):
            raise ValueError(_HALF_WRITTEN)
        if not (np.abs(block) < 1e10).all():
            raise ValueError("it has samples that are no numbers, or far out of range")
        block.mean(1, out=wanted)
    return samples
