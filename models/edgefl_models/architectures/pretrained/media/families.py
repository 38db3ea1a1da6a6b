"""The supported encoders: their configurations, and the names in their files."""

from typing import Any

from edgefl_models.architectures.pretrained.families import Family, Unsupported, layer_names
from edgefl_models.architectures.pretrained.layout import ModelLayout

WHISPER_EPSILON = 1e-5


def _encoder(config: Any, layers: int, heads: int, **options: Any) -> ModelLayout:
    return ModelLayout(
        family=config.model_type,
        vocabulary=0,
        width=config.hidden_size,
        encoder_layers=layers,
        heads=heads,
        key_heads=heads,
        head_width=config.hidden_size // heads,
        biases=True,
        positions="learned",
        **options,
    )


def vit(config: Any) -> ModelLayout:
    """DINOv2 is a ViT that scales each branch's output."""
    if getattr(config, "use_swiglu_ffn", False):
        raise Unsupported("it sets use_swiglu_ffn")
    if config.num_channels != 3:
        raise Unsupported("it does not read red, green and blue")
    if not isinstance(config.patch_size, int) or not isinstance(config.image_size, int):
        raise Unsupported("its pictures or patches are not given as squares")
    is_dino = config.model_type == "dinov2"
    return _encoder(
        config,
        config.num_hidden_layers,
        config.num_attention_heads,
        inner_width=int(config.hidden_size * config.mlp_ratio)
        if is_dino
        else config.intermediate_size,
        activation=config.hidden_act,
        epsilon=config.layer_norm_eps,
    )


def whisper(config: Any) -> ModelLayout:
    return _encoder(
        config,
        config.encoder_layers,
        config.encoder_attention_heads,
        inner_width=config.encoder_ffn_dim,
        activation=config.activation_function,
        epsilon=WHISPER_EPSILON,
        max_tokens=config.max_source_positions,
    )


_PICTURE = {"stem.patches": "embeddings.patch_embeddings.projection", "encoder.norm": "layernorm"}
_ATTENTION = {
    "attention.inputs": " ".join(f"attention.attention.{n}" for n in ("query", "key", "value")),
    "attention.output": "attention.output.dense",
}

_VIT = _PICTURE | layer_names("encoder", "encoder.layer", _ATTENTION | {
    "attention_norm": "layernorm_before",
    "feed.up": "intermediate.dense",
    "feed.down": "output.dense",
    "feed_norm": "layernorm_after",
})  # fmt: skip

_DINOV2 = _PICTURE | layer_names("encoder", "encoder.layer", _ATTENTION | {
    "attention_norm": "norm1",
    "attention_scale": "layer_scale1",
    "feed.up": "mlp.fc1",
    "feed.down": "mlp.fc2",
    "feed_norm": "norm2",
    "feed_scale": "layer_scale2",
})  # fmt: skip

_WHISPER = {
    "stem.first": "encoder.conv1",
    "stem.second": "encoder.conv2",
    "encoder.norm": "encoder.layer_norm",
} | layer_names("encoder", "encoder.layers", {
    "attention.inputs": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "attention.output": "self_attn.out_proj",
    "attention_norm": "self_attn_layer_norm",
    "feed.up": "fc1",
    "feed.down": "fc2",
    "feed_norm": "final_layer_norm",
})  # fmt: skip

# By the modality that they read.
MEDIA_FAMILIES = {
    "image": {"vit": Family(vit, "vit.", _VIT), "dinov2": Family(vit, "dinov2.", _DINOV2)},
    "audio": {"whisper": Family(whisper, "model.", _WHISPER)},
}
