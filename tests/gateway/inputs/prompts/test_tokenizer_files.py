"""Tokenizers and templates as fine-tuning tools leave them give transformers' ids, or are refused by name."""

import json

import pytest
from transformers import AutoTokenizer

from fourstroke.common.checkpoint import TOOL_TEMPLATE, Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.detok.detokenizer import IncrementalDetokenizer
from fourstroke.detok.vocabulary import OutputVocabulary
from fourstroke.gateway.api.completions import CompletionBody, CompletionWriter
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.v1.request_pb2 import FINISH_LENGTH, Progress, Score
from tests.gateway.toy import READ_FILE, Front, assistant, function, user
from tests.support.chat_files import edit_json
from tests.support.saved_tokenizers import (
    BOS,
    END,
    EOS,
    START,
    TURNS,
    added_token,
    write_bytes_tokenizer,
    write_pieces_tokenizer,
)

CONFIG, NAMES, ADDITIONS = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
PLAN = "<|plan|>"
TOOL_TURNS = "<|start|>tools\n{{ tools | tojson }} Write calls inside <tool_call> tags.<|end|>" + TURNS
LONG = "name a tree " * 8  # long enough to be cached
CHAT = [user(LONG), assistant(" an oak"), user(LONG)]
TOOLS = [function(READ_FILE)]


def raw_ids(front, prompt, **fields):
    return front.ids(front.parse(CompletionBody, {"prompt": prompt, **fields}).to_request())


def check_chat(folder, messages=CHAT, **tools):
    front, oracle = Front(folder), AutoTokenizer.from_pretrained(folder)
    expected = oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **tools)
    assert front.ids(front.chat(messages, **tools)) == expected
    return expected


def served_text(folder, job, tokens):
    decoder = IncrementalDetokenizer(OutputVocabulary.load(Checkpoint("test", folder)), job.decoding)
    return decoder.feed(Progress(tokens=tokens, finish=FINISH_LENGTH))


@pytest.mark.parametrize("scheme", ["first", "always", None])
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"legacy": False},
        {"legacy": True},
        {"add_prefix_space": False},
        {"tokenizer_class": "TokenizersBackend"},
    ],
    ids=str,
)
def test_sentencepiece_puts_its_space_where_transformers_does(tmp_path, scheme, config):
    check_chat(write_pieces_tokenizer(tmp_path, scheme, **config))
    front, oracle = Front(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for prompt in (f"{LONG}{START}{LONG}", f"{START}oak {END} elm", " oak"):
        ids = raw_ids(front, prompt)
        assert ids == oracle.encode(prompt)
        assert front.model.vocabulary.decode(ids[1:]) == oracle.decode(ids[1:])


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "TokenizersBackend"])
def test_a_byte_level_prefix_space_counts_for_the_classes_that_read_it(tmp_path, kind):
    check_chat(write_bytes_tokenizer(tmp_path, tokenizer_class=kind, add_prefix_space=True))


@pytest.mark.parametrize(
    ("adds_bos", "config", "expected"),
    [
        (False, {"add_bos_token": True}, f"{BOS}ab"),  # as DeepSeek-V3 is published
        (True, {"add_bos_token": True}, f"{BOS}ab"),
        (True, {"add_bos_token": False}, "ab"),
        (True, {"add_eos_token": True}, f"{BOS}ab{EOS}"),
        (False, {"add_bos_token": True, "bos_token": None}, "ab"),
        (True, {"add_bos_token": False, "add_eos_token": True, "tokenizer_class": None}, f"{BOS}ab"),
    ],
    ids=str,
)
def test_the_config_frames_a_raw_prompt_as_in_transformers_4(tmp_path, adds_bos, config, expected):
    front = Front(
        write_bytes_tokenizer(tmp_path, adds_bos, **{"tokenizer_class": "LlamaTokenizerFast"} | config)
    )
    assert front.model.vocabulary.decode(raw_ids(front, "ab")) == expected
    assert raw_ids(front, "ab", add_special_tokens=False) == [64, 65]


