"""The draft layer in plain torch, straight from its formulas. It shares no code with the worker."""

import json

import torch
from torch.nn import functional

from tests.support.checkpoints import read_tensors
from tests.worker.runner.spec_decode.drafting import DRAFT


class PlainDraft:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = {
            name.removeprefix(f"{DRAFT}."): value.double() for name, value in read_tensors(folder).items()
        }

    def states(self, final_states, tokens, drafts):
        """After `tokens`, whose last has no final state yet: the state behind each of `drafts`."""
        inputs = self.join(torch.tensor(tokens[1:]), final_states.double())
        last = len(inputs) - 1
        topk_indices = self.pick(inputs)
        found = [self.layer(inputs, topk_indices)]
        for draft in drafts[:-1]:
            inputs = torch.cat([inputs, self.join(torch.tensor([draft]), found[-1][None])])
            found.append(
                self.layer(
                    inputs,
                    topk_indices if self.config["index_share_for_mtp_iteration"] else self.pick(inputs),
                )
            )
        assert topk_indices.max() <= last
        return torch.stack(found)

    def join(self, tokens, states):
        embedded = self.norm(self.tensors["model.embed_tokens.weight"][tokens], "enorm")
        return self.project(torch.cat([embedded, self.norm(states, "hnorm")], dim=1), "eh_proj")

    def pick(self, inputs):
        """The positions that the last row attends to."""
        h, config, width = self.norm(inputs, "input_layernorm"), self.config, self.config["qk_rope_head_dim"]
        places, name = torch.arange(len(h)), "self_attn.indexer"
        queries = self.project(self.query_latent(h[-1]), f"{name}.wq_b").view(config["index_n_heads"], -1)
        keys = self.project(h, f"{name}.wk")
        keys = functional.layer_norm(
            keys,
            keys.shape[1:],
            self.tensors[f"{name}.k_norm.weight"],
            self.tensors[f"{name}.k_norm.bias"],
            1e-6,
        )
        queries[:, :width], keys[:, :width] = (
            self.rotate(queries[:, :width], places[-1:]),
            self.rotate(keys[:, :width], places),
        )
        scores = self.project(h[-1], f"{name}.weights_proj") @ (queries @ keys.T).relu()
        return scores.topk(min(config["index_topk"], len(h))).indices

    def layer(self, inputs, topk_indices):
        h, config = self.norm(inputs, "input_layernorm"), self.config
        heads, nope, rank = config["num_attention_heads"], config["qk_nope_head_dim"], config["kv_lora_rank"]
        queries = self.project(self.query_latent(h[-1]), "self_attn.q_b_proj").view(heads, -1)
        latents = self.project(h[topk_indices], "self_attn.kv_a_proj_with_mqa")
        expanded = self.project(
            self.norm(latents[:, :rank], "self_attn.kv_a_layernorm"), "self_attn.kv_b_proj"
        ).view(len(topk_indices), heads, -1)
        scores = torch.einsum("hd,shd->hs", queries[:, :nope], expanded[..., :nope])
        scores += (
            self.rotate(queries[:, nope:], torch.tensor([len(h) - 1]))
            @ self.rotate(latents[:, rank:], topk_indices).T
        )
        values = torch.einsum(
            "hs,shd->hd", (scores / queries.shape[1] ** 0.5).softmax(dim=1), expanded[..., nope:]
        )
        x = inputs[-1] + self.project(values.flatten(), "self_attn.o_proj")
        return self.norm(x + self.experts(self.norm(x, "post_attention_layernorm")), "shared_head.norm")

    def experts(self, x):
        affinity = self.project(x, "mlp.gate").sigmoid()
        chosen = (
            (affinity + self.tensors["mlp.gate.e_score_correction_bias"])
            .topk(self.config["num_experts_per_tok"])
            .indices
        )
        routed = sum(affinity[expert] * self.mlp(x, f"mlp.experts.{expert}") for expert in chosen.tolist())
        return (
            self.mlp(x, "mlp.shared_experts")
            + self.config["routed_scaling_factor"] * routed / affinity[chosen].sum()
        )

    def mlp(self, x, name):
        gated = functional.silu(self.project(x, f"{name}.gate_proj")) * self.project(x, f"{name}.up_proj")
        return self.project(gated, f"{name}.down_proj")

    def query_latent(self, h):
        return self.norm(self.project(h, "self_attn.q_a_proj"), "self_attn.q_a_layernorm")

    def rotate(self, x, places):
        pairs = x.shape[1] // 2
        angles = places[:, None] * self.config["rope_parameters"]["rope_theta"] ** -(
            torch.arange(pairs).double() / pairs
        )
        turned = torch.view_as_complex(x.reshape(len(x), pairs, 2).contiguous()) * torch.polar(
            torch.ones_like(angles), angles
        )
        return torch.view_as_real(turned).flatten(1)

    def norm(self, x, name):
        return (
            x
            / (x.square().mean(dim=-1, keepdim=True) + self.config["rms_norm_eps"]).sqrt()
            * self.tensors[f"{name}.weight"]
        )

    def project(self, x, name):
        return x @ self.tensors[f"{name}.weight"].T
