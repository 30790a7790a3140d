"""transformers in our narrow formats: how much error those formats cause by themselves."""

import torch
from transformers import AutoModelForCausalLM


def in_bf16(folder, prompts, fp8_index=False, fp8_latents=False):
    """[prompts, tokens - 1] log-probabilities of each token after the first."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, experts_implementation="eager")
    rounded = ("wq_b", "k_norm") * fp8_index + ("kv_a_layernorm",) * fp8_latents
    for name, module in model.named_modules():
        if name.endswith(rounded):
            module.register_forward_hook(lambda _, __, output: _to_fp8_precision(output))
    tokens = torch.tensor(prompts)
    logits = model.requires_grad_(False)(tokens, use_cache=False).logits[:, :-1]
    return logits.float().log_softmax(dim=2).gather(2, tokens[:, 1:, None])[..., 0]


def _to_fp8_precision(values):
    """E4M3 keeps four significant bits, whatever power of two scales it."""
    mantissas, exponents = values.float().frexp()
    return torch.ldexp((mantissas * 16).round() / 16, exponents).to(values.dtype)