@pytest.mark.parametrize(
    "files",
    [
        {CONFIG: {"added_tokens_decoder": {"260": added_token(PLAN)}}},
        {CONFIG: {"added_tokens_decoder": {"260": added_token(PLAN, special=False, lstrip=True)}}},
        {CONFIG: {"additional_special_tokens": [PLAN]}},
        {CONFIG: {"extra_special_tokens": [PLAN]}},
        {CONFIG: {"extra_special_tokens": {"plan_token": PLAN}}},
        {CONFIG: {"pad_token": {"__type": "AddedToken", **added_token(PLAN, rstrip=True)}}},
        {NAMES: {"pad_token": PLAN}},
        {ADDITIONS: {PLAN: 260}},
        {ADDITIONS: {PLAN: 260}, CONFIG: {"additional_special_tokens": [PLAN]}},
    ],
    ids=str,
)
def test_a_token_that_only_another_file_adds_is_known_to_every_service(tmp_path, files):
    write_bytes_tokenizer(tmp_path, chat_template=f"{TURNS} {PLAN} .")
    for name, fields in files.items():
        edit_json(tmp_path / name, **fields)
    assert 260 in check_chat(tmp_path)
    assert Checkpoint("test", tmp_path).count_text_tokens() == 261
    [job] = Front(tmp_path).jobs(CompletionBody, prompt="a")
    expected = AutoTokenizer.from_pretrained(tmp_path).decode([260, 64], skip_special_tokens=True)
    assert served_text(tmp_path, job, [260, 64]).pieces[0].content == expected


@pytest.mark.parametrize("flag", ["lstrip", "single_word"])
def test_the_config_can_change_how_a_token_treats_its_neighbours(tmp_path, flag):
    listed = {"259": added_token(END, **{flag: True})}
    assert check_chat(write_bytes_tokenizer(tmp_path)) != check_chat(
        write_bytes_tokenizer(tmp_path, added_tokens_decoder=listed)
    )


@pytest.mark.parametrize("named", [BOS, added_token(BOS), START], ids=str)
@pytest.mark.parametrize("without", [(), ("bos_token",)])
def test_an_older_save_names_its_tokens_in_special_tokens_map(tmp_path, named, without):
    write_bytes_tokenizer(tmp_path, chat_template="{{ bos_token }}." + TURNS)
    edit_json(tmp_path / CONFIG, without)
    edit_json(tmp_path / NAMES, bos_token=named, eos_token=END)
    assert check_chat(tmp_path)[0] in (256, 258)
    assert Front(tmp_path).model.end_tokens == (259,)


def test_a_newer_save_outranks_special_tokens_map(tmp_path):
    listed = {"256": added_token(BOS)}
    write_bytes_tokenizer(tmp_path, chat_template="{{ bos_token }}" + TURNS, added_tokens_decoder=listed)
    edit_json(tmp_path / NAMES, bos_token=END)
    assert check_chat(tmp_path)[0] == 256


@pytest.mark.parametrize(
    ("file", "fields", "message"),
    [
        (
            CONFIG,
            {"added_tokens_decoder": {"259": added_token(PLAN)}},
            f"{CONFIG}.*plan.*tokenizer.json.*end",
        ),
        (CONFIG, {"added_tokens_decoder": {"260": added_token(END)}}, f"{CONFIG}.*260.*tokenizer.json"),
        (CONFIG, {"added_tokens_decoder": {"300": added_token(PLAN)}}, f"{CONFIG}.*300.*tokenizer.json"),
        (ADDITIONS, {PLAN: 259}, f"{ADDITIONS}.*259.*tokenizer.json"),
        (CONFIG, {"added_tokens_decoder": {"260": PLAN}}, "does not describe a tokenizer"),
        (CONFIG, {"split_special_tokens": True}, "split_special_tokens"),
        (CONFIG, {"chat_template": [TURNS]}, "chat_template in tokenizer_config.json"),
        ("tokenizer.json", {"added_tokens": [added_token(BOS, id=300)]}, "id 300, but its place implies 256"),
    ],
    ids=str,
)
def test_files_that_disagree_or_ask_too_much_are_named(tmp_path, file, fields, message):
    edit_json(write_bytes_tokenizer(tmp_path) / file, **fields)
    with pytest.raises(StartupError, match=message):
        Front(tmp_path)


def test_a_token_without_weights_fails_only_the_prompts_that_have_it(tmp_path):
    edit_json(write_bytes_tokenizer(tmp_path, pad_token=PLAN) / "config.json", vocab_size=260)
    front = Front(tmp_path)
    assert front.jobs(messages=[user(PLAN)])
    with pytest.raises(ApiError, match=r"plan.*past the vocab_size"):
        front.jobs(CompletionBody, prompt=PLAN)


