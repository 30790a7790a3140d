"""A marker that opens a turn ends the answer, in each family's chat format."""

import pytest

from fourstroke.gateway.api.chat.body import ChatBody
from fourstroke.gateway.api.completions import CompletionBody
from tests.gateway.toy import Front, assistant, user
from tests.support.chat_files import TAGS, TEMPLATE
from tests.support.published import glm_folder
from tests.support.saved_tokenizers import END, EOS, START, TURNS, write_bytes_tokenizer

GLM = {"<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"}
DEEPSEEK = {"<｜User｜>", "<｜Assistant｜>"}  # added tokens, but not special ones
SPECIALS = [*sorted(GLM), "<sop>", "<|head|>", "<|channel|>"]
HI = [user("Hi")]


def each_message(user_turn, assistant_turn, prompt=""):
    """A template that refuses other roles."""
    return (
        "{% for m in messages %}{% if m.role == 'user' %}" + user_turn
        + "{% elif m.role == 'assistant' %}" + assistant_turn
        + "{% else %}{{ raise_exception('No such role') }}{% endif %}{% endfor %}"
        + "{% if add_generation_prompt %}" + prompt + "{% endif %}"
    ).replace("TEXT", "{{ m.content }}")  # fmt: skip


FORMATS = {
    "GLM": (TEMPLATE.read_text(), GLM),
    "ChatML": (TURNS, {START, END}),
    "Llama 3": (TURNS.replace("\n", "<|head|>\n\n"), {START, END}),
    "DeepSeek-V3": (
        each_message("<｜User｜>TEXT", f"<｜Assistant｜>TEXT{EOS}", "<｜Assistant｜><think>"),
        DEEPSEEK,
    ),
    "DeepSeek-R1": (each_message("<｜User｜>TEXT<｜Assistant｜>", f"TEXT{EOS}", "<think>\n"), DEEPSEEK),
    "Llama 2": (each_message("{{ bos_token }}[INST] TEXT [/INST]", f" TEXT {EOS}"), {"<|bos|>"}),
    "plain text": (each_message("User: TEXT\n", f"Bot: <think></think>TEXT{EOS}", "Bot: <think>"), set()),
    "a marker inside the answer": (
        each_message("<|user|>TEXT", f"{START}{{{{ m.reasoning }}}}{START}TEXT{EOS}", START),
        {"<|user|>"},
    ),
}


def front_for(folder, name):
    words = [*TAGS, *sorted(DEEPSEEK)]
    return Front(
        write_bytes_tokenizer(folder, specials=SPECIALS, words=words, chat_template=FORMATS[name][0])
    )


def ends(front, shape=ChatBody, **fields):
    return set(map(front.model.vocabulary.name, front.jobs(shape, **fields)[0].request.end_tokens))


@pytest.mark.parametrize("name", FORMATS)
def test_the_markers_of_each_format(tmp_path, name):
    assert ends(front_for(tmp_path, name), messages=HI) == FORMATS[name][1] | {EOS}


def test_the_markers_of_glms_own_template():
    assert ends(Front(glm_folder()), messages=HI) == GLM | {"<|endoftext|>"}


def test_markers_end_only_an_answer(tmp_path):
    front = front_for(tmp_path, "GLM")
    assert ends(front, messages=[*HI, assistant("So")], continue_final_message=True) == GLM | {EOS}
    assert ends(front, CompletionBody, prompt="<|user|>Hi<|assistant|><think>") == GLM | {EOS}
    assert ends(front, messages=HI, ignore_eos=True) == set()
    assert ends(front, messages=HI, add_generation_prompt=False) == {EOS}
    for prompt in ("Hi", "<|user|>Hi<|assistant|>Yes?<|user|>"):
        assert ends(front, CompletionBody, prompt=prompt) == {EOS}


def test_a_marker_that_a_grammar_takes_for_text_does_not_cut_a_value_short(tmp_path):
    front = front_for(tmp_path, "DeepSeek-V3")
    assert ends(front, messages=HI, response_format={"type": "json_object"}) == {EOS}
