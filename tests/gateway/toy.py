"""A byte-level tokenizer and a chat template in GLM's dialect, and a way to render with them."""

import json
import shutil
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from fourstroke.gateway.admission import Admission
from fourstroke.gateway.bodies import parse_body
from fourstroke.gateway.formats.chat.body import ChatBody
from fourstroke.gateway.model import ServedModel
from fourstroke.gateway.settings import GatewaySettings

PUBLISHED = Path(__file__).parents[3] / "shared/glm-5.2"
TEMPLATE = Path(__file__).with_name("toy_template.jinja")
SPECIALS = ["<|endoftext|>", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
TAGS = [
    f"<{slash}{name}>"
    for name in ("think", "tool_call", "tool_response", "arg_key", "arg_value")
    for slash in ("", "/")
]
VOCAB_SIZE = 288
READ_FILE = {
    "name": "files__read",
    "description": "Read a file.",
    "parameters": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
}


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


class Front:
    """A gateway's work up to the point where it would call the other services."""

    def __init__(self, folder, **flags):
        self.settings = GatewaySettings(model=str(folder), **flags)
        self.model = ServedModel.load(self.settings)
        self.admission = Admission(self.model, self.settings)

    def parse(self, shape, fields):
        return parse_body(json.dumps(fields).encode(), shape, self.settings.max_json_depth)

    def jobs(self, shape=ChatBody, context=8192, **fields):
        return self.admission.admit(self.parse(shape, fields).inference(), "id", context).jobs

    def ids(self, inference):
        return list(self.admission.tokenize(inference).ids[0])

    def text(self, inference):
        return self.model.vocabulary.decode(self.ids(inference))

    def chat(self, messages, **fields):
        return self.parse(ChatBody, {"messages": messages, **fields}).inference()


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def function(definition):
    return {"type": "function", "function": definition}


def call(name, arguments, id="call_1"):
    return {"id": id, **function({"name": name, "arguments": arguments})}
