"""A byte-level tokenizer and a chat template in GLM's dialect."""

import json
import shutil
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = Path(__file__).parents[1] / "gateway/toy_template.jinja"
SPECIALS = ["<|endoftext|>", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
TAGS = [
    f"<{slash}{name}>"
    for name in ("think", "tool_call", "tool_response", "arg_key", "arg_value")
    for slash in ("", "/")
]
VOCAB_SIZE = 288


def write_chat_files(folder, words=()):
    """Each of `words` becomes one token. Returns the tokenizer."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.add_tokens([*TAGS, *words])
    tokenizer.save(str(folder / "tokenizer.json"))
    ends = [tokenizer.token_to_id(name) for name in ("<|user|>", "<|observation|>")]
    config_path = folder / "config.json"
    config = json.loads(config_path.read_text()) if config_path.exists() else {"vocab_size": VOCAB_SIZE}
    for name, content in {
        "config.json": config | {"eos_token_id": ends[0]},
        "generation_config.json": {"eos_token_id": ends, "temperature": 0.7, "top_p": 0.95},
        "tokenizer_config.json": {"eos_token": "<|endoftext|>", "tokenizer_class": "TokenizersBackend"},
    }.items():
        (folder / name).write_text(json.dumps(content))
    shutil.copyfile(TEMPLATE, folder / "chat_template.jinja")
    return tokenizer


def edit_json(path, without=(), **fields):
    content = (json.loads(path.read_text()) if path.exists() else {}) | fields
    path.write_text(json.dumps({name: value for name, value in content.items() if name not in without}))
