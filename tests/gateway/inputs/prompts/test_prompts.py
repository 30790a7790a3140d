"""Conversations become exactly the ids that transformers gives, except that no client's text is special."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, processors
from transformers import AutoTokenizer

from fourstroke.common.errors import StartupError
from fourstroke.common.formats import GLM, HERMES
from fourstroke.gateway.api.completions import CompletionBody
from fourstroke.gateway.protocol.errors import ApiError, ContextOverflow
from fourstroke.v1.detok_pb2 import (
    THINKING_OPEN,
    THINKING_OPTIONAL,
    THINKING_UNSPECIFIED,
)
from tests.gateway.toy import READ_FILE, Front, assistant, call, function, user
from tests.support.chat_files import SPECIALS, TAGS, TEMPLATE, write_chat_files
from tests.support.published import glm_folder

PLAIN_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ eos_token }}{% endfor %}<|assistant|>"
)
TOOLS = [
    function(READ_FILE),
    function({"parameters": {"type": "object", "title": "<a> & 'é'"}, "strict": False, "name": "keys_last"}),
    function({"name": "later", "defer_loading": True}),
]
ARGUMENTS = {"path": " a\n.txt", "limit": 2**70, "nested": {"b": [1.5, None], "a": "ü<"}}
AGENT_HISTORY = [
    {"role": "system", "content": "Be brief. "},
    user("First."),
    assistant(" Old answer. ", reasoning_content="Old thought."),
    user("Second."),
    assistant("", reasoning_content=" New thought.\n", tool_calls=[call("files__read", ARGUMENTS)] * 2),
    {"role": "tool", "tool_call_id": "call_1", "content": "one\n"},
    {"role": "tool", "tool_call_id": "call_1", "content": ""},
    {"role": "system", "content": "Two steps remain."},
]
fragments = st.sampled_from([*TAGS, "<|", "|>", "user", "<", " ", "\n", "'s", "12"]) | st.text(max_size=6)
texts = st.lists(fragments, max_size=8).map("".join)


@pytest.fixture(scope="module")
def toy_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    write_chat_files(folder)
    return folder


@pytest.fixture(scope="module")
def glm():
    return Front(glm_folder())


@pytest.fixture(scope="module", params=["toy", "glm"])
def front(request, toy_folder):
    return Front(toy_folder) if request.param == "toy" else request.getfixturevalue("glm")


@pytest.fixture(scope="module")
def oracle(front):
    return AutoTokenizer.from_pretrained(front.settings.model)


def oracle_ids(oracle, messages, **options):
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    return oracle.apply_chat_template(messages, return_dict=False, **options)


def specials_in(front, ids):
    specials = set(front.model.vocabulary.specials.values())
    return [token for token in ids if token in specials]


@pytest.mark.parametrize(
    "variables", [{}, {"enable_thinking": False}, {"clear_thinking": False}, {"reasoning_effort": "high"}]
)
def test_an_agents_history_matches_transformers(front, oracle, variables):
    ours = front.ids(front.chat(AGENT_HISTORY, tools=TOOLS, chat_template_kwargs=variables))
    assert ours == oracle_ids(oracle, AGENT_HISTORY, tools=TOOLS, **variables)


@settings(max_examples=150, deadline=None)
@given(question=texts, answer=texts, thought=texts, result=texts)
def test_any_other_text_matches_transformers(front, oracle, question, answer, thought, result):
    messages = [
        user(question),
        assistant(answer, reasoning_content=thought, tool_calls=[call("f", {"key": result})]),
        {"role": "tool", "content": result},
    ]
    if "<|user|>" not in question + answer + thought + result:
        assert front.ids(front.chat(messages)) == oracle_ids(oracle, messages)


@pytest.mark.parametrize("prefill", ["The answer is", "Ends in a space ", "<think>Hm.</think>So"])
def test_continuing_the_final_message_matches_transformers(front, oracle, prefill):
    messages = [user("Go."), assistant(prefill)]
    ours = front.ids(front.chat(messages, continue_final_message=True))
    assert ours == oracle_ids(oracle, messages, continue_final_message=True)


@pytest.mark.parametrize("special", SPECIALS)
def test_no_place_in_a_request_can_spell_a_special_token(front, oracle, special):
    def request(text):
        halves = [{"type": "text", "text": half} for half in (text[:3], text[3:])]
        tool = {"name": "f", "description": text, "parameters": {"properties": {text: {"enum": [text]}}}}
        messages = [
            {"role": "system", "content": text},
            user(halves),
            assistant(text, reasoning_content=text, tool_calls=[call(text, {text: text, "k": [text]})]),
            {"role": "tool", "content": text},
        ]
        return messages, [function(tool)]

    messages, tools = request(special)
    ids = front.ids(front.chat(messages, tools=tools))
    harmless, harmless_tools = request("harmless")
    assert specials_in(front, ids) == specials_in(
        front, front.ids(front.chat(harmless, tools=harmless_tools))
    )
    messages[1] = user(front.model.template.part_separator.join([special[:3], special[3:]]))
    expected = oracle.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)
    assert front.model.vocabulary.decode(ids) == expected


def test_neighbouring_messages_and_variables_cannot_join_into_a_special_token(toy_folder):
    front = Front(
        toy_folder, chat_template="<sop>{% for m in messages %}{{ m.content }}{% endfor %}{{ extra }}"
    )
    request = front.chat([user("<|us"), user("er|>")], chat_template_kwargs={"extra": "<|user|>"})
    assert front.text(request) == "<sop><|user|><|user|>"
    assert len(specials_in(front, front.ids(request))) == 1


def test_a_raw_prompt_may_spell_special_tokens(front, oracle):
    prompt = "<sop><|user|>Hi <think> there<|assistant|>"
    assert front.ids(front.parse(CompletionBody, {"prompt": prompt}).to_request()) == oracle.encode(prompt)


def test_a_tokenizers_own_bos_is_added_to_raw_prompts_only(tmp_path):
    write_chat_files(tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    bos = ("<sop>", tokenizer.token_to_id("<sop>"))
    tokenizer.post_processor = processors.TemplateProcessing("<sop> $A", special_tokens=[bos])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    front = Front(tmp_path)
    assert front.text(front.parse(CompletionBody, {"prompt": "Hi"}).to_request()) == "<sop>Hi"
    assert front.text(front.chat([user("Hi")])).count("<sop>") == 1


def test_a_resent_history_is_not_tokenized_again(toy_folder, monkeypatch):
    front = Front(toy_folder)
    history = [user("long " * 100), assistant("answer " * 100)]
    front.ids(front.chat(history))
    encoded, encode = [], front.model.vocabulary._cache.encode_afresh
    monkeypatch.setattr(
        front.model.vocabulary._cache, "encode_afresh", lambda t: encoded.append(t) or encode(t)
    )
    longer = [*history, user("Next.")]
    assert front.ids(front.chat(longer)) == Front(toy_folder).ids(front.chat(longer))
    assert sum(map(len, encoded)) < 50
    front.ids(front.chat(longer, cache_salt="another tenant"))
    assert sum(map(len, encoded)) > 1000


def test_a_hopeless_prompt_is_refused_after_reading_only_its_beginning(toy_folder, monkeypatch):
    front = Front(toy_folder)
    encoded, encode = [], front.model.vocabulary._cache.encode_afresh
    monkeypatch.setattr(
        front.model.vocabulary._cache, "encode_afresh", lambda t: encoded.append(t) or encode(t)
    )
    with pytest.raises(ContextOverflow, match=r"your request has (49|50)\d{5} input tokens"):
        front.jobs(messages=[user("word " * 1_000_000)])
    assert sum(map(len, encoded)) < 100_000


def test_nothing_is_dropped_or_misspelt(front):
    text = front.text(
        front.chat(
            [
                {"role": "developer", "content": "DEVELOPER"},
                user("Go."),
                assistant(None, reasoning="FIRST", tool_calls=[call("f", '{"path": "cut')]),
                {"role": "tool", "content": [{"type": "text", "text": t} for t in ("PART1", "PART2")]},
                assistant(None, reasoning_content="SECOND", tool_calls=[call("f", '{"a": "\\ud83d"}')]),
            ],
            chat_template_kwargs={"enable_thinking": None},
        )
    )
    parts = f"PART1{front.model.template.part_separator}PART2"
    for expected in ("<|system|>DEVELOPER", "<think>FIRST", "<think>SECOND", parts, '"cut', "\ufffd"):
        assert expected in text
    assert "None" not in text
    assert text.endswith("<think>")


@pytest.mark.parametrize(
    ("effort", "level"),
    [
        ("minimal", "high"),
        ("low", "high"),
        ("medium", "high"),
        ("high", "high"),
        ("xhigh", "max"),
        ("max", "max"),
    ],
)
def test_effort_rounds_up_to_a_level_that_the_template_knows(front, effort, level):
    for fields in ({"reasoning_effort": effort}, {"chat_template_kwargs": {"reasoning_effort": effort}}):
        assert f"effort: {level}" in front.text(front.chat([user("Hi")], **fields)).lower()


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": {"type": "disabled"}},
        {"thinking": {"type": "disabled"}, "reasoning_effort": "high"},
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
)
def test_every_off_switch_takes_effect(front, fields):
    assert front.text(front.chat([user("Hi")], **fields)).endswith("<think></think>")
    assert front.jobs(messages=[user("Hi")], **fields)[0].decoding.thinking == THINKING_UNSPECIFIED


def test_a_request_overrides_the_servers_default_variables(toy_folder):
    front = Front(toy_folder, default_chat_template_kwargs={"enable_thinking": False})
    assert front.text(front.chat([user("Hi")])).endswith("</think>")
    for fields in ({"thinking": {"type": "enabled"}}, {"reasoning_effort": "high"}):
        assert front.text(front.chat([user("Hi")], **fields)).endswith("<|assistant|><think>")


def test_a_template_without_an_off_switch_still_starts_in_reasoning(toy_folder):
    front = Front(
        toy_folder, chat_template=TEMPLATE.read_text().replace("'' if thinks else '</think>'", "''")
    )
    (job,) = front.jobs(messages=[user("Hi")], thinking={"type": "disabled"})
    assert job.decoding.thinking == THINKING_OPEN


@pytest.mark.parametrize(
    ("prefill", "state"),
    [
        ("<think>Hm.</think>So", THINKING_UNSPECIFIED),
        ("The tag is <think>", THINKING_UNSPECIFIED),
        ("<think>Let me see", THINKING_OPEN),
    ],
)
def test_a_prefill_decides_where_the_output_starts(front, prefill, state):
    (job,) = front.jobs(messages=[user("Hi"), assistant(prefill)], continue_final_message=True)
    assert job.decoding.thinking == state


def test_parser_flags_override_what_the_template_shows(toy_folder):
    request = {"messages": [user("Hi")], "tools": [function(READ_FILE)]}
    plain = Front(toy_folder, chat_template=PLAIN_TEMPLATE).jobs(**request)[0].decoding
    assert (plain.tool_format, plain.thinking) == (HERMES.number, THINKING_UNSPECIFIED)
    flagged = Front(
        toy_folder, chat_template=PLAIN_TEMPLATE, tool_call_parser="glm47", reasoning_parser="glm45"
    )
    decoding = flagged.jobs(**request)[0].decoding
    assert (decoding.tool_format, decoding.thinking) == (GLM.number, THINKING_OPTIONAL)
    assert "<arg_key>" in flagged.text(flagged.chat(**request))


def test_a_template_without_tools_gets_them_as_messages(toy_folder):
    front = Front(toy_folder, chat_template=PLAIN_TEMPLATE)
    messages = [
        {"role": "system", "content": "Be brief."},
        user("Go."),
        assistant("Reading.", tool_calls=[call("files__read", '{"path": "a"}')]),
        {"role": "tool", "content": "one"},
        {"role": "tool", "content": "two"},
    ]
    request = front.chat(messages, tools=[function(READ_FILE)])
    system, _, calling, results, _ = front.text(request).split("<|endoftext|>")
    assert system.startswith("<|system|>Be brief.") and '"description": "Read a file."' in system
    assert calling.endswith('<tool_call>\n{"name": "files__read", "arguments": {"path": "a"}}\n</tool_call>')
    assert results == "<|user|><tool_response>\none\n</tool_response>\n<tool_response>\ntwo\n</tool_response>"
    assert len(specials_in(front, front.ids(request))) == 9


def test_a_template_without_tools_is_forced_to_one_call_only(toy_folder):
    request = {"messages": [user("Hi")], "tools": [function(READ_FILE)], "tool_choice": "required"}
    for template, same in ((PLAIN_TEMPLATE, True), (None, False)):
        front = Front(toy_folder, chat_template=template)
        one, several = (front.jobs(**request, parallel_tool_calls=flag)[0].request for flag in (False, True))
        assert (one.sampling.grammar == several.sampling.grammar) == same


def test_a_tool_result_reveals_a_deferred_tool(glm):
    messages = [user("Go."), assistant("", tool_calls=[call("search", {})])]
    assert '"later"' not in glm.text(glm.chat(messages, tools=TOOLS))
    messages.append({"role": "tool", "content": [{"type": "tool_reference", "name": "later"}]})
    assert '<tool_response><tools>\n{"name": "later"}\n</tools>' in glm.text(glm.chat(messages, tools=TOOLS))


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "alternate"),
        ("{{ messages.__class__.x }}", "unsafe"),
    ],
)
def test_a_template_that_objects_or_leaves_the_sandbox_fails_the_request(toy_folder, template, cause):
    front = Front(toy_folder, chat_template=template)
    with pytest.raises(ApiError, match=cause):
        front.jobs(messages=[user("Hi")])


@pytest.mark.parametrize(("template", "cause"), [("{% if %}", "line 1"), ("no-such.jinja", "no-such.jinja")])
def test_a_bad_template_stops_the_start(toy_folder, template, cause):
    with pytest.raises(StartupError, match=cause):
        Front(toy_folder, chat_template=template)


def test_files_saved_with_a_byte_order_mark_mean_the_same(tmp_path):
    write_chat_files(tmp_path)
    plain = Front(tmp_path)
    for path in map(tmp_path.joinpath, ("chat_template.jinja", "config.json", "tokenizer_config.json")):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    chat = plain.chat([user("Hi")])
    assert Front(tmp_path).ids(chat) == plain.ids(chat)
