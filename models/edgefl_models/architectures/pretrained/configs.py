"""Reads a layout from each family's configuration, as transformers gives it."""

from typing import Any

from edgefl_models.architectures.pretrained.layout import Layout


class Unsupported(Exception):
    """Says which of a model's features is missing here."""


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
        "tied_output": getattr(config, "tie_word_embeddings", True),
    }


def bert(config: Any) -> Layout:
    _refuse_if(config, "is_decoder")
    if getattr(config, "position_embedding_type", "absolute") != "absolute":
        raise Unsupported(f"its positions are {config.position_embedding_type}")
    distilled = config.model_type == "distilbert"
    return Layout(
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


def gpt2(config: Any) -> Layout:
    _refuse_if(config, "scale_attn_by_inverse_layer_idx", "add_cross_attention")
    return Layout(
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


def llama(config: Any) -> Layout:
    _refuse_if(config, "attention_bias", "mlp_bias")
    rotary = getattr(config, "rope_parameters", None) or config.rope_scaling or {}
    if (scaling := rotary.get("rope_type", "default")) != "default":
        raise Unsupported(f'its rotary positions are scaled by the method "{scaling}"')
    return Layout(
        **_usual(config),
        decoder_layers=config.num_hidden_layers,
        inner_width=config.intermediate_size,
        activation=config.hidden_act,
        gated=True,
        experts=getattr(config, "num_local_experts", 0),
        top_k=getattr(config, "num_experts_per_tok", 0),
        biases=False,
        epsilon=config.rms_norm_eps,
        positions="rotary",
        # Within a sliding window, attention is the usual kind.
        max_tokens=getattr(config, "sliding_window", None) or config.max_position_embeddings,
        rotary_base=rotary.get("rope_theta") or config.rope_theta,
    )


def t5(config: Any) -> Layout:
    scaled = getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
    return Layout(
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
        output_scale=config.d_model**-0.5 if scaled else 1.0,
    )
