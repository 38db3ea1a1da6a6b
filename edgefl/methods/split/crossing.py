"""Tensors and labels on their way across a cut, and the limits on them."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from edgefl.job import Job
from edgefl.methods.split.model.cut import Placement
from edgefl.methods.split.records import Labels, Output
from edgefl.methods.split.settings import SplitSettings
from edgefl.wire.errors import Dropped
from edgefl.wire.tensors import Bits, Matrix, decode_matrix, encode_matrix
from edgefl_models.examples import NO_TARGET, Batch
from edgefl_models.package import ModelPackage

Mask = NDArray[np.bool_]

_BYTES_PER_TOKEN = 32  # for its length, its label and its scale
_SPARE_BYTES = 2**16


class Crossing:
    """The codec of what crosses a cut. What it reads fits the job, or raises Dropped."""

    def __init__(self, job: Job, package: ModelPackage) -> None:
        self.placement, self._spec = Placement(package, SplitSettings.of(job).cut), package.spec
        self.bits, self._language = (
            SplitSettings.of(job).bits(package.spec.train.bits),
            package.language,
        )
        self.max_tokens = package.modality.max_tokens

    @property
    def max_request_bytes(self) -> int:
        per_token = self.placement.width * self.bits // 8 + _BYTES_PER_TOKEN
        return self._spec.train.batch * self.max_tokens * per_token + _SPARE_BYTES

    def write(self, tokens: Matrix) -> bytes:
        return encode_matrix(tokens, self.bits)

    def read(self, content: bytes, tokens: int) -> Matrix:
        return decode_matrix(content, tokens, self.placement.width)

    def mask(self, lengths: Sequence[int]) -> Mask:
        if len(lengths) > self._spec.train.batch or max(lengths) > self.max_tokens:
            raise Dropped("oversized", "it has more rows or tokens than the job allows")
        return np.arange(max(lengths)) < np.array(lengths)[:, None]

    def write_labels(self, labels: Batch, mask: Mask) -> Labels:
        targets = labels["target"][mask] if self._language else labels["target"].ravel()
        marks = np.packbits(labels["in_context"][mask]) if "in_context" in labels else b""
        return Labels(tuple(targets.tolist()), bytes(marks))

    def read_labels(self, labels: Labels, mask: Mask) -> Batch:
        spec, rows, tokens = self._spec, len(mask), int(mask.sum())
        if spec.task == "regress":
            _expect(len(labels.targets) == rows)
            with np.errstate(over="ignore"):
                return {"target": np.array(labels.targets, np.float32)}
        if self._language:
            target: NDArray[np.int64] = np.full(mask.shape, NO_TARGET)
            target[mask] = _choices(labels, tokens, spec.tokens.size, NO_TARGET)
            _expect(bool((target != NO_TARGET).any()))
            return {"target": target}
        if spec.task == "classify":
            return {"target": _choices(labels, rows, len(spec.labels))}
        _expect(len(labels.in_context) == -(-tokens // 8))
        in_context = np.zeros_like(mask)
        in_context[mask] = np.unpackbits(np.frombuffer(labels.in_context, np.uint8))[:tokens]
        target = _choices(labels, 2 * rows, mask.shape[1]).reshape(rows, 2)
        return {"target": target, "in_context": in_context}


def _choices(labels: Labels, count: int, below: int, *others: int) -> NDArray[np.int64]:
    _expect(len(labels.targets) == count)
    _expect(all(type(t) is int and (0 <= t < below or t in others) for t in labels.targets))
    return np.array(labels.targets, np.int64)


def _expect(holds: bool) -> None:
    if not holds:
        raise Dropped("misshapen", "its labels do not fit its rows and the job")


def write_output(array: Matrix, bits: Bits) -> Output:
    return Output(array.shape, encode_matrix(array.reshape(-1, array.shape[-1]), bits))


def read_output(output: Output) -> Matrix:
    *rows, columns = output.shape
    if not 0 < math.prod(output.shape) <= 2 * len(output.matrix):
        raise Dropped("misshapen", "an output does not fill its shape")
    return decode_matrix(output.matrix, math.prod(rows), columns).reshape(output.shape)
