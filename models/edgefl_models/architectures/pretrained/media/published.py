"""A published encoder, fitted to a job's input: its tensors, and its processor's settings."""

import math
from typing import Any

import torch
from msgspec.structs import replace
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional

from edgefl_models.architectures.pretrained.media.families import MEDIA_FAMILIES
from edgefl_models.architectures.pretrained.published import PublishedModel
from edgefl_models.errors import EdgeflError
from edgefl_models.modalities import modality_of
from edgefl_models.modalities.audio import BANDS
from edgefl_models.modalities.image import Resizing
from edgefl_models.modalities.log_mel import FRAME, HOP, RATE
from edgefl_models.spec import ModelSpec, Scaling

_PROCESSOR = "preprocessor_config.json"
# What each family's processor in transformers does where its file says nothing.
_PICTURE_DEFAULTS: dict[str, dict[str, Any]] = {
    "vit": {"size": 224, "resample": 2, "image_mean": 0.5, "image_std": 0.5},
    "dinov2": {"size": {"shortest_edge": 224}, "resample": 3, "do_center_crop": True},
}
_WHISPER_TRANSFORM = {"sampling_rate": RATE, "n_fft": FRAME, "hop_length": HOP}


class PublishedEncoder(PublishedModel):
    """A checkpoint whose `spec` and `layout` are those of one job's inputs."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec.model.name, "encoder", MEDIA_FAMILIES[spec.modality])
        self.reads_sound = spec.modality == "audio"
        self.spec = self._for_sound(spec) if self.reads_sound else self._for_pictures(spec)
        self.shape = shape = modality_of(self.spec).shape
        if self.reads_sound:
            tokens, most = shape[0] // 2, self.config.max_source_positions
            if tokens > most:
                raise EdgeflError(
                    f"{self.name} hears at most {2 * most * HOP / RATE:g} s. Lower data.seconds."
                )
        else:
            tokens = 1 + (shape[0] // self.config.patch_size) ** 2
        self.layout = replace(self.layout, max_tokens=tokens)

    def _for_sound(self, spec: ModelSpec) -> ModelSpec:
        given, bands = self._read_json(_PROCESSOR) or {}, self.config.num_mel_bins
        for key, usual in _WHISPER_TRANSFORM.items():
            if given.get(key, usual) != usual:
                raise self._unusable(f"its {key} is not {usual}")
        return replace(
            spec,
            input_metadata=spec.input_metadata | {BANDS: bands},
            input_scaling=Scaling((0.0,) * bands, (1.0,) * bands),
        )

    def _for_pictures(self, spec: ModelSpec) -> ModelSpec:
        if (found := self._read_json(_PROCESSOR)) is None:
            raise EdgeflError(f"{self.name} has no {_PROCESSOR}. Save its image processor there.")
        given = _PICTURE_DEFAULTS[self.layout.family] | found
        try:
            usual, resizing = _resizing(given)
            scaling = _scaling(given)
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise self._unusable(f"{error!r}") from error
        pixels, patch = spec.data.pixels or usual, self.config.patch_size
        if pixels % patch:
            raise EdgeflError(
                f"{self.name} reads patches of {patch} pixels. Make data.pixels a multiple of "
                f"that, such as {max(1, round(pixels / patch)) * patch}."
            )
        data = replace(spec.data, pixels=pixels)
        return resizing.added_to(replace(spec, data=data, input_scaling=scaling))

    def _unusable(self, why: str) -> EdgeflError:
        return EdgeflError(f"{self.name}: {_PROCESSOR} is not supported: {why}. Choose another.")

    def tensor(self, module: str, kind: str, shape: tuple[int, ...]) -> Tensor:
        if module == "encoder.positions":
            return self._positions(shape[0]).contiguous()
        tensor = super().tensor(module, kind, shape)
        if module.endswith("feed.down") and self.layout.family == "dinov2":
            scale = super().tensor(module.replace("feed.down", "feed_scale"), "weight", shape[:1])
            return tensor * (scale if kind == "bias" else scale[:, None])
        return tensor

    def _read(self, source: str, kind: str) -> tuple[str, Tensor]:
        if "layer_scale" in source:
            return source, self._named(f"{source}.lambda1")
        is_optional = source.endswith("k_proj") or not getattr(self.config, "qkv_bias", True)
        if kind == "bias" and is_optional and not self._key(source, kind):
            return source, torch.zeros(self.layout.width)
        key, tensor = super()._read(source, kind)
        # A convolution's kernel becomes a matrix over inputs whose channels come last.
        return key, tensor.movedim(1, -1).flatten(1) if tensor.ndim > 2 else tensor

    def _named(self, name: str) -> Tensor:
        for key in (self.family.prefix + name, name):
            if key in self._files:
                with safe_open(self._files[key], "pt") as file:
                    return file.get_tensor(key).float()
        raise EdgeflError(f"{self.name} lacks {name}, which this task needs.")

    def _positions(self, tokens: int) -> Tensor:
        """Whisper's are cut to the clip, and a picture's are stretched over its patches."""
        if self.reads_sound:
            return self._named("encoder.embed_positions.weight")[:tokens]
        table = self._named("embeddings.position_embeddings")[0]
        first, grid = table[:1] + self._named("embeddings.cls_token")[0], table[1:]
        if len(table) != tokens:
            square = grid.t().unflatten(1, (math.isqrt(len(grid)), -1))[None]
            square = functional.interpolate(square, math.isqrt(tokens - 1), mode="bicubic")
            grid = square[0].flatten(1).t()
        return torch.cat([first, grid])


def _resizing(given: dict[str, Any]) -> tuple[int, Resizing]:
    """The side that the publisher's processor gives, and how it gets there."""
    size, resample = given["size"], int(given["resample"])
    if resample not in range(6):
        raise ValueError("resample is no filter of Pillow's")
    by_shorter = isinstance(size, dict) and "shortest_edge" in size
    resized = int(size["shortest_edge"]) if by_shorter else _side(size)
    side = _side(given.get("crop_size", 224)) if given.get("do_center_crop") else resized
    zoom = max(1.0, resized / side)
    return side, Resizing("shorter" if by_shorter else "both", zoom, resample)


def _side(size: Any) -> int:
    if isinstance(size, dict) and size["height"] != size["width"]:
        raise ValueError("its pictures are not square")
    return int(size["height"] if isinstance(size, dict) else size)


def _scaling(given: dict[str, Any]) -> Scaling:
    """For values from 0 to 1."""
    unit = 255 * float(given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 1)
    normalizes = given.get("do_normalize", True)
    both = (given["image_mean"], given["image_std"]) if normalizes else (0, 1)
    triples = (each if isinstance(each, list) else [each] * 3 for each in both)
    return Scaling(*((red / unit, green / unit, blue / unit) for red, green, blue in triples))
