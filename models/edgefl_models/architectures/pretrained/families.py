"""The supported families of models: their configurations, and the names in their files."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from edgefl_models.architectures.pretrained.layout import ModelLayout


class Unsupported(Exception):
    """A model has a feature that is missing here. The message names it."""


def _refuse_if(config: Any, *options: str) -> None:
    for option in options:
        if getattr(config, option, False):
            raise Unsupported(f"it sets {option}")


def _usual(config: Any) -> dict[str, Any]:
    heads = config.num_attention_heads
    return {
        "family": config.model_type,
        "vocabulary": config.vocab_size,
        "width": config.hidden_size,
        "heads": heads,
        "key_heads": getattr(config, "num_key_value_heads", None) or heads,
        "head_width": getattr(config, "head_dim", None) or config.hidden_size // heads,
        "tied_output": config.tie_word_embeddings,
    }


def bert(config: Any) -> ModelLayout:
    _refuse_if(config, "is_decoder")
    if getattr(config, "position_embedding_type", "absolute") != "absolute":
        raise Unsupported(f"its positions are {config.position_embedding_type}")
    distilled = config.model_type == "distilbert"
    return ModelLayout(
        **_usual(config),
        encoder_layers=config.num_hidden_layers,
        inner_width=config.hidden_dim if distilled else config.intermediate_size,
        activation=config.activation if distilled else config.hidden_act,
        biases=True,
        norm_after=True,
        epsilon=1e-12 if distilled else config.layer_norm_eps,
        positions="learned",
        max_tokens=config.max_position_embeddings,
        segments=0 if distilled else config.type_vocab_size,
    )


def roberta(config: Any) -> ModelLayout:
    """BERT, but that it counts positions from one past the padding token's id."""
    unused = config.pad_token_id + 1
    longest = config.max_position_embeddings - unused
    return replace(bert(config), unused_positions=unused, max_tokens=longest)


def gpt2(config: Any) -> ModelLayout:
    _refuse_if(config, "scale_attn_by_inverse_layer_idx", "add_cross_attention")
    return ModelLayout(
        **_usual(config),
        decoder_layers=config.n_layer,
        scaled_attention=config.scale_attn_weights,
        inner_width=config.n_inner or 4 * config.n_embd,
        activation=config.activation_function,
        biases=True,
        epsilon=config.layer_norm_epsilon,
        positions="learned",
        max_tokens=config.n_positions,
    )


def llama(config: Any) -> ModelLayout:
    _refuse_if(config, "attention_bias", "mlp_bias")
    rotary = config.rope_parameters
    # Within a sliding window, attention is the usual kind.
    longest = getattr(config, "sliding_window", None) or config.max_position_embeddings
    if rotary["rope_type"] == "longrope":  # whose speeds change past this length
        longest = min(longest, rotary["original_max_position_embeddings"])
    return ModelLayout(
        **_usual(config),
        **_scaled_rotary(config),
        query_biases=config.model_type == "qwen2",
        head_norms=config.model_type == "qwen3",
        decoder_layers=config.num_hidden_layers,
        inner_width=config.intermediate_size,
        activation=config.hidden_act,
        gated=True,
        experts=getattr(config, "num_local_experts", 0),
        top_k=getattr(config, "num_experts_per_tok", 0),
        biases=False,
        epsilon=config.rms_norm_eps,
        positions="rotary",
        max_tokens=longest,
        rotary_base=rotary["rope_theta"],
    )


def _scaled_rotary(config: Any) -> dict[str, Any]:
    """Each method of scaling comes down to other speeds and a gain, which transformers gives."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if (method := config.rope_parameters["rope_type"]) == "default":
        return {}
    if method not in ("linear", "dynamic", "llama3", "yarn", "longrope"):
        raise Unsupported(f'its rotary positions are scaled by the method "{method}"')
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        raise Unsupported("it sets partial_rotary_factor")
    speeds, gain = ROPE_INIT_FUNCTIONS[method](config)
    return {"rotary_speeds": tuple(speeds.tolist()), "rotary_gain": float(gain)}


def t5(config: Any) -> ModelLayout:
    return ModelLayout(
        **{**_usual(config), "head_width": config.d_kv},
        encoder_layers=config.num_layers,
        decoder_layers=config.num_decoder_layers,
        scaled_attention=False,
        inner_width=config.d_ff,
        activation=config.dense_act_fn,
        gated=config.is_gated_act,
        biases=False,
        epsilon=config.layer_norm_epsilon,
        positions="relative",
        buckets=config.relative_attention_num_buckets,
        max_distance=config.relative_attention_max_distance,
        output_scale=config.d_model**-0.5 if config.scale_decoder_outputs else 1.0,
    )


class Family(NamedTuple):
    """A kind of published model: how to read its configuration and find its tensors.

    `names` gives each module's sources, with # for a number. Several are stacked in order.
    """

    layout: Callable[[Any], ModelLayout]
    prefix: str  # what a task's model puts before the names of the bare model
    names: dict[str, str]
    transposed: bool = False  # the layers' matrices are stored as (inputs, outputs)

    def sources(self, module: str) -> list[str]:
        sources = self.names[re.sub(r"\d+", "#", module)].split()
        return [name.replace("#", "{}").format(*re.findall(r"\d+", module)) for name in sources]


def layer_names(ours: str, theirs: str, names: dict[str, str]) -> dict[str, str]:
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
    "pooler": "pooler.dense",
    "head": "classifier",
} | layer_names("encoder", "encoder.layer", {
    "attention.inputs": "attention.self.query attention.self.key attention.self.value",
    "attention.output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "feed.up": "intermediate.dense",
    "feed.down": "output.dense",
    "feed_norm": "output.LayerNorm",
})  # fmt: skip

_ROBERTA = _BERT | {
    "unmask.dense": "lm_head.dense",
    "unmask.norm": "lm_head.layer_norm",
    "unmask": "lm_head",
    "output": "lm_head.decoder",
    "pooler": "classifier.dense",
    "head": "classifier.out_proj",
}

_DISTILBERT = {
    "tokens": "embeddings.word_embeddings",
    "encoder.positions": "embeddings.position_embeddings",
    "encoder.norm": "embeddings.LayerNorm",
    "unmask.dense": "vocab_transform",
    "unmask.norm": "vocab_layer_norm",
    "unmask": "vocab_projector",
    "output": "vocab_projector",
    "pooler": "pre_classifier",
    "head": "classifier",
} | layer_names("encoder", "transformer.layer", {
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
    "head": "score",
    "output": "lm_head",
} | layer_names("decoder", "h", {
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
    "head": "score",
    "output": "lm_head",
} | layer_names("decoder", "layers", {
    "attention.inputs": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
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
        names |= layer_names(stack, f"{stack}.block", {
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
    "bert": Family(bert, "bert.", _BERT),
    "distilbert": Family(bert, "distilbert.", _DISTILBERT),
    "roberta": Family(roberta, "roberta.", _ROBERTA),
    "xlm-roberta": Family(roberta, "roberta.", _ROBERTA),
    "gpt2": Family(gpt2, "transformer.", _GPT2, transposed=True),
    "llama": Family(llama, "model.", _LLAMA),
    "mixtral": Family(llama, "model.", _LLAMA),
    "qwen2": Family(llama, "model.", _LLAMA),
    "qwen3": Family(llama, "model.", _LLAMA),
    "t5": Family(t5, "", _t5_names(gated=False)),
}


def family_of(layout: ModelLayout, families: Mapping[str, Family] = FAMILIES) -> Family:
    family = families[layout.family]
    return family._replace(names=_t5_names(layout.gated)) if layout.family == "t5" else family
