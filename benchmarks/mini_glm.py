"""Write glm-mini, the benchmark checkpoint: GLM-5.2 cut down to 0.8 B random parameters.

It keeps the real head, latent and indexer sizes, top-k 2048, index sharing and tokenizer, so its
attention kernels do the real model's work per head. Its text is noise.
"""

import argparse
import shutil
import sys
from pathlib import Path

import torch
from transformers import GlmMoeDsaConfig, GlmMoeDsaForCausalLM

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.common.settings import ModelSettings

CHAT_FILES = ("chat_template.jinja", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
SMALLER = {
    "num_hidden_layers": 8,
    "indexer_types": ["full", "shared", "shared", "shared"] * 2,
    "index_topk_pattern": "FSSSFSSS",
    "first_k_dense_replace": 1,
    "mlp_layer_types": ["dense"] + ["sparse"] * 7,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 512,
    "moe_intermediate_size": 512,
    "n_routed_experts": 32,
    "num_experts_per_tok": 4,
    "num_nextn_predict_layers": 0,
    "max_position_embeddings": 131072,
}


def write_mini(published: Checkpoint, folder: Path) -> None:
    chat_files = [published.require(name) for name in CHAT_FILES]
    torch.manual_seed(0)
    model = GlmMoeDsaForCausalLM(GlmMoeDsaConfig(**published.config | SMALLER))
    # Unit-size embeddings keep tokens distinct, so that they spread over the experts.
    torch.nn.init.normal_(model.model.embed_tokens.weight)
    model.to(torch.bfloat16).save_pretrained(folder)
    for path in chat_files:
        shutil.copyfile(path, folder / path.name)
    print(f"{model.num_parameters():,} parameters in {folder}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write it (1.6 GB)")
    parser.add_argument(
        "--source",
        default="zai-org/GLM-5.2",
        help="folder or Hub id of GLM-5.2's config and tokenizer; no weights are read (default: %(default)s)",
    )
    arguments = parser.parse_args()
    try:
        write_mini(Checkpoint.open(ModelSettings(model=arguments.source)), arguments.folder)
    except StartupError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
