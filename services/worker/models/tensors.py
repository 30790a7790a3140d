"""The tensors that a config implies. Needs no torch, so sizes are known before anything loads."""

from fourstroke.worker.models.config import ModelConfig

Shapes = dict[str, tuple[int, ...]]


def glm_tensors(config: ModelConfig) -> Shapes:
    shapes: Shapes = {
        "model.embed_tokens.weight": (config.vocab_size, config.hidden_size),
        "model.norm.weight": (config.hidden_size,),
    }
    if not config.tied_embeddings:
        shapes["lm_head.weight"] = (config.vocab_size, config.hidden_size)
    for layer in range(config.layers):
        parts: Shapes = {
            "input_layernorm.weight": (config.hidden_size,),
            "post_attention_layernorm.weight": (config.hidden_size,),
            **_under("self_attn", _attention(config)),
            **_under("self_attn.indexer", _indexer(config) if config.owns_indexer[layer] else {}),
            **_under(
                "mlp", _experts(config) if config.has_experts[layer] else _mlp(config, config.mlp_width)
            ),
        }
        shapes |= _under(f"model.layers.{layer}", parts)
    if config.drafting:
        norms: Shapes = {
            f"{name}.weight": (config.hidden_size,) for name in ("enorm", "hnorm", "shared_head.norm")
        }
        joining: Shapes = {"eh_proj.weight": (config.hidden_size, 2 * config.hidden_size)}
        shapes |= _under(f"model.layers.{config.main_layers}", norms | joining)
    return shapes


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _attention(config: ModelConfig) -> Shapes:
    hidden, dims = config.hidden_size, config.attention
    shapes: Shapes = {
        "q_a_proj.weight": (dims.query_rank, hidden),
        "q_a_layernorm.weight": (dims.query_rank,),
        "q_b_proj.weight": (dims.heads * (dims.nope_dim + dims.rope_dim), dims.query_rank),
        "kv_a_proj_with_mqa.weight": (dims.latent_rank + dims.rope_dim, hidden),
        "kv_a_layernorm.weight": (dims.latent_rank,),
        "kv_b_proj.weight": (dims.heads * (dims.nope_dim + dims.value_dim), dims.latent_rank),
        "o_proj.weight": (hidden, dims.heads * dims.value_dim),
    }
    if dims.has_bias:
        for module in ("q_a_proj", "kv_a_proj_with_mqa", "o_proj"):
            shapes[f"{module}.bias"] = shapes[f"{module}.weight"][:1]
    return shapes


def _indexer(config: ModelConfig) -> Shapes:
    dims = config.indexer
    assert dims is not None
    return {
        "wq_b.weight": (dims.heads * dims.dim, config.attention.query_rank),
        "wk.weight": (dims.dim, config.hidden_size),
        "k_norm.weight": (dims.dim,),
        "k_norm.bias": (dims.dim,),
        "weights_proj.weight": (dims.heads, config.hidden_size),
    }


def _mlp(config: ModelConfig, width: int) -> Shapes:
    return {
        "gate_proj.weight": (width, config.hidden_size),
        "up_proj.weight": (width, config.hidden_size),
        "down_proj.weight": (config.hidden_size, width),
    }


def _experts(config: ModelConfig) -> Shapes:
    dims = config.experts
    assert dims is not None
    shapes: Shapes = {
        "gate.weight": (dims.count, config.hidden_size),
        "gate.e_score_correction_bias": (dims.count,),
    }
    for expert in range(dims.count):
        shapes |= _under(f"experts.{expert}", _mlp(config, dims.width))
    if dims.shared_width:
        shapes |= _under("shared_experts", _mlp(config, dims.shared_width))
    return shapes