def test_what_training_left_switched_on_is_switched_off(tmp_path):
    expected = check_chat(write_pieces_tokenizer(tmp_path, tokenizer_class="TokenizersBackend"))
    path = tmp_path / "tokenizer.json"
    cut = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit_json(path, model=json.loads(path.read_text())["model"] | {"dropout": 0.9}, truncation=cut)
    path.write_text(path.read_text(), encoding="utf-8-sig")
    front = Front(tmp_path)
    assert front.ids(front.chat(CHAT)) == expected


@pytest.mark.parametrize("form", ["list", "files"])
def test_a_request_with_tools_gets_the_template_named_tool_use(tmp_path, form):
    if form == "list":
        listed = [{"name": "default", "template": TURNS}, {"name": "tool_use", "template": TOOL_TURNS}]
        write_bytes_tokenizer(tmp_path, chat_template=listed)
    else:
        oracle = AutoTokenizer.from_pretrained(write_bytes_tokenizer(tmp_path, chat_template="stale"))
        oracle.chat_template = {"default": TURNS, "tool_use": TOOL_TURNS}
        oracle.save_pretrained(tmp_path)
        assert (tmp_path / TOOL_TEMPLATE).exists()
    assert len(check_chat(tmp_path)) < len(check_chat(tmp_path, tools=TOOLS))


@pytest.mark.parametrize(
    "start", ["", "{# tools <tool_call> #}", "{% if documents is not none %}!{% endif %}"]
)
def test_a_template_sees_the_speakers_name_and_no_documents(tmp_path, start):
    write_bytes_tokenizer(tmp_path, chat_template=start + TURNS.replace("m.role", "m.name or m.role"))
    check_chat(tmp_path, [user("Hi") | {"name": "critic"}, assistant("Yes?"), user("No.")])


def test_reasoning_is_parsed_though_its_tags_were_added_as_special_tokens(tmp_path):
    tags = ["<think>", "</think>"]
    front = Front(write_bytes_tokenizer(tmp_path, chat_template=TURNS + "<think>", extra_special_tokens=tags))
    output = [64, 261, 65]
    [job] = front.jobs(messages=CHAT)
    thought, answer = served_text(tmp_path, job, output).pieces
    assert (thought.reasoning, answer.content) == ("a", "b")
    [job] = front.jobs(CompletionBody, prompt="a")
    assert served_text(tmp_path, job, output).pieces[0].content == "ab"


@pytest.mark.parametrize(
    ("write", "prompt", "text", "offsets"),
    [
        (lambda folder: write_bytes_tokenizer(folder, adds_bos=True), "oak", "oak", [0, 0, 1, 2]),
        (lambda folder: write_bytes_tokenizer(folder, adds_bos=True), f"{BOS}a", f"{BOS}a", [0, 0, 7]),
        (write_bytes_tokenizer, [256, 64], f"{BOS}a", [0, 7]),
        (write_pieces_tokenizer, "oak é b", "oak é b", [0, 0, 1, 2, 3, 4, 5, 5]),
        (lambda folder: write_pieces_tokenizer(folder, add_eos_token=True), "a", "a", [0, 0, 1]),
        (lambda folder: write_pieces_tokenizer(folder, legacy=True), f"{END}ab", f"{END}ab", [0, 0, 7, 8]),
        (
            lambda folder: write_bytes_tokenizer(
                folder, added_tokens_decoder={"259": added_token(END, rstrip=True)}
            ),
            f"{END}  ab",
            f"{END}  ab",
            [0, 9, 10],
        ),
    ],
    ids=["bos", "spelled bos", "ids", "first space", "eos", "inner space", "swallowed blanks"],
)
def test_offsets_point_into_the_text_that_is_returned(tmp_path, write, prompt, text, offsets):
    front = Front(write(tmp_path))
    body = front.parse(CompletionBody, {"prompt": prompt, "echo": True, "logprobs": 0})
    reply, letter = front.processor.process(body.to_request(), "id", 100), front.model.vocabulary.find("z")
    output, [choice] = [letter, 258, letter], reply.choices
    delta = served_text(tmp_path, reply.jobs[0], output)
    delta.progress.scores.extend([Score()] * len(output))
    delta.progress.prompt_scores.extend([Score()] * (len(choice.prompt) - 1))
    choice.absorb(delta)
    written = CompletionWriter(reply, body, front.model).whole_choice(choice)
    assert written["text"] == f"{text}zz"
    assert written["logprobs"]["text_offset"] == [*offsets, len(text), len(text) + 1, len(text) + 1]
