"""The tensors that a config implies. Needs no torch, so sizes are known before anything loads."""

from fourstroke.worker.config.model import AttentionConfig, GroupedConfig, ModelConfig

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
            **_under("self_attn.indexer", indexer_tensors(config) if config.owns_indexer[layer] else {}),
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
    if isinstance(config.attention, GroupedConfig):
        return _grouped_attention(config.attention, config.hidden_size)
    return _latent_attention(config.attention, config.hidden_size)


def _latent_attention(dims: AttentionConfig, hidden: int) -> Shapes:
    query_width = dims.heads * (dims.nope_dim + dims.rope_dim)
    shapes: Shapes = {"q_proj.weight": (query_width, hidden)}
    if dims.query_rank:
        shapes = {
            "q_a_proj.weight": (dims.query_rank, hidden),
            "q_a_layernorm.weight": (dims.query_rank,),
            "q_b_proj.weight": (query_width, dims.query_rank),
        }
    shapes |= {
        "kv_a_proj_with_mqa.weight": (dims.latent_rank + dims.rope_dim, hidden),
        "kv_a_layernorm.weight": (dims.latent_rank,),
        "kv_b_proj.weight": (dims.heads * (dims.nope_dim + dims.value_dim), dims.latent_rank),
        "o_proj.weight": (hidden, dims.heads * dims.value_dim),
    }
    if dims.has_bias:
        shapes |= _biases(shapes, "q_a_proj", "kv_a_proj_with_mqa", "o_proj")
    return shapes


def _grouped_attention(dims: GroupedConfig, hidden: int) -> Shapes:
    shapes: Shapes = {
        "q_proj.weight": (dims.heads * dims.dim, hidden),
        "k_proj.weight": (dims.kv_heads * dims.dim, hidden),
        "v_proj.weight": (dims.kv_heads * dims.dim, hidden),
        "o_proj.weight": (hidden, dims.heads * dims.dim),
    }
    if dims.has_bias:
        shapes |= _biases(shapes, "q_proj", "k_proj", "v_proj")
    if dims.has_out_bias:
        shapes |= _biases(shapes, "o_proj")
    if dims.has_norms:
        shapes |= {"q_norm.weight": (dims.dim,), "k_norm.weight": (dims.dim,)}
    return shapes


def _biases(shapes: Shapes, *modules: str) -> Shapes:
    """Gives the shapes of the biases, for those of `modules` that exist."""
    return {f"{name}.bias": shapes[f"{name}.weight"][:1] for name in modules if f"{name}.weight" in shapes}


def indexer_tensors(config: ModelConfig) -> Shapes:
    dims = config.indexer
    assert dims is not None and isinstance(config.attention, AttentionConfig)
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
    shapes: Shapes = {"gate.weight": (dims.count, config.hidden_size)}
    if dims.has_bias:
        shapes["gate.e_score_correction_bias"] = (dims.count,)
    for expert in range(dims.count):
        shapes |= _under(f"experts.{expert}", _mlp(config, dims.width))
    if dims.shared_width:
        shapes |= _under("shared_experts", _mlp(config, dims.shared_width))
    return shapes
