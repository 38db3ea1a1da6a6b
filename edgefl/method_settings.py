"""The job's [one_shot], [pooled] and [split] tables."""

from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta, Struct

from edgefl.wire.tensors import Bits

if TYPE_CHECKING:
    from edgefl.methods.split.model.cut import Cut

ONE_SHOT = "one-shot"
POOLED_EXPERTS = "pooled-experts"
SPLIT = "split"

Gate = Literal["centroids", "generator", "uniform", "average"]
Layers = Annotated[int, Meta(ge=0, le=1000)]
Traffic = Literal["float32", "8-bit", "kmeans"]

_BITS: dict[Traffic, Bits] = {"float32": 32, "8-bit": 8, "kmeans": 4}


class OneShotSettings(Struct, frozen=True, kw_only=True):
    """None means: choose from the model."""

    gate: Gate | None = None
    top_k: Annotated[int, Meta(ge=1, le=256)] | None = None
    centroids: Annotated[int, Meta(ge=1, le=256)] = 64
    min_cluster: Annotated[int, Meta(ge=2, le=4096)] = 8
    generator_steps: Annotated[int, Meta(ge=1, le=100_000)] | None = None


class PooledSettings(Struct, frozen=True, kw_only=True):
    bits: Literal[8, 32] | None = None  # None is 32 where train.bits is, and 8 otherwise
    backbone: Literal["own", "relay"] = "own"
    patience_s: Annotated[float, Meta(ge=1, le=10**5)] = 20.0


class SplitSettings(Struct, frozen=True, kw_only=True):
    shape: Literal["head-body-tail", "head-tail"] = "head-body-tail"
    head_layers: Layers = 1
    tail_layers: Layers = 0
    tune: Literal["all", "device"] = "all"
    schedule: Literal["parallel", "sequential"] = "parallel"
    at_once: Annotated[int, Meta(ge=1, le=1000)] = 8
    traffic: Traffic | None = None  # None is float32 where train.bits is 32, and 8-bit otherwise
    patience_s: Annotated[float, Meta(ge=1, le=10**5)] = 20.0
    defence: str = "none"
    strength: Annotated[float, Meta(ge=0, le=10**6)] | None = None  # None is the defence's own

    @property
    def cut(self) -> "Cut":
        from edgefl.methods.split.model.cut import Cut

        return Cut(self.shape, self.head_layers, self.tail_layers, self.tune)

    def bits(self, train_bits: int) -> Bits:
        """Of each activation and gradient on the wire."""
        return _BITS[self.traffic or ("float32" if train_bits == 32 else "8-bit")]
