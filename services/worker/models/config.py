"""A latent-attention model's dimensions, read and checked once from config.json."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fourstroke.common.errors import StartupError


class UnsupportedCheckpoint(StartupError):
    pass


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    query_rank: int
    latent_rank: int
    nope_dim: int  # a query head is [nope_dim | rope_dim]
    rope_dim: int
    value_dim: int
    softmax_scale: float
    interleaved: bool  # rotary pairs are (2j, 2j + 1) if true, else (j, j + rope_dim / 2)
    has_bias: bool


@dataclass(frozen=True)
class IndexerConfig:
    heads: int
    dim: int  # the first rope_dim values of a head rotate
    rope_dim: int
    top_k: int
    interleaved: bool
    norm_eps: float = 1e-6  # fixed by the architecture; not in config.json


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    chosen: int
    width: int
    shared_width: int
    groups: int
    chosen_groups: int
    normalise: bool
    scale: float


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    mlp_width: int
    max_positions: int
    norm_eps: float  # also for the two latent norms, as in training; transformers gives those 1e-6
    tied_embeddings: bool
    rope: Mapping[str, Any]  # in the form of `rope_parameters`
    attention: AttentionConfig
    indexer: IndexerConfig | None  # None: attention is dense
    experts: ExpertsConfig | None
    owns_indexer: tuple[bool, ...]  # per layer; the others borrow the picks of the closest owner below
    has_experts: tuple[bool, ...]  # per layer
    draft_layers: int  # MTP layers stored after the main ones
    fp8_block: tuple[int, int] | None  # rows and columns under one scale of an FP8 weight
    drafts_share_picks: bool = False  # later drafts of a step reuse the first one's picks
    drafting: bool = False  # the last layer is the checkpoint's draft layer

    @property
    def layers(self) -> int:
        return len(self.has_experts)

    @property
    def main_layers(self) -> int:
        return self.layers - self.drafting

    def with_draft_layer(self) -> "ModelConfig":
        if not self.draft_layers:
            raise UnsupportedCheckpoint("The model has no draft layer for mtp; the method ngram needs none.")
        return replace(
            self,
            owns_indexer=(*self.owns_indexer, self.indexer is not None),
            has_experts=(*self.has_experts, self.experts is not None),
            drafting=True,
        )


def read_glm_config(raw: Mapping[str, Any]) -> ModelConfig:
    fields = {name: value for name, value in raw.items() if value is not None}
    for name, only in (("hidden_act", "silu"), ("scoring_func", "sigmoid"), ("mlp_bias", False)):
        if fields.get(name, only) != only:
            raise UnsupportedCheckpoint(
                f"config.json has {name} {fields[name]!r}; only {only!r} is supported."
            )
    layers = _count(fields, "num_hidden_layers")
    rope = _read_rope(fields)
    attention = _read_attention(fields, rope)
    indexer = _read_indexer(fields, attention) if "index_topk" in fields else None
    has_experts = _expert_layers(fields, layers)
    return ModelConfig(
        vocab_size=_count(fields, "vocab_size"),
        hidden_size=_count(fields, "hidden_size"),
        mlp_width=_count(fields, "intermediate_size"),
        max_positions=_count(fields, "max_position_embeddings"),
        norm_eps=_number(fields, "rms_norm_eps", 1e-5),
        tied_embeddings=_flag(fields, "tie_word_embeddings", False),
        rope=rope,
        attention=attention,
        indexer=indexer,
        experts=_read_experts(fields) if any(has_experts) else None,
        owns_indexer=_index_owners(fields, layers) if indexer else (False,) * layers,
        has_experts=has_experts,
        draft_layers=_count(fields, "num_nextn_predict_layers", 0, least=0),
        fp8_block=_read_quantisation(fields),
        drafts_share_picks=indexer is not None and _flag(fields, "index_share_for_mtp_iteration", False),
    )


def yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _count(fields: Mapping[str, Any], name: str, default: int | None = None, least: int = 1) -> int:
    value = fields.get(name, default)
    if type(value) is not int or value < least:
        raise _needs(fields, name, f"a whole number of at least {least}")
    return value


def _number(fields: Mapping[str, Any], name: str, default: float) -> float:
    value = fields.get(name, default)
    if type(value) not in (int, float) or value <= 0:
        raise _needs(fields, name, "a number above 0")
    return float(value)


def _flag(fields: Mapping[str, Any], name: str, default: bool) -> bool:
    value = fields.get(name, default)
    if value not in (True, False):
        raise _needs(fields, name, "true or false")
    return bool(value)


def _section(fields: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = fields.get(name, {})
    if not isinstance(section, Mapping):
        raise _needs(fields, name, "an object")
    return section


def _needs(fields: Mapping[str, Any], name: str, kind: str) -> UnsupportedCheckpoint:
    found = f"found {fields[name]!r}" if name in fields else "it is missing"
    return UnsupportedCheckpoint(f"config.json needs {name}, {kind}; {found}.")


def _read_rope(fields: Mapping[str, Any]) -> dict[str, Any]:
    stated = _section(fields, "rope_scaling") or _section(fields, "rope_parameters")
    rope = {"rope_theta": fields.get("rope_theta", 10000), "rope_type": stated.get("type", "default")}
    rope |= {name: value for name, value in stated.items() if value is not None}
    if rope["rope_type"] not in ("default", "yarn", "longrope"):
        raise UnsupportedCheckpoint(f"RoPE type {rope['rope_type']!r} is not default, yarn or longrope.")
    if rope["rope_type"] == "longrope":
        factors, pairs = rope.get("short_factor"), _count(fields, "qk_rope_head_dim") // 2
        if not isinstance(factors, list) or len(factors) != pairs:
            raise _needs(rope, "short_factor", f"a list of {pairs} numbers")
        if factors != rope.get("long_factor"):
            # Switching frequencies as a request grows would outdate its cached keys.
            raise UnsupportedCheckpoint("longrope is supported only when short_factor equals long_factor.")
    positions = _count(fields, "max_position_embeddings")
    original = _count(rope, "original_max_position_embeddings", positions)
    rope["original_max_position_embeddings"] = original
    rope["factor"] = _number(rope, "factor", positions / original)
    rope["rope_theta"] = _number(rope, "rope_theta", 10000)
    return rope


def _read_attention(fields: Mapping[str, Any], rope: Mapping[str, Any]) -> AttentionConfig:
    nope_dim, rope_dim = _count(fields, "qk_nope_head_dim"), _count(fields, "qk_rope_head_dim")
    if rope_dim % 2:
        raise UnsupportedCheckpoint(f"qk_rope_head_dim must be even; found {rope_dim}.")
    gain = yarn_gain(rope["factor"], rope.get("mscale_all_dim", 0)) if rope["rope_type"] != "default" else 1
    return AttentionConfig(
        heads=_count(fields, "num_attention_heads"),
        query_rank=_count(fields, "q_lora_rank"),
        latent_rank=_count(fields, "kv_lora_rank"),
        nope_dim=nope_dim,
        rope_dim=rope_dim,
        value_dim=_count(fields, "v_head_dim"),
        softmax_scale=gain**2 / math.sqrt(nope_dim + rope_dim),
        interleaved=_flag(fields, "rope_interleave", True),
        has_bias=_flag(fields, "attention_bias", False),
    )


def _read_indexer(fields: Mapping[str, Any], attention: AttentionConfig) -> IndexerConfig:
    return IndexerConfig(
        heads=_count(fields, "index_n_heads"),
        dim=_count(fields, "index_head_dim", least=attention.rope_dim),
        rope_dim=attention.rope_dim,
        top_k=_count(fields, "index_topk"),
        interleaved=_flag(fields, "indexer_rope_interleave", True),
    )


def _read_experts(fields: Mapping[str, Any]) -> ExpertsConfig:
    width = _count(fields, "moe_intermediate_size")
    experts = ExpertsConfig(
        count=_count(fields, "n_routed_experts"),
        chosen=_count(fields, "num_experts_per_tok"),
        width=width,
        shared_width=width * _count(fields, "n_shared_experts", 1, least=0),
        groups=_count(fields, "n_group", 1),
        chosen_groups=_count(fields, "topk_group", 1),
        normalise=_flag(fields, "norm_topk_prob", True),
        scale=_number(fields, "routed_scaling_factor", 2.5),
    )
    group_size, left_over = divmod(experts.count, experts.groups)
    if (
        left_over
        or experts.chosen_groups > experts.groups
        or experts.chosen > experts.chosen_groups * group_size
    ):
        raise UnsupportedCheckpoint(
            f"Cannot choose {experts.chosen} of {experts.count} experts from {experts.chosen_groups} of "
            f"{experts.groups} equal groups: check n_group, topk_group and num_experts_per_tok."
        )
    return experts


def _per_layer(
    fields: Mapping[str, Any], name: str, layers: int, meanings: Mapping[str, bool]
) -> tuple[bool, ...]:
    entries = fields[name] if isinstance(fields[name], list | str) else ()
    if len(entries) != layers or any(str(entry) not in meanings for entry in entries):
        raise UnsupportedCheckpoint(
            f"{name} must hold one of {', '.join(meanings)} for each of {layers} layers."
        )
    return tuple(meanings[entry] for entry in entries)


def _expert_layers(fields: Mapping[str, Any], layers: int) -> tuple[bool, ...]:
    if "mlp_layer_types" in fields:
        return _per_layer(fields, "mlp_layer_types", layers, {"dense": False, "sparse": True})
    dense = _count(fields, "first_k_dense_replace", 3, least=0)
    return tuple(layer >= dense for layer in range(layers))


def _index_owners(fields: Mapping[str, Any], layers: int) -> tuple[bool, ...]:
    if listed := next((name for name in ("indexer_types", "index_topk_pattern") if name in fields), None):
        owners = _per_layer(fields, listed, layers, {"full": True, "shared": False, "F": True, "S": False})
    else:
        frequency = max(_count(fields, "index_topk_freq", 1, least=0), 1)
        offset = _count(fields, "index_skip_topk_offset", 2, least=0)
        owners = tuple(max(layer - offset + 1, 0) % frequency == 0 for layer in range(layers))
    if not owners[0]:
        raise UnsupportedCheckpoint("Layer 0 shares an index, but no layer below it owns an indexer.")
    return owners


def _read_quantisation(fields: Mapping[str, Any]) -> tuple[int, int] | None:
    if "quantization_config" not in fields:
        return None
    stated = _section(fields, "quantization_config")
    if (method := stated.get("quant_method")) != "fp8":
        raise UnsupportedCheckpoint(
            f"Quantisation {method!r} is not supported; use BF16 or block-scaled FP8."
        )
    match stated.get("weight_block_size"):
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise _needs(stated, "weight_block_size", "the rows and columns under one FP8 scale")
