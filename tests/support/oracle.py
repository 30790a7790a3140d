"""transformers in float32: what a checkpoint's log-probabilities ought to be."""

import contextlib
import copy
import json
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

TOLERANCE = 2e-3
NOISE = 1e-6


class Oracle:
    def __init__(self, folder, **config_overrides):
        logging.disable_progress_bar()
        stated = json.loads((folder / "config.json").read_text()) | config_overrides
        self.model, loading = AutoModelForCausalLM.from_pretrained(
            folder,
            config=AutoConfig.for_model(**stated),
            dtype=torch.float32,
            experts_implementation="eager",  # the default refuses odd widths
            output_loading_info=True,
        )
        assert not loading["missing_keys"] and not loading["unexpected_keys"], loading
        self.model.requires_grad_(False)
        for layer in self.model.model.layers:
            attention = layer.self_attn
            # transformers fixes these at 1e-6; the model's makers train with the config's value.
            for name in ("q_a_layernorm", "kv_a_layernorm"):
                if norm := getattr(attention, name, None):
                    norm.variance_epsilon = self.model.config.rms_norm_eps
            if not stated.get("indexer_rope_interleave", True) and attention.indexer is not None:
                _interleave_indexer(attention.indexer)

    def logprobs(self, tokens):
        """[len(tokens), vocabulary]: row p is the distribution of token p + 1."""
        return _logprobs(self.model, tokens)

    def token_logprobs(self, tokens):
        """Of each token after the first."""
        return self.logprobs(tokens)[:-1].gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]

    def routed_experts(self, tokens):
        """[len(tokens), layers, chosen], in ascending order; 0 in a dense layer."""
        layers = self.model.model.layers
        ids = torch.zeros(len(tokens), len(layers), self.model.config.num_experts_per_tok, dtype=torch.int64)

        def note(number, _router, _inputs, outputs):
            ids[:, number] = outputs[2].sort().values

        with contextlib.ExitStack() as hooks:
            for number, layer in enumerate(layers):
                if hasattr(layer.mlp, "gate"):
                    hooks.enter_context(layer.mlp.gate.register_forward_hook(partial(note, number)))
            self.logprobs(tokens)
        return ids.numpy()

    def survives_noise(self, tokens):
        """False if a near-tie in top-k or routing leaves the result to rounding, in correct code too."""
        expected, generator = self.logprobs(tokens), torch.Generator().manual_seed(0)
        for _ in range(2):
            shaken = copy.deepcopy(self.model)
            for weight in shaken.parameters():
                weight *= 1 + NOISE * torch.randn(weight.shape, generator=generator)
            if (_logprobs(shaken, tokens) - expected).abs().max() > TOLERANCE / 2:
                return False
        return True

    def assert_matches(self, tokens, logprobs):
        """`logprobs` are those of the last of `tokens`."""
        assert 0 < len(logprobs) < len(tokens)
        gap = (self.token_logprobs(tokens)[-len(logprobs) :] - torch.tensor(logprobs)).abs()
        if not gap.max() <= TOLERANCE:
            assert self.survives_noise(tokens), "These tokens meet a near-tie: the test needs another seed."
            position = len(tokens) - len(logprobs) + int(gap.argmax())
            raise AssertionError(f"The logprob at position {position} is off by {gap.max():.2g}.")


@torch.inference_mode()
def _logprobs(model, tokens):
    return model(torch.tensor([list(tokens)]), use_cache=False).logits[0].log_softmax(dim=1)


def _interleave_indexer(indexer):
    """transformers pairs (2j, 2j + 1) only. Moving each half-split pair there gives the same scores."""
    order = torch.arange(indexer.head_dim)
    order[: indexer.qk_rope_head_dim] = torch.arange(indexer.qk_rope_head_dim).view(2, -1).T.flatten()
    for weight in (indexer.wq_b.weight, indexer.wk.weight, indexer.k_norm.weight, indexer.k_norm.bias):
        heads = weight.unflatten(0, (-1, indexer.head_dim))
        heads.copy_(heads[:, order])
