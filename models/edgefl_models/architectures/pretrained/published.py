"""A model as it was published, in a folder or on the Hugging Face Hub. None of its code is run."""

import json
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from edgefl_models.architectures.pretrained.families import FAMILIES, Unsupported, family_of
from edgefl_models.architectures.pretrained.feed_forward import ACTIVATIONS
from edgefl_models.architectures.pretrained.layout import ModelLayout
from edgefl_models.errors import EdgeflError
from edgefl_models.settings import PRETRAINED_PREFIX

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_OLD_NAMES = {"weight": "gamma", "bias": "beta"}  # of the first BERTs' norms


class PublishedModel:
    """A pretrained model's checkpoint, read one tensor at a time."""

    def __init__(self, name: str) -> None:
        self.name, self._source = name, name.removeprefix(PRETRAINED_PREFIX)
        if self._source.startswith(("/", ".")) and not Path(self._source).is_dir():
            raise EdgeflError(f"{name}: there is no such folder. Check model.name.")
        try:
            import transformers
        except ImportError as error:
            raise EdgeflError(
                f'{name} needs the "pretrained" extra on the gateway. '
                "Run: pip install 'edgefl[pretrained]'"
            ) from error
        self._transformers = transformers
        try:
            self.config = self._read_config()
            layout = FAMILIES[self.config.model_type].layout(self.config)
            if layout.activation not in ACTIVATIONS:
                raise Unsupported(f'its activation is "{layout.activation}"')
            self.family = family_of(layout)
            self._files = self._list_tensors()
        except Unsupported as reason:
            raise EdgeflError(f"{name} is not supported: {reason}. Choose another.") from reason
        self.layout = self._as_found(layout)

    def _file(self, file: str) -> Path | None:
        """None if the model has no such file."""
        from huggingface_hub import errors, hf_hub_download

        if self._source and Path(self._source).is_dir():
            return path if (path := Path(self._source, file)).is_file() else None
        try:
            return Path(hf_hub_download(self._source, file))
        except Exception as error:  # the Hub's and its HTTP client's errors share no base class
            unreachable = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not unreachable:
                return None
            raise EdgeflError(
                f"{self.name} is neither a folder nor a model that the Hugging Face Hub gives "
                f"this machine ({_first_line(error)}). Check model.name and the connection."
            ) from error

    def _read_json(self, file: str) -> dict[str, Any] | None:
        if (path := self._file(file)) is None:
            return None
        try:
            return msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        except msgspec.DecodeError as error:
            raise EdgeflError(f"{path} is damaged ({error}). Fetch the model again.") from error

    def _read_config(self) -> Any:
        if (found := self._read_json("config.json")) is None:
            raise EdgeflError(f"{self.name} has no config.json. Check model.name.")
        if (kind := found.get("model_type")) not in list(FAMILIES):
            raise Unsupported(f"its type is {json.dumps(kind)}, not one of {', '.join(FAMILIES)}")
        if "quantization_config" in found:
            raise Unsupported("it is already quantized, and its float weights are needed")
        if "auto_map" in found:
            raise Unsupported("it brings code of its own")
        try:
            return self._transformers.AutoConfig.for_model(**found)
        except Exception as error:  # transformers' checks share no base class
            raise Unsupported(f"its config.json is invalid ({_first_line(error)})") from error

    def _list_tensors(self) -> dict[str, Path]:
        if whole := self._file(_WEIGHTS):
            paths = [whole]
        elif index := self._read_json(_INDEX):
            shards = sorted(set(index.get("weight_map", {}).values()))
            paths = [self._file(shard) or Path(self._source, shard) for shard in shards]
        else:
            raise Unsupported(f"it has no {_WEIGHTS}, and pickled weights are never opened")
        files: dict[str, Path] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    files |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError) as error:
                raise EdgeflError(f"{path} cannot be read ({error}). Fetch it again.") from error
        return files

    def _as_found(self, layout: ModelLayout) -> ModelLayout:
        def has(module: str) -> bool:
            sources = self.family.names.get(module)
            return sources is not None and self._key(sources, "weight") is not None

        return msgspec.structs.replace(
            layout,
            tied_output=layout.tied_output and not has("output"),
            predicts_masks=has("unmask.dense"),
        )

    def _key(self, source: str, kind: str) -> str | None:
        names = [f"{source}.{spelling}" for spelling in (kind, _OLD_NAMES[kind])]
        keys = [prefix + name for prefix in (self.family.prefix, "") for name in names]
        return next((key for key in keys if key in self._files), None)

    def tensor(self, module: str, kind: str, shape: tuple[int, ...]) -> Tensor:
        """The float32 "weight" or "bias" of one of the backbone's modules."""
        parts = []
        for source in self.family.sources(module):
            if (key := self._key(source, kind)) is None:
                raise EdgeflError(f"{self.name} lacks {source}.{kind}, which this task needs.")
            with safe_open(self._files[key], "pt") as file:
                part = file.get_tensor(key).float()
            parts.append(part.t() if self.family.transposed and ".layers." in module else part)
        fits = all(part.shape[1:] == shape[1:] for part in parts)
        if not fits or sum(map(len, parts)) != shape[0]:
            raise EdgeflError(f"{self.name}: {key} does not have the shape that config.json gives.")
        tensor = torch.cat(parts)
        if not tensor.sum().isfinite():
            raise EdgeflError(f"{self.name}: {key} holds values that are not finite.")
        return tensor

    def tokenizer(self) -> Any:
        """transformers' wrapper, which knows the special tokens."""
        try:
            found = self._transformers.AutoTokenizer.from_pretrained(
                self._source, trust_remote_code=False
            )
            # Given no files, transformers makes up a tokenizer of special tokens.
            if found.backend_tokenizer.get_vocab_size() <= len(found.all_special_ids) + 1:
                raise ValueError("no vocabulary was found")
        except Exception as error:  # tokenizers raises the bare class
            raise EdgeflError(
                f"{self.name} has no usable tokenizer ({_first_line(error)}). "
                "Save one beside the model, as tokenizer.json."
            ) from error
        return found


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
