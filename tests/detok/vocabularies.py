"""Small real tokenizers of several kinds, and GLM-5.2's published one."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from fourstroke.common.checkpoint import Checkpoint
from tests.support.published import glm_folder

TAGS = [f"<{slash}{name}>" for name in ("think", "tool_call", "arg_key", "arg_value") for slash in ("", "/")]
SPECIAL = ["<|end|>", "<|user|>"]  # ids 0 and 1
CORPUS = ['The cat said "Grüße, 你好" and left. It\'s {"name": "value", "items": [12, true, null]}\n'] * 2


def _train(model, trainer, pre_tokenizer, decoder, **options):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizer
    if decoder is not None:
        tokenizer.decoder = decoder
    tokenizer.train_from_iterator(CORPUS, trainer(special_tokens=SPECIAL, show_progress=False, **options))
    return tokenizer


def byte_level(tags=TAGS):
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = splitter.alphabet()
    tokenizer = _train(
        models.BPE(), trainers.BpeTrainer, splitter, decoders.ByteLevel(), initial_alphabet=alphabet
    )
    tokenizer.add_tokens(tags)
    return tokenizer


def byte_fallback():
    """As Llama 2 has it."""
    tokens = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "t", "at", "▁at", "▁▁"]
    merges = [("a", "t"), ("▁", "at"), ("▁", "▁")]
    tokenizer = Tokenizer(
        models.BPE({token: n for n, token in enumerate(tokens)}, merges, byte_fallback=True)
    )
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def unigram():
    return _train(models.Unigram(), trainers.UnigramTrainer, pre_tokenizers.Metaspace(), decoders.Metaspace())


def word_piece():
    splitter = pre_tokenizers.BertPreTokenizer()
    return _train(models.WordPiece(), trainers.WordPieceTrainer, splitter, decoders.WordPiece())


def word_level():
    return _train(models.WordLevel(), trainers.WordLevelTrainer, pre_tokenizers.Whitespace(), None)


def save(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))
    return Checkpoint("test", folder)


def glm_checkpoint():
    return Checkpoint("glm", glm_folder())
