"""The configs of Llama, Qwen2 and Qwen3: grouped-query attention, and one MLP in each layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fourstroke.worker.config.fields import Fields, UnsupportedCheckpoint, check_plain_layers, read_rope
from fourstroke.worker.config.model import GroupedConfig, ModelConfig
from fourstroke.worker.config.quantization import read_quantization


def read_llama(raw: Mapping[str, Any]) -> ModelConfig:
    fields = Fields(raw)
    return _read_model(fields, _read_attention(fields))


def read_qwen2(raw: Mapping[str, Any]) -> ModelConfig:
    fields = _qwen_fields(raw)
    return _read_model(fields, replace(_read_attention(fields), has_bias=True, has_out_bias=False))


def read_qwen3(raw: Mapping[str, Any]) -> ModelConfig:
    fields = _qwen_fields({"head_dim": 128} | Fields(raw))
    return _read_model(fields, replace(_read_attention(fields), has_norms=True))


def _qwen_fields(raw: Mapping[str, Any]) -> Fields:
    """Qwen's configs state a window even when it is switched off."""
    return Fields({**raw, "sliding_window": None})


def _read_attention(fields: Fields) -> GroupedConfig:
    heads = fields.count("num_attention_heads")
    kv_heads = fields.count("num_key_value_heads", heads)
    dim = fields.count("head_dim", fields.count("hidden_size") // heads)
    if heads % kv_heads:
        raise UnsupportedCheckpoint(
            f"num_key_value_heads must divide num_attention_heads; found {kv_heads} and {heads}."
        )
    if dim % 2:
        raise UnsupportedCheckpoint(f"head_dim must be even; found {dim}.")
    has_bias = fields.flag("attention_bias", False)
    return GroupedConfig(heads, kv_heads, dim, has_bias=has_bias, has_out_bias=has_bias)


def _read_model(fields: Fields, attention: GroupedConfig) -> ModelConfig:
    fields.choice("use_sliding_window", False)
    layers = fields.count("num_hidden_layers")
    check_plain_layers(fields, layers)
    return ModelConfig(
        vocab_size=fields.count("vocab_size"),
        hidden_size=fields.count("hidden_size"),
        mlp_width=fields.count("intermediate_size"),
        max_positions=fields.count("max_position_embeddings"),
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        tied_embeddings=fields.flag("tie_word_embeddings", False),
        rope=read_rope(fields, attention.rope_dim),
        attention=attention,
        indexer=None,
        experts=None,
        owns_indexer=(False,) * layers,
        has_experts=(False,) * layers,
        draft_layers=0,
        quantization=read_quantization(fields),
    )
