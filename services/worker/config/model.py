"""A model's dimensions, read and checked once from config.json."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fourstroke.worker.config.fields import (
    Fields,
    UnsupportedCheckpoint,
    check_plain_layers,
    read_fp8_block,
    read_rope,
    yarn_gain,
)

_OTHER_NAMES = {
    "num_local_experts": "n_routed_experts",
    "num_experts": "n_routed_experts",
    "num_mtp_layers": "num_nextn_predict_layers",
}


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    query_rank: int  # 0: queries come straight from the hidden state
    latent_rank: int
    nope_dim: int  # a query head is [nope_dim | rope_dim]
    rope_dim: int
    value_dim: int
    softmax_scale: float
    interleaved: bool  # rotary pairs are (2j, 2j + 1) if true, else (j, j + rope_dim / 2)
    has_bias: bool


@dataclass(frozen=True)
class GroupedConfig:
    """Grouped-query attention: query head h reads the keys and values of head h // group."""

    heads: int
    kv_heads: int
    dim: int
    has_bias: bool = False  # on queries, keys and values
    has_out_bias: bool = False
    has_norms: bool = False  # an RMS norm of each query and key head, before it rotates

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def rope_dim(self) -> int:
        """The whole head rotates, in pairs (j, j + dim / 2)."""
        return self.dim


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
    softmax: bool = False  # scores are a softmax over the experts, not a sigmoid of each
    group_judges: int = 2  # a group is as good as the sum of its best one or two experts
    has_bias: bool = True  # a correction that sways the choice

    @property
    def id_bytes(self) -> int:
        return 1 if self.count <= 256 else 2


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    mlp_width: int
    max_positions: int
    norm_eps: float  # also for the two latent norms, as in training; transformers gives those 1e-6
    tied_embeddings: bool
    rope: Mapping[str, Any]  # in the form of `rope_parameters`
    attention: AttentionConfig | GroupedConfig
    indexer: IndexerConfig | None  # None: attention is dense
    experts: ExpertsConfig | None
    owns_indexer: tuple[
        bool, ...
    ]  # per layer; the others borrow the top-k indices of the closest owner below
    has_experts: tuple[bool, ...]  # per layer
    draft_layers: int  # MTP layers stored after the main ones
    fp8_block: tuple[int, int] | None  # rows and columns under one scale of an FP8 weight
    drafts_share_topk: bool = False  # later drafts of a step reuse the first one's top-k indices
    drafting: bool = False  # the last layer is the checkpoint's draft layer
    returns_experts: bool = False  # the main layers tell which experts each row chose

    @property
    def layers(self) -> int:
        return len(self.has_experts)

    @property
    def main_layers(self) -> int:
        return self.layers - self.drafting

    @property
    def routed_experts_bytes(self) -> int:
        """What one token's chosen experts take, if they are returned."""
        experts = self.experts
        return self.main_layers * experts.chosen * experts.id_bytes if experts and self.returns_experts else 0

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
    """GLM-5 and, given their own defaults, the other latent-attention models."""
    fields = Fields({name: raw[other] for other, name in _OTHER_NAMES.items() if other in raw} | Fields(raw))
    fields.choice("moe_layer_freq", 1)
    layers = fields.count("num_hidden_layers")
    check_plain_layers(fields, layers)
    rope = read_rope(fields, fields.count("qk_rope_head_dim"))
    attention = _read_attention(fields, rope)
    indexer = _read_indexer(fields, attention) if "index_topk" in fields else None
    has_experts = _expert_layers(fields, layers)
    return ModelConfig(
        vocab_size=fields.count("vocab_size"),
        hidden_size=fields.count("hidden_size"),
        mlp_width=fields.count("intermediate_size"),
        max_positions=fields.count("max_position_embeddings"),
        norm_eps=fields.number("rms_norm_eps", 1e-5),
        tied_embeddings=fields.flag("tie_word_embeddings", False),
        rope=rope,
        attention=attention,
        indexer=indexer,
        experts=_read_experts(fields) if any(has_experts) else None,
        owns_indexer=_index_owners(fields, layers) if indexer else (False,) * layers,
        has_experts=has_experts,
        draft_layers=fields.count("num_nextn_predict_layers", 0, least=0),
        fp8_block=read_fp8_block(fields),
        drafts_share_topk=indexer is not None and fields.flag("index_share_for_mtp_iteration", False),
    )


