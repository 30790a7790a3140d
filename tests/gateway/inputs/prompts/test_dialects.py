"""Each family's own prompt for tools and reasoning, on short templates with the published ones' habits."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models

from fourstroke.common.formats import HERMES
from fourstroke.gateway.api.completions import CompletionBody
from fourstroke.v1.detok_pb2 import THINKING_OPEN, THINKING_UNSPECIFIED
from tests.common.formats.spellings import BY_PARSER, DSML, spell
from tests.gateway.toy import READ_FILE, Front, assistant, call, function, user
from tests.support.chat_files import TAGS, TEMPLATE, edit_json, write_chat_files
from tests.support.saved_tokenizers import EOS, write_bytes_tokenizer

ROLES = ["<｜User｜>", "<｜Assistant｜>", "<｜tool▁output▁begin｜>", "<｜tool▁output▁end｜>"]
CALL_TAGS = list(BY_PARSER["deepseek_v3"].tags)
TOOLS = [function(READ_FILE)]
CALLS = [("files__read", {"path": "é"}), ("files__read", {"path": "b"})]
HISTORY = [
    {"role": "system", "content": "Be brief."},
    user("Go."),
    assistant("Look.", reasoning="Hm.", tool_calls=[call(*each, id=str(n)) for n, each in enumerate(CALLS)]),
    {"role": "tool", "tool_call_id": "0", "content": "one"},
    {"role": "tool", "tool_call_id": "1", "content": "two"},
]
RESULTS = "".join(f"{ROLES[2]}{text}{ROLES[3]}" for text in ("one", "two"))


def deepseek(one_call, condition="m.tool_calls"):
    return (
        "{% for m in messages %}{% if m.role == 'user' %}<｜User｜>{{ m.content }}"
        "{% elif m.role == 'assistant' %}<｜Assistant｜>{{ m.content }}{% if " + condition + " %}"
        "<｜tool▁calls▁begin｜>{% for c in m.tool_calls %}<｜tool▁call▁begin｜>{{ " + one_call + " }}"
        "<｜tool▁call▁end｜>{% endfor %}<｜tool▁calls▁end｜>{% endif %}{{ eos_token }}"
        "{% elif m.role == 'tool' %}<｜tool▁output▁begin｜>{{ m.content }}<｜tool▁output▁end｜>"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
        "{% if messages[-1].role == 'user' %}<｜Assistant｜>"
        "{{ '<think>' if thinking else '</think>' }}{% endif %}"
    )


V31 = deepseek("c.function.name + '<｜tool▁sep｜>' + c.function.arguments")
V31_PRINTING = deepseek("c.function.name }}<｜tool▁sep｜>{{ c.function.arguments")
V3 = deepseek("'```json' + c.function.arguments", "m.content is none")  # it drops calls beside text
LLAMA = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role | replace('tool', 'ipython') }}:"
    "{% if m.tool_calls %}{{ raise_exception('One at a time') if m.tool_calls | length > 1 }}"
    '{"name": "{{ m.tool_calls[0].function.name }}", '
    '"parameters": {{ m.tool_calls[0].function.arguments | tojson }}}'
    "{% else %}{{ m.content }}{% endif %}<|end|>{% endfor %}<|start|>assistant:"
)


def front_for(folder, template, specials=(), **flags):
    words = [each for each in (*TAGS, *ROLES, *CALL_TAGS, "｜DSML｜", "Be") if each not in specials]
    write_bytes_tokenizer(folder, specials=specials, words=words, chat_template=template)
    edit_json(folder / "config.json", model_type="deepseek_v32")
    return Front(folder, **flags)


def prompt(front, messages=HISTORY, **fields):
    return front.text(front.chat(messages, **fields))


@pytest.mark.parametrize(
    ("template", "parser"), [(V31, "deepseek_v31"), (V31_PRINTING, "deepseek_v31"), (V3, "deepseek_v3")]
)
def test_deepseeks_calls_and_results_are_in_its_own_markup(tmp_path, template, parser):
    front = front_for(tmp_path, template)
    system, _, rest = prompt(front, tools=TOOLS).partition("<｜User｜>")
    assert rest == f"Go.<｜Assistant｜>Look.{spell(BY_PARSER[parser], *CALLS)}{EOS}{RESULTS}"
    assert system.startswith("Be brief.\n\n") and json.dumps(READ_FILE["parameters"]) in system
    assert "<｜tool▁calls▁begin｜>" in system and "<tool_call>" not in system
    assert front.jobs(messages=HISTORY, tools=TOOLS)[0].decoding.tool_format == BY_PARSER[parser].number


def test_llama_gets_one_call_in_each_turn(tmp_path):
    front = front_for(tmp_path, LLAMA)
    listed, *turns = prompt(front, tools=TOOLS).replace("<|end|>", "").split("<|start|>")
    one, two = (f"assistant:{spell(BY_PARSER['llama3_json'], each)}" for each in CALLS)
    assert turns == ["system:Be brief.", "user:Go.", one, "ipython:one", two, "ipython:two", "assistant:"]
    assert json.loads(listed) == TOOLS
    assert prompt(front, HISTORY[:3]).count('"parameters"') == 2


def test_a_flag_for_another_format_takes_the_templates_markup_away(tmp_path):
    text = prompt(front_for(tmp_path, V31, tool_call_parser="hermes"), tools=TOOLS)
    assert spell(HERMES, *CALLS) in text and "<tool_response>\ntwo" in text and "▁" not in text


def test_deepseek_v32_has_its_prompt_without_a_template(tmp_path):
    front = front_for(tmp_path, None)
    calls = f"Look.\n\n{spell(DSML, *CALLS)}<｜end▁of▁sentence｜>"
    results = "\n\n<function_results>\n<result>one</result>\n<result>two</result>\n</function_results>\n\n"
    start = "<｜begin▁of▁sentence｜>Be brief.<｜User｜>Go.<｜Assistant｜>"
    assert prompt(front) == f"{start}</think>{calls}{results}</think>"
    assert prompt(front, reasoning_effort="high") == f"{start}<think>Hm.</think>{calls}{results}<think>"
    assert prompt(
        front, [*HISTORY, assistant("Done.", reasoning="So."), user("More.")], reasoning_effort="low"
    ) == (
        f"{start}</think>{calls}{results}</think>Done.<｜end▁of▁sentence｜><｜User｜>More.<｜Assistant｜><think>"
    )
    system = prompt(front, tools=TOOLS).partition("<｜User｜>")[0]
    assert system.startswith("<｜begin▁of▁sentence｜>Be brief.\n\n## Tools\n\n")
    assert system.endswith(f"<functions>\n{json.dumps(READ_FILE)}\n</functions>\n")
    assert front.jobs(messages=HISTORY, tools=TOOLS)[0].decoding.tool_format == DSML.number


@pytest.mark.parametrize(
    ("template", "specials", "markers"),
    [
        (V31, (), ROLES),
        (V31, ROLES[:1], ROLES),
        (V3, CALL_TAGS, ROLES + CALL_TAGS),
        (None, ["｜DSML｜"], [*ROLES[:2], "｜DSML｜"]),
    ],
    ids=["none special", "one special", "special call tags", "special DSML"],
)
def test_no_text_becomes_a_marker_whatever_the_tokenizer_calls_it(tmp_path, template, specials, markers):
    front = front_for(tmp_path, template, specials)
    find = front.model.vocabulary.find

    def markers_for(text):
        messages = [
            {"role": "system", "content": text},
            user(text),
            assistant(text, reasoning=text, tool_calls=[call(text, {text: text})]),
            {"role": "tool", "content": text},
        ]
        tool = {"name": "f", "description": text, "parameters": {"title": text}}
        request = front.chat(messages, tools=[function(tool)], reasoning_effort="high")
        assert front.text(request).count(text) >= 7
        return [token for token in front.ids(request) if token in map(find, markers)]

    assert set(markers_for("harmless")) == set(map(find, markers))
    for marker in markers:
        assert markers_for(f"a{marker}b") == markers_for("harmless")
    raw = front.parse(CompletionBody, {"prompt": "<｜User｜>Be<think>"}).to_request()
    assert front.ids(raw) == [find("<｜User｜>"), find("Be"), find("<think>")]
    assert {find("Be"), find("<think>")} <= set(front.ids(front.chat([user("Be<think>")])))


def test_a_marker_that_is_also_a_piece_of_the_vocabulary_stays_text(tmp_path):
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in ("?", "<u>", *"<u>a")], 0))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_tokens(["<u>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "config.json", vocab_size=8)
    front = Front(tmp_path, chat_template="{% for m in messages %}<u>{{ m.content }}{% endfor %}")
    assert front.ids(front.chat([user("a<u>")])) == [1, 5, 2, 3, 4]


ALWAYS_THINKS = (
    "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}"
    "{% for m in messages %}<|user|>{{ m.content }}{% endfor %}<|assistant|><think>"
)
OFF = {"enable_thinking": False}


@pytest.mark.parametrize(
    ("defaults", "fields", "effort"),
    [
        (None, {}, "max"),
        (None, {"reasoning_effort": "none"}, "low"),
        (None, {"thinking": {"type": "disabled"}, "reasoning_effort": "max"}, "low"),
        (None, {"chat_template_kwargs": OFF}, "low"),
        ({"reasoning_effort": "high"}, {"thinking": {"type": "disabled"}}, "low"),
        (OFF, {}, "low"),
        (OFF, {"thinking": {"type": "enabled"}}, "max"),
        (OFF, {"chat_template_kwargs": {"reasoning_effort": "high"}}, "high"),
    ],
)
def test_a_model_that_cannot_stop_thinking_thinks_least(tmp_path, defaults, fields, effort):
    write_chat_files(tmp_path)
    front = Front(tmp_path, chat_template=ALWAYS_THINKS, default_chat_template_kwargs=defaults)
    assert prompt(front, [user("Hi")], **fields).startswith(effort)
    assert front.jobs(messages=[user("Hi")], **fields)[0].decoding.thinking == THINKING_OPEN


def test_a_request_overrides_a_default_under_deepseeks_name(tmp_path):
    front = front_for(tmp_path, V31, default_chat_template_kwargs={"thinking": True})
    states = [
        front.jobs(messages=[user("Hi")], reasoning_effort=e)[0].decoding.thinking for e in (None, "none")
    ]
    assert states == [THINKING_OPEN, THINKING_UNSPECIFIED]


def test_margins_are_trimmed_only_where_they_are_markup(tmp_path):
    def trims(template=None, **fields):
        decoding = Front(tmp_path, chat_template=template).jobs(messages=[user("Hi")], **fields)[0].decoding
        return decoding.trim_reasoning, decoding.trim_content

    write_chat_files(tmp_path)
    assert trims() == (False, True)
    assert trims(TEMPLATE.read_text().replace("reasoning_content", "reasoning_content | trim")) == (
        True,
        True,
    )
    assert trims(structured_outputs={"choice": ["\nyes"]}) == (False, False)
