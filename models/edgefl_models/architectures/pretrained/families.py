"""The supported families of models, and what each calls the modules in its files."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from edgefl_models.architectures.pretrained import configs
from edgefl_models.architectures.pretrained.layout import Layout


class Family(NamedTuple):
    """`names` gives each module's sources, with # for a number. Several are stacked in order."""

    layout: Callable[[Any], Layout]
    prefix: str  # what a task's model puts before the names of the bare model
    names: dict[str, str]
    transposed: bool = False  # the layers' matrices are stored as (inputs, outputs)

    def sources(self, module: str) -> list[str]:
        sources = self.names[re.sub(r"\d+", "#", module)].split()
        return [name.replace("#", "{}").format(*re.findall(r"\d+", module)) for name in sources]


def _layers(ours: str, theirs: str, names: dict[str, str]) -> dict[str, str]:
    return {
        f"{ours}.layers.#.{module}": " ".join(f"{theirs}.#.{name}" for name in sources.split())
        for module, sources in names.items()
    }


_BERT = {
    "tokens": "embeddings.word_embeddings",
    "encoder.positions": "embeddings.position_embeddings",
    "encoder.segments": "embeddings.token_type_embeddings",
    "encoder.norm": "embeddings.LayerNorm",
    "unmask.dense": "cls.predictions.transform.dense",
    "unmask.norm": "cls.predictions.transform.LayerNorm",
    "unmask": "cls.predictions",
    "output": "cls.predictions.decoder",
} | _layers("encoder", "encoder.layer", {
    "attention.inputs": "attention.self.query attention.self.key attention.self.value",
    "attention.output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "feed.up": "intermediate.dense",
    "feed.down": "output.dense",
    "feed_norm": "output.LayerNorm",
})  # fmt: skip

_DISTILBERT = {
    "tokens": "embeddings.word_embeddings",
    "encoder.positions": "embeddings.position_embeddings",
    "encoder.norm": "embeddings.LayerNorm",
    "unmask.dense": "vocab_transform",
    "unmask.norm": "vocab_layer_norm",
    "unmask": "vocab_projector",
    "output": "vocab_projector",
} | _layers("encoder", "transformer.layer", {
    "attention.inputs": "attention.q_lin attention.k_lin attention.v_lin",
    "attention.output": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "feed.up": "ffn.lin1",
    "feed.down": "ffn.lin2",
    "feed_norm": "output_layer_norm",
})  # fmt: skip

_GPT2 = {
    "tokens": "wte",
    "decoder.positions": "wpe",
    "decoder.norm": "ln_f",
    "output": "lm_head",
} | _layers("decoder", "h", {
    "attention.inputs": "attn.c_attn",
    "attention.output": "attn.c_proj",
    "attention_norm": "ln_1",
    "feed.up": "mlp.c_fc",
    "feed.down": "mlp.c_proj",
    "feed_norm": "ln_2",
})  # fmt: skip

_LLAMA = {
    "tokens": "embed_tokens",
    "decoder.norm": "norm",
    "output": "lm_head",
} | _layers("decoder", "layers", {
    "attention.inputs": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "attention_norm": "input_layernorm",
    "feed.up": "mlp.gate_proj mlp.up_proj",
    "feed.down": "mlp.down_proj",
    "feed.router": "block_sparse_moe.gate",
    "feed.experts.#.up": "block_sparse_moe.experts.#.w1 block_sparse_moe.experts.#.w3",
    "feed.experts.#.down": "block_sparse_moe.experts.#.w2",
    "feed_norm": "post_attention_layernorm",
})  # fmt: skip


def _t5_names(gated: bool) -> dict[str, str]:
    names = {"tokens": "shared", "output": "lm_head"}
    own, other = "layer.0.SelfAttention", "layer.1.EncDecAttention"
    for stack, last in (("encoder", "layer.1"), ("decoder", "layer.2")):
        feed = f"{last}.DenseReluDense"
        names[f"{stack}.distances"] = f"{stack}.block.0.{own}.relative_attention_bias"
        names[f"{stack}.norm"] = f"{stack}.final_layer_norm"
        names |= _layers(stack, f"{stack}.block", {
            "attention.inputs": f"{own}.q {own}.k {own}.v",
            "attention.output": f"{own}.o",
            "attention_norm": "layer.0.layer_norm",
            "cross.query": f"{other}.q",
            "cross.memory": f"{other}.k {other}.v",
            "cross.output": f"{other}.o",
            "cross_norm": "layer.1.layer_norm",
            "feed.up": f"{feed}.wi_0 {feed}.wi_1" if gated else f"{feed}.wi",
            "feed.down": f"{feed}.wo",
            "feed_norm": f"{last}.layer_norm",
        })  # fmt: skip
    return names


FAMILIES = {
    "bert": Family(configs.bert, "bert.", _BERT),
    "distilbert": Family(configs.bert, "distilbert.", _DISTILBERT),
    "gpt2": Family(configs.gpt2, "transformer.", _GPT2, transposed=True),
    "llama": Family(configs.llama, "model.", _LLAMA),
    "mixtral": Family(configs.llama, "model.", _LLAMA),
    "t5": Family(configs.t5, "", _t5_names(gated=False)),
}


def family_of(layout: Layout) -> Family:
    family = FAMILIES[layout.family]
    return family._replace(names=_t5_names(layout.gated)) if layout.family == "t5" else family
