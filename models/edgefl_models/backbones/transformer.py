"""The built-in Transformer: an encoder, a decoder or both, with the norm before each branch."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import Tensor, nn

from edgefl_models.backbones.base import Backbone, Packing, Runtime, parameter
from edgefl_models.backbones.embeddings import PatchTokens, RowTokens
from edgefl_models.backbones.layers import Attention, FeedForward, Layout, Norm, Rotation
from edgefl_models.blueprint import Blueprint, Role
from edgefl_models.errors import EdgeflError
from edgefl_models.text.vocabulary import write_tokenizer
from edgefl_models.training.defaults import tuning


def prepare(
    folder: Path, blueprint: Blueprint, role: Role, texts: Callable[[], list[str]]
) -> Blueprint:
    model, train, tuned = blueprint.model, blueprint.train, tuning(blueprint)
    if model.width % model.heads:
        raise EdgeflError(
            f"model.width is {model.width}. Make it a multiple of model.heads, {model.heads}."
        )
    if train.lora_rank:
        raise EdgeflError(
            f'train.lora_rank needs a pretrained model, and "{model.name}" is not one. '
            "Remove it, or set model.name to hf:NAME."
        )
    if blueprint.input_kind == "text":
        vocabulary = write_tokenizer(folder, texts(), role, tuned.vocabulary)
        blueprint = replace(blueprint, vocabulary=vocabulary)
    return replace(blueprint, train=replace(train, lora_rank=0, lr=train.lr or tuned.lr))


def load(folder: Path, blueprint: Blueprint, role: Role, runtime: Runtime) -> Backbone:
    width, tuned = blueprint.model.width, tuning(blueprint)
    return Transformer(blueprint, role, runtime, lambda: FeedForward(width, tuned))


class Block(nn.Module):
    def __init__(
        self, blueprint: Blueprint, runtime: Runtime, feed_forward: nn.Module, *, cross: bool
    ) -> None:
        super().__init__()
        width, heads, tuned = blueprint.model.width, blueprint.model.heads, tuning(blueprint)
        self.runtime, self.dropout = runtime, tuned.dropout
        self.attention_norm, self.attention = Norm(width), Attention(width, heads, tuned)
        if cross:
            self.cross_norm, self.cross = Norm(width), Attention(width, heads, tuned)
        self.feed_forward_norm, self.feed_forward = Norm(width), feed_forward

    def forward(
        self, x: Tensor, layout: Layout, past: list[Tensor], memory: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        packing, normed = layout.packing, self.attention_norm(x)
        seen = self.attention.keys_and_values(normed, packing, layout.rotation)
        if past:
            seen = [torch.cat(parts, dim=2) for parts in zip(past, seen, strict=True)]
        x = x + self._drop(self.attention(normed, seen, packing, layout.visible, layout.rotation))
        if memory:
            x = x + self._drop(
                self.cross(self.cross_norm(x), memory, packing, layout.memory_visible)
            )
        return x + self._drop(self.feed_forward(self.feed_forward_norm(x))), seen

    def _drop(self, x: Tensor) -> Tensor:
        return self.runtime.dropout(x, self.dropout if self.training else 0)


class Stack(nn.Module):
    def __init__(self, blocks: list[Block], width: int, runtime: Runtime) -> None:
        super().__init__()
        self.blocks, self.norm, self.runtime = nn.ModuleList(blocks), Norm(width), runtime

    def forward(
        self, x: Tensor, layout: Layout, past: list[Tensor], memory: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        present: list[Tensor] = []
        for depth, block in enumerate(self.blocks):
            own = slice(2 * depth, 2 * depth + 2)
            x, seen = self.runtime.layer(block, x, layout, past[own], memory[own])
            present += seen
        return layout.packing.unpack(self.norm(x)), present  # (T, W) -> (B, L, W)


class Transformer(Backbone):
    quantized_head = True

    def __init__(
        self,
        blueprint: Blueprint,
        role: Role,
        runtime: Runtime,
        feed_forward: Callable[[], nn.Module],
    ) -> None:
        super().__init__()
        model, tuned, columns = blueprint.model, tuning(blueprint), len(blueprint.inputs)
        self.width, self.runtime, self.tuning = model.width, runtime, tuned
        self.cache_shape = (2 * model.layers, model.heads, model.width // model.heads)
        self.head_lr_scale, self.weight_decay = tuned.head_lr_scale, tuned.weight_decay
        self.label_smoothing, self.head_std = tuned.label_smoothing, tuned.head_std

        def table(rows: int) -> nn.Parameter:
            std, lr_scale = tuned.embedding_std, tuned.embedding_lr_scale
            return parameter(rows, model.width, std=std, quantized=True, lr_scale=lr_scale)

        def stack(cross: bool) -> Stack:
            blocks = [
                Block(blueprint, runtime, feed_forward(), cross=cross) for _ in range(model.layers)
            ]
            return Stack(blocks, model.width, runtime)

        if window := blueprint.data.window:
            self.numbers: nn.Module = PatchTokens(window, columns, model.width, tuned)
        elif blueprint.input_kind == "rows":
            self.numbers = RowTokens(columns, model.width, tuned)
        else:
            self.embedding = table(blueprint.tokens.size)
            if columns == 2:
                self.segments = table(2)
        if role != "decoder":
            self.encoder = stack(cross=False)
        if role in ("decoder", "encoder-decoder"):
            self.decoder = stack(cross=role == "encoder-decoder")
        if role != "encoder":
            self.logit_bias = parameter(blueprint.tokens.size, lr_scale=tuned.head_lr_scale)

    def lr_factor(self, progress: float) -> float:
        return self.tuning.lr_factor(progress)

    def encode(self, ids: Tensor, mask: Tensor, segments: Tensor | None = None) -> Tensor:
        packing = self._packing(ids, mask)
        x = F.embedding(packing.pack(ids), self.embedding)  # (T, W)
        if self.training and self.tuning.token_dropout:
            x = x * self.runtime.dropout(x.new_ones(len(x), 1), self.tuning.token_dropout)
        if segments is not None:
            x = x + F.embedding(packing.pack(segments), self.segments)
        positions = torch.arange(ids.shape[1], device=ids.device)
        layout = Layout(packing, mask[:, None, None], self._rotation(positions, ids, packing))
        return self.encoder(x, layout, [], [])[0]

    def encode_numbers(self, values: Tensor) -> Tensor:
        if self.training and self.tuning.input_noise:
            noise = torch.randn(values.shape, generator=self.runtime.generator)
            values = values + self.tuning.input_noise * noise.to(values.device)
        x = self.numbers(values)  # (B, L, W)
        packing = self._packing(x, None)
        return self.encoder(packing.pack(x), Layout(packing), [], [])[0].mean(1)

    def remember(self, encoded: Tensor, mask: Tensor) -> list[Tensor]:
        packing = self._packing(encoded, mask)
        x = packing.pack(encoded)
        crosses = [each for name, each in self.decoder.named_modules() if name.endswith(".cross")]
        return [tensor for cross in crosses for tensor in cross.keys_and_values(x, packing)]

    def decode(
        self,
        ids: Tensor,
        mask: Tensor | None,
        past: list[Tensor] | None = None,
        memory: list[Tensor] | None = None,
        memory_mask: Tensor | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        packing, earlier = self._packing(ids, mask), past[0].shape[2] if past else 0
        keys = torch.arange(earlier + ids.shape[1], device=ids.device)
        positions = keys[earlier:]
        layout = Layout(
            packing,
            visible=keys <= positions[:, None],  # which also hides padding, as it is on the right
            rotation=self._rotation(positions, ids, packing),
            memory_visible=None if memory_mask is None else memory_mask[:, None, None],
        )
        x = F.embedding(packing.pack(ids), self.embedding)
        return self.decoder(x, layout, past or [], memory or [])

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.embedding, self.logit_bias)

    def _packing(self, x: Tensor, mask: Tensor | None) -> Packing:
        return Packing(x.shape[0], x.shape[1], None if self.runtime.exporting else mask)

    def _rotation(self, positions: Tensor, ids: Tensor, packing: Packing) -> Rotation:
        return Rotation(packing.pack(positions.expand_as(ids)).float(), self.cache_shape[2])