def _read_attention(fields: Fields, rope: Mapping[str, Any]) -> AttentionConfig:
    nope_dim, rope_dim = fields.count("qk_nope_head_dim"), fields.count("qk_rope_head_dim")
    if rope_dim % 2:
        raise UnsupportedCheckpoint(f"qk_rope_head_dim must be even; found {rope_dim}.")
    gain = yarn_gain(rope["factor"], rope.get("mscale_all_dim", 0)) if rope["rope_type"] != "default" else 1
    return AttentionConfig(
        heads=fields.count("num_attention_heads"),
        query_rank=fields.count("q_lora_rank") if "q_lora_rank" in fields or "index_topk" in fields else 0,
        latent_rank=fields.count("kv_lora_rank"),
        nope_dim=nope_dim,
        rope_dim=rope_dim,
        value_dim=fields.count("v_head_dim"),
        softmax_scale=gain**2 / math.sqrt(nope_dim + rope_dim),
        interleaved=fields.flag("rope_interleave", True),
        has_bias=fields.flag("attention_bias", False),
    )


def _read_indexer(fields: Fields, attention: AttentionConfig) -> IndexerConfig:
    return IndexerConfig(
        heads=fields.count("index_n_heads"),
        dim=fields.count("index_head_dim", least=attention.rope_dim),
        rope_dim=attention.rope_dim,
        top_k=fields.count("index_topk"),
        interleaved=fields.flag("indexer_rope_interleave", True),
    )


def _read_experts(fields: Fields) -> ExpertsConfig:
    width = fields.count("moe_intermediate_size")
    method = fields.choice("topk_method", "noaux_tc", "group_limited_greedy", "greedy")
    grouped = method != "greedy"
    experts = ExpertsConfig(
        count=fields.count("n_routed_experts"),
        chosen=fields.count("num_experts_per_tok"),
        width=width,
        shared_width=width * fields.count("n_shared_experts", 1, least=0),
        groups=fields.count("n_group", 1) if grouped else 1,
        chosen_groups=fields.count("topk_group", 1) if grouped else 1,
        normalise=fields.flag("norm_topk_prob", True),
        scale=fields.number("routed_scaling_factor", 2.5),
        softmax=fields.choice("scoring_func", "sigmoid", "softmax") == "softmax",
        group_judges=2 if method == "noaux_tc" else 1,
        has_bias=method == "noaux_tc",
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


def _expert_layers(fields: Fields, layers: int) -> tuple[bool, ...]:
    if "mlp_layer_types" in fields:
        return fields.per_layer("mlp_layer_types", layers, {"dense": False, "sparse": True})
    dense = fields.count("first_k_dense_replace", 3, least=0)
    return tuple(layer >= dense for layer in range(layers))


def _index_owners(fields: Fields, layers: int) -> tuple[bool, ...]:
    if listed := next((name for name in ("indexer_types", "index_topk_pattern") if name in fields), None):
        owners = fields.per_layer(listed, layers, {"full": True, "shared": False, "F": True, "S": False})
    else:
        frequency = max(fields.count("index_topk_freq", 1, least=0), 1)
        offset = fields.count("index_skip_topk_offset", 2, least=0)
        owners = tuple(max(layer - offset + 1, 0) % frequency == 0 for layer in range(layers))
    if not owners[0]:
        raise UnsupportedCheckpoint("Layer 0 shares an index, but no layer below it owns an indexer.")
    return owners
