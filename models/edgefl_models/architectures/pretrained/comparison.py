"""Refuses a model that reads, computes or writes otherwise here than in transformers."""

from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from edgefl_models.architectures.pretrained.conversion import streamed_backbone
from edgefl_models.architectures.pretrained.published import PublishedModel
from edgefl_models.errors import EdgeflError
from edgefl_models.modalities.text.encoding import TextEncoder
from edgefl_models.spec import Role

_PROMPT = "The pump in the north field"
_TEXTS = (_PROMPT, ' Two  spaces,\ta tab,\nand "Zoë\'s" 4.5\u00a0kg: 水 ')
_SAMPLE_TEXTS, _CHARACTERS = 32, 400
_PROMPT_TOKENS, _NEW_TOKENS = 12, 4
_TOLERANCE = 2e-3  # of the outputs' spread; float32 sums in another order stay far below it
# transformers copies a mixture's experts into memory, where it maps all other weights.
_MIXTURE_LAYERS = 2


@torch.no_grad()
def compare_with_transformers(
    published: PublishedModel, role: Role, encoder: TextEncoder, texts: list[str]
) -> None:
    """Tokens, then outputs in float32 and a short greedy generation."""
    for text in [*_TEXTS, *(each[:_CHARACTERS] for each in texts[:_SAMPLE_TEXTS])]:
        _compare_tokens(published, role, encoder, text)
    layout = published.layout
    if layout.experts:
        layout = replace(layout, decoder_layers=min(layout.decoder_layers, _MIXTURE_LAYERS))
    new = min(_NEW_TOKENS, (layout.max_tokens or _PROMPT_TOKENS) // 2)
    room = min(_PROMPT_TOKENS, (layout.max_tokens or _PROMPT_TOKENS) - new)
    text = next(filter(str.strip, texts), _PROMPT)[:_CHARACTERS]
    pieces = encoder.pieces(text).ids or [encoder.vocabulary.pad]
    given = [*encoder.special.start, *pieces] if role == "decoder" else encoder.frame(pieces).ids
    ids = torch.tensor([given[:room]])
    mask = torch.ones_like(ids, dtype=torch.bool)

    # First, as it names a tensor that is missing or misshapen.
    ours = streamed_backbone(published, role, layout, classifier=encoder.special.classifier)
    hidden = ours.encode(ids, mask)
    theirs = in_float32(published.in_transformers(layout))
    if role == "masked-encoder" and layout.predicts_masks:
        compare_outputs(published, ours.logits(hidden), theirs(ids, mask.long()).logits)
    elif encoder.special.classifier:
        head = published.head()
        logits = nn.functional.linear(ours.pool(hidden, mask), head["weight"], head["bias"])
        compare_outputs(published, logits, theirs(ids, attention_mask=mask.long()).logits)
    elif role in ("encoder", "masked-encoder"):
        stack = theirs.get_encoder() if theirs.config.is_encoder_decoder else theirs.base_model
        compare_outputs(published, hidden, stack(ids, attention_mask=mask.long())[0])
    else:
        whole, logits = _generate(theirs, ids, new, encoder)
        seen, steps = whole[:, :-1], len(logits)
        memory = None if role == "decoder" else ours.remember(hidden, mask)
        if memory:
            seen = torch.cat([torch.tensor([[encoder.vocabulary.start]]), seen[:, 1:]], 1)
        # Equal logits at each step of their generation make it this model's too.
        hidden, _ = ours.decode(seen, None, None, memory, mask if memory else None)
        compare_outputs(published, ours.logits(hidden[0, -steps:]), logits)
        _compare_written(published, encoder, [] if memory else given[:room], whole[0, -steps:])
    theirs.to("meta")  # it lies in reference cycles, and would keep its files in memory


def _compare_tokens(published: PublishedModel, role: Role, encoder: TextEncoder, text: str) -> None:
    tokenizer, ids = published.tokenizer, encoder.pieces(text).ids
    pairs = [(ids, tokenizer(text, add_special_tokens=False).input_ids)]
    if role == "decoder":  # an end token that the tokenizer appends has no place in a prompt
        prompt = [*encoder.special.start, *ids]
        pairs.append((prompt, tokenizer(text).input_ids[: len(prompt)]))
    elif published.layout.encoder_layers or encoder.special.classifier:
        pairs.append((encoder.frame(ids).ids, tokenizer(text).input_ids))
        if ids:
            pairs.append((encoder.frame(ids, ids).ids, tokenizer(text, text).input_ids))
    if any(ours != theirs for ours, theirs in pairs):
        raise _mismatch(published, f"the text {text[:40]!r} gets other tokens")


def compare_outputs(published: PublishedModel, ours: Tensor, theirs: Tensor) -> None:
    spread = (theirs - theirs.mean()).norm().clamp(min=0.1)
    if not (error := float((ours - theirs).norm() / spread)) <= _TOLERANCE:
        raise _mismatch(published, f"its outputs differ by {error:.1%}, before quantizing")


def _compare_written(
    published: PublishedModel, encoder: TextEncoder, prompt: list[int], new: Tensor
) -> None:
    ours = encoder.decode(prompt) + encoder.continuation(prompt, new.tolist())
    theirs = published.tokenizer.decode(
        prompt + new.tolist(), skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    # A prompt that was cut within a character has no text of its own.
    if ours != theirs and "\ufffd" not in ours:
        raise _mismatch(published, f"it writes {ours!r} for {theirs!r}")


def _generate(model: Any, ids: Tensor, new: int, encoder: TextEncoder) -> tuple[Tensor, Tensor]:
    """The whole sequence, and the logits of each new token."""
    start = model.generation_config.decoder_start_token_id
    model.generation_config = type(model.generation_config)(  # without the model's own sampling
        max_new_tokens=new,
        pad_token_id=encoder.vocabulary.pad,
        decoder_start_token_id=encoder.vocabulary.start if start is None else start,
        output_logits=True,
        return_dict_in_generate=True,
    )
    written = model.generate(ids, attention_mask=torch.ones_like(ids))
    return written.sequences, torch.cat(written.logits)


class _Float32(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


def in_float32(model: nn.Module) -> Any:
    """Widens each weight only while it is used, so that the rest stay in their files."""
    for module in list(model.modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.dtype != torch.float32:
                register_parametrization(module, name, _Float32(), unsafe=True)
    return model


def _mismatch(published: PublishedModel, difference: str) -> EdgeflError:
    return EdgeflError(
        f"{published.name} behaves otherwise here than in transformers: {difference}. "
        "Choose another model."
    )
