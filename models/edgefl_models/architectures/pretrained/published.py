"""A model as it was published, in a folder or on the Hugging Face Hub. None of its code is run."""

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from edgefl_models.architectures.pretrained.families import FAMILIES, Family, Unsupported, family_of
from edgefl_models.architectures.pretrained.feed_forward import ACTIVATIONS
from edgefl_models.architectures.pretrained.layout import ModelLayout
from edgefl_models.errors import EdgeflError
from edgefl_models.settings import PRETRAINED_PREFIX
from edgefl_models.spec import Role

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_ADAPTER, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_GENERATION = "generation_config.json"
_OPTIONAL = (_ADAPTER, _GENERATION)
_LOADERS = {
    "encoder": "AutoModel",
    "masked-encoder": "AutoModelForMaskedLM",
    "decoder": "AutoModelForCausalLM",
    "encoder-decoder": "AutoModelForSeq2SeqLM",
}
_HALVES = {"F16": torch.float16, "BF16": torch.bfloat16}
_OLD_NAMES = {"weight": "gamma", "bias": "beta"}  # of the first BERTs' norms


class PublishedModel:
    """A pretrained model's checkpoint, read one tensor at a time."""

    def __init__(self, name: str, role: Role, families: Mapping[str, Family] = FAMILIES) -> None:
        self._families = families
        self.name, self._source, self._role = name, name.removeprefix(PRETRAINED_PREFIX), role
        self._types: set[str] = set()  # of the matrices in its files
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
            layout = families[self.config.model_type].layout(self.config)
            if layout.activation not in ACTIVATIONS:
                raise Unsupported(f'its activation is "{layout.activation}"')
            self.family = family_of(layout, families)
            self._files = self._list_tensors()
            self._has_adapter = self._find_adapter()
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
            # A cache, when it is offline or a mirror, cannot say that a file does not exist.
            unreachable = (
                isinstance(error, errors.LocalEntryNotFoundError) and file not in _OPTIONAL
            )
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
        if (kind := found.get("model_type")) not in (known := list(self._families)):
            raise Unsupported(f"its type is {json.dumps(kind)}, not one of {', '.join(known)}")
        if "quantization_config" in found:
            raise Unsupported("it is already quantized, and its float weights are needed")
        if "auto_map" in found:
            raise Unsupported("it brings code of its own")
        if "transformers_weights" in found:
            raise Unsupported(f"its config.json names other weights than {_WEIGHTS}")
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
                    for key in list(file.keys()):
                        files[key], part = path, file.get_slice(key)
                        if len(part.get_shape()) == 2 and "F" in part.get_dtype():
                            self._types.add(part.get_dtype())
            except (OSError, SafetensorError) as error:
                raise EdgeflError(f"{path} cannot be read ({error}). Fetch it again.") from error
        return files

    def _find_adapter(self) -> bool:
        if self._file(_ADAPTER) is None:
            return False
        if self._file(_ADAPTER_WEIGHTS) is None:
            raise Unsupported(f"it has no {_ADAPTER_WEIGHTS}, and pickled weights are never opened")
        if find_spec("peft") is None:  # without which transformers passes over the adapter
            raise EdgeflError(f"{self.name} has an adapter. To merge it, run: pip install peft")
        return True

    def _as_found(self, layout: ModelLayout) -> ModelLayout:
        def has(module: str) -> bool:
            sources = self.family.names.get(module)
            return sources is not None and self._key(sources, "weight") is not None

        return msgspec.structs.replace(
            layout,
            tied_output=layout.tied_output and not (has("output") and has("tokens")),
            predicts_masks=has("unmask.dense"),
        )

    def _spellings(self, source: str, kind: str) -> list[str]:
        names = [f"{source}.{spelling}" for spelling in (kind, _OLD_NAMES[kind])]
        return [prefix + name for prefix in (self.family.prefix, "") for name in names]

    def _key(self, source: str, kind: str) -> str | None:
        return next((key for key in self._spellings(source, kind) if key in self._files), None)

    def _tied_key(self, source: str, kind: str) -> str | None:
        """Of tensors that transformers ties, a file may hold any one."""
        with torch.device("meta"):
            kind_of_model = getattr(self._transformers, _LOADERS[self.layout.language_role])
            ties = kind_of_model.from_config(copy.deepcopy(self.config)).all_tied_weights_keys
        roots = {ties.get(key, key) for key in self._spellings(source, kind)}
        tied = [key for pair in ties.items() if pair[1] in roots for key in pair]
        return next((key for key in tied if key in self._files), None)

    @cached_property
    def _adapted(self) -> dict[str, Any]:
        """The modules that an adapter changes or replaces, by name."""
        if not self._has_adapter:
            return {}
        modules = self.in_transformers(self.layout).named_modules()
        return {name: module for name, module in modules if hasattr(module, "active_adapters")}

    def _read(self, source: str, kind: str) -> tuple[str, Tensor]:
        if (key := self._key(source, kind) or self._tied_key(source, kind)) is None:
            raise EdgeflError(f"{self.name} lacks {source}.{kind}, which this task needs.")
        module = self._adapted.get(self.family.prefix + source, self._adapted.get(source))
        if module is not None:
            module = copy.deepcopy(module).float()
            if hasattr(module, "base_layer"):
                module.merge()
                module = module.get_base_layer()
            return key, getattr(module, kind).detach()
        with safe_open(self._files[key], "pt") as file:
            return key, file.get_tensor(key).float()

    def tensor(self, module: str, kind: str, shape: tuple[int, ...]) -> Tensor:
        """The float32 "weight" or "bias" of one of the backbone's modules."""
        parts = []
        for source in self.family.sources(module):
            key, part = self._read(source, kind)
            part = part[self.layout.unused_positions :] if module.endswith(".positions") else part
            parts.append(part.t() if self.family.transposed and ".layers." in module else part)
        fits = all(part.shape[1:] == shape[1:] for part in parts)
        if not fits or sum(map(len, parts)) != shape[0]:
            raise EdgeflError(f"{self.name}: {key} does not have the shape that config.json gives.")
        tensor = torch.cat(parts)
        if not tensor.sum().isfinite():
            raise EdgeflError(f"{self.name}: {key} holds values that are not finite.")
        return tensor

    @property
    def labels(self) -> list[str]:
        """Those of a classifier that chooses one label for a text. Any other model has none."""
        config, head = self.config, self.family.names.get("head")
        chooses = any(
            name.endswith("SequenceClassification") for name in config.architectures or ()
        )
        chooses = chooses and config.problem_type in (None, "single_label_classification")
        if not (chooses and head and self._key(head, "weight")):
            return []
        return [str(label) for _, label in sorted(config.id2label.items())]

    def head(self) -> dict[str, Tensor]:
        """A classifier's output layer, with a row for each of its labels."""
        count, biased = len(self.labels), self.layout.encoder_layers
        return {
            "weight": self.tensor("head", "weight", (count, self.layout.width)),
            "bias": self.tensor("head", "bias", (count,)) if biased else torch.zeros(count),
        }

    def in_transformers(self, layout: ModelLayout) -> Any:
        """The model as transformers loads it, with its adapter, and as deep as `layout` says.

        In the type of its files, the weights are mapped into memory and not copied.
        """
        config, loader = copy.deepcopy(self.config), _LOADERS[self._role]
        if layout.experts:
            config.num_hidden_layers = layout.decoder_layers
        if self._role == "encoder":  # an adapter's names are those of the class that was saved
            saved = next(iter(config.architectures or ()), "")
            known = getattr(getattr(self._transformers, saved, None), "config_class", None)
            loader = saved if known is type(config) else loader
        kind = next(iter(self._types)) if len(self._types) == 1 else "F32"
        self._file(_GENERATION)  # fetched, for transformers to find it
        try:
            with self._quiet():
                model, report = getattr(self._transformers, loader).from_pretrained(
                    self._files_folder,
                    config=config,
                    dtype=_HALVES.get(kind, torch.float32),
                    attn_implementation="eager",
                    experts_implementation="eager",
                    use_safetensors=True,
                    trust_remote_code=False,
                    output_loading_info=True,
                )
        except Exception as error:  # transformers' and PEFT's errors share no base class
            raise EdgeflError(
                f"{self.name} does not load in transformers ({_first_line(error)}). Choose another."
            ) from error
        if self._has_adapter and (lacking := [k for k in report["missing_keys"] if "default" in k]):
            raise EdgeflError(
                f"{self.name}: transformers finds no {min(lacking)} in its adapter. "
                "Merge it with PEFT, or take it out of the folder."
            )
        return model

    @property
    def _files_folder(self) -> Path:
        path = self._file("config.json")
        assert path is not None
        return path.parent

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        """Without transformers' progress bar, and its report of the heads that go unused."""
        logging = self._transformers.logging
        verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if bars:
                logging.enable_progress_bar()

    def generation_tokens(self, name: str) -> list[int]:
        """A setting of generation, such as "eos_token_id", from where transformers takes it."""
        found = self._read_json(_GENERATION) or self.config.to_dict()
        value = found.get(name)
        tokens = value if isinstance(value, list) else [value]
        return [
            each for each in tokens if isinstance(each, int) and 0 <= each < self.layout.vocabulary
        ]

    @cached_property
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
