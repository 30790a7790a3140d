"""Tokenizer folders as tools save them, with a template whose turns have an opener and a closer."""

import string

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.support.chat_files import edit_json

BOS, EOS, START, END = "<|bos|>", "<|eos|>", "<|start|>", "<|end|>"  # ids 256 to 259
TURNS = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def write_bytes_tokenizer(folder, adds_bos=False, specials=(), words=(), **config):
    """One token for each byte. `config` goes into tokenizer_config.json."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([BOS, EOS, START, END, *specials])
    tokenizer.add_tokens(list(words))
    return _save(folder, tokenizer, adds_bos, {"tokenizer_class": "PreTrainedTokenizerFast"} | config)


def write_pieces_tokenizer(folder, scheme="first", **config):
    """SentencePiece, as transformers converts Llama 2's. Without a `scheme`, in the oldest form."""
    letters = string.ascii_lowercase
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), BOS, EOS, START, END, "<unk>", "▁", *letters]
    pieces += [f"▁{letter}" for letter in letters]
    merges = [("▁", letter) for letter in letters]
    tokenizer = Tokenizer(
        models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True)
    )
    if scheme:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", left=1),
    ]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens([BOS, EOS, START, END, "<unk>"])
    return _save(
        folder, tokenizer, True, {"tokenizer_class": "LlamaTokenizer", "unk_token": "<unk>"} | config
    )


def added_token(content, special=True, **flags):
    plain = dict.fromkeys(("lstrip", "rstrip", "normalized", "single_word"), False)
    return {"content": content, "special": special, **plain, **flags}


def _save(folder, tokenizer, adds_bos, config):
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 256)])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": BOS, "eos_token": EOS, "chat_template": TURNS}
    edit_json(folder / "tokenizer_config.json", **named | config)
    edit_json(folder / "config.json", model_type="llama", vocab_size=320)
    return folder
