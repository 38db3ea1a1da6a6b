"""The architecture behind model.name = "hf:NAME_OR_FOLDER"."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from edgefl_models.architectures.base import Backbone, Runtime
from edgefl_models.architectures.pretrained.backbone import PretrainedBackbone
from edgefl_models.architectures.pretrained.conversion import calibration_ids, convert
from edgefl_models.architectures.pretrained.layout import ModelLayout, read_layout, write_layout
from edgefl_models.architectures.pretrained.matrices import Storage
from edgefl_models.architectures.pretrained.published import PublishedModel
from edgefl_models.errors import EdgeflError
from edgefl_models.modalities import modality_of
from edgefl_models.settings import TrainSettings
from edgefl_models.spec import BASE_FILE, INITIAL_FILE, TOKENIZER_FILE, ModelSpec, Role, Vocabulary

RANK = 16
ADAPTER_LR = 1e-3
FULL_LR = 1e-4
HEAD_LR = 1e-2  # at either default; a job's own train.lr scales it along


def prepare(folder: Path, spec: ModelSpec, role: Role, texts: Callable[[], list[str]]) -> ModelSpec:
    name = spec.model.name
    if not modality_of(spec).reads_tokens:
        raise EdgeflError(f'{name} reads only text. Use model.name = "transformer".')
    train = _decide_training(spec, role)
    published = PublishedModel(name)
    layout = published.layout
    _check_role(spec, layout, role)
    tokenizer, vocabulary = _tokenizer(published, role)
    max_tokens = min(spec.max_tokens, layout.max_tokens or spec.max_tokens)

    storage = _storage(train, Runtime())
    ids = calibration_ids(tokenizer, vocabulary, role, layout.max_tokens or 512)
    tensors = convert(published, role, storage, ids)
    file, prefix = (BASE_FILE, "") if storage.frozen else (INITIAL_FILE, "backbone.")
    save_file({prefix + name: tensor for name, tensor in tensors.items()}, folder / file)
    (folder / file).chmod(0o644)  # safetensors leaves it to its owner, who may not be who serves
    tokenizer.save(str(folder / TOKENIZER_FILE), pretty=False)
    write_layout(folder, layout)
    data = replace(spec.data, max_tokens=max_tokens)
    return replace(spec, data=data, train=train, vocabulary=vocabulary)


def load(folder: Path, spec: ModelSpec, role: Role, runtime: Runtime) -> Backbone:
    storage = _storage(spec.train, runtime)
    backbone = PretrainedBackbone(read_layout(folder), role, storage)
    if storage.frozen:
        backbone.load_state_dict(load_file(folder / BASE_FILE), strict=False, assign=True)
    only_adapters = spec.train.only == "adapters"
    backbone.head_lr_scale = 0.0 if only_adapters else HEAD_LR / _default_lr(spec.train)
    return backbone


def _trains_every_weight(train: TrainSettings) -> bool:
    return train.lora_rank == 0 and train.only != "head"


def _default_lr(train: TrainSettings) -> float:
    return FULL_LR if _trains_every_weight(train) else ADAPTER_LR


def _storage(train: TrainSettings, runtime: Runtime) -> Storage:
    rank = 0 if train.only == "head" else train.lora_rank or 0
    return Storage(runtime, train.bits, rank, frozen=not _trains_every_weight(train))


def _decide_training(spec: ModelSpec, role: Role) -> TrainSettings:
    train = spec.train
    if train.only == "head" and role != "encoder":
        raise EdgeflError(f'train.only is "head", but {spec.task} adds none. Remove the key.')
    if train.only == "adapters" and train.lora_rank == 0:
        raise EdgeflError('train.only is "adapters", but train.lora_rank is 0. Remove either.')
    rank = RANK if train.lora_rank is None else train.lora_rank
    return replace(train, lora_rank=rank, lr=train.lr or _default_lr(train))


def _check_role(spec: ModelSpec, layout: ModelLayout, role: Role) -> None:
    kind = "encoder-decoder" if layout.encoder_layers else "decoder"
    kind = kind if layout.decoder_layers else "masked-encoder"
    described = {
        "masked-encoder": "an encoder, like BERT",
        "decoder": "a decoder, like GPT-2",
        "encoder-decoder": "an encoder with a decoder, like T5",
    }
    if role not in ("encoder", kind):
        raise EdgeflError(
            f"{spec.model.name} is {described[kind]}. For {spec.task}, choose {described[role]}."
        )


def _tokenizer(published: PublishedModel, role: Role) -> tuple[Tokenizer, Vocabulary]:
    found, layout = published.tokenizer(), published.layout
    tokenizer: Tokenizer = found.backend_tokenizer
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if tokenizer.get_vocab_size() > layout.vocabulary:
        raise EdgeflError(
            f"{published.name} embeds {layout.vocabulary} tokens, but its tokenizer has "
            f"{tokenizer.get_vocab_size()}. Save the model with its own tokenizer."
        )
    end, mask = found.eos_token_id, found.mask_token_id
    if (layout.decoder_layers and end is None) or (role == "masked-encoder" and mask is None):
        needed = "an end" if layout.decoder_layers else "a mask"
        raise EdgeflError(f"{published.name}: its tokenizer lacks {needed} token. Choose another.")
    pad = _first(found.pad_token_id, end, 0)
    if layout.encoder_layers:
        start = _first(getattr(published.config, "decoder_start_token_id", None), pad)
    else:
        start = _first(found.bos_token_id, end)
        if role == "encoder":  # a decoder's tokenizer marks neither a pair's parts nor their ends
            tokenizer.post_processor = TemplateProcessing(
                single="start $A end",
                pair="start $A end $B:1 end:1",
                special_tokens=[
                    {"id": name, "ids": [token], "tokens": [tokenizer.id_to_token(token)]}
                    for name, token in (("start", start), ("end", end))
                ],
            )
    return tokenizer, Vocabulary(size=layout.vocabulary, pad=pad, start=start, end=end, mask=mask)


def _first(*tokens: int | None) -> int:
    return next(token for token in tokens if token is not None)
