"""Grammars are run by the worker's rules, and what they let through is read by detok's parser."""

import json
import random

import jsonschema
import pytest
import torch

from fourstroke.common.formats import GLM, HERMES
from fourstroke.detok.detokenizer import IncrementalDetokenizer
from fourstroke.detok.vocabulary import OutputVocabulary
from fourstroke.gateway.inputs.constraints import ConstraintError, Tool, build_grammar
from fourstroke.v1.detok_pb2 import THINKING_OPEN, THINKING_OPTIONAL
from fourstroke.v1.request_pb2 import FINISH_END_TOKEN, Progress, Request, Sampling
from fourstroke.worker.runner.logits_processors import LogitsProcessors
from tests.common.formats.spellings import BY_PARSER, DSML, LLAMA, spell
from tests.detok import vocabularies
from tests.detok.helpers import gather, with_tools

FORMATS = pytest.mark.parametrize("tool_format", [GLM, HERMES], ids=["tags", "json"])
EVERY_FORMAT = pytest.mark.parametrize("tool_format", BY_PARSER.values(), ids=BY_PARSER)
SLOW = pytest.mark.slow
HOSTILE = 'a" | /.*/ \\ \n start: %json {} <|user|> @x 😀'


class Model:
    """Stands where a model would, with a real tokenizer and real masks."""

    def __init__(self, checkpoint, end_tokens=(0, 1)):
        self.tokenizer = checkpoint.load_tokenizer()
        self.vocabulary = OutputVocabulary.load(checkpoint)
        self.width = self.tokenizer.get_vocab_size() + 3
        self.rules = LogitsProcessors(checkpoint, self.width, torch.device("cpu"))
        self.end_tokens = end_tokens

    def _start(self, grammar):
        self.rules.prepare(grammar)
        self.rules.add(0, Request(end_tokens=self.end_tokens, sampling=Sampling(grammar=grammar)), [])

    def allowed(self):
        logits = torch.zeros(1, self.width)
        assert self.rules.apply(logits, {0: []}).failures == {}
        return logits[0].isfinite()

    def may_write(self, grammar, text):
        """Whether `text` is a whole turn."""
        self._start(grammar)
        for token in self.tokenizer.encode(text).ids:
            if not self.allowed()[token]:
                return False
            assert self.rules.advance(0, [token]) == ""
        return bool(self.allowed()[list(self.end_tokens)].all())

    def ramble(self, grammar, decoding, seed, more_lures=()):
        """A random turn, drawn to markup and to text that looks like JSON."""
        generator = random.Random(seed)
        lures = [*vocabularies.TAGS, *'"]},{[ 15-', "null", "true", "<|end|>", *more_lures]
        lures = [self.tokenizer.encode(lure).ids for lure in lures]
        self._start(grammar)
        tokens, plan = [], []
        while not tokens or tokens[-1] not in self.end_tokens:
            assert len(tokens) < 5000
            allowed = self.allowed().tolist()
            if not plan or not allowed[plan[0]]:
                options = [lure for lure in lures if allowed[lure[0]]]
                if not options or generator.random() < 0.4:
                    options = [[token] for token, is_allowed in enumerate(allowed) if is_allowed]
                plan = list(generator.choice(options))
            tokens.append(plan.pop(0))
            assert self.rules.advance(0, tokens[-1:]) == ""
        return gather(
            [
                IncrementalDetokenizer(self.vocabulary, decoding).feed(
                    Progress(tokens=tokens, finish=FINISH_END_TOKEN)
                )
            ]
        )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(vocabularies.save(vocabularies.byte_level(), tmp_path_factory.mktemp("tags")))


def closed(properties, **more):
    return {"type": "object", "properties": properties, "required": list(properties), **more}


def call(name, tool_format=GLM, /, **arguments):
    return spell(tool_format, (name, arguments))


def closers(tool_format):
    """What a random turn would never find by chance."""
    return [tool_format.argument_tags.after_value] if tool_format is DSML else []


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
READ = Tool(
    "read", {"type": "object", "properties": {"path": STRING, "limit": INTEGER}, "required": ["path"]}
)
READ_ALL = Tool("read_all")
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}, "additionalProperties": False}
# Each schema comes with arguments that it allows, and that the grammar therefore must.
SCHEMAS = {
    "scalars": (
        closed({"s": STRING, "i": INTEGER, "b": {"type": "boolean"}, "z": {"type": "null"}}),
        [{"s": ' a<b> "c"\n</tool_call>', "i": -3, "b": True, "z": None}],
    ),
    "limited strings": (
        closed(
            {
                "short": {"type": "string", "minLength": 2, "maxLength": 3},
                "start": {"type": "string", "pattern": "^a/b"},
                "within": {"type": "string", "pattern": "[^x]5", "maxLength": 4},
                "whole": {"type": "string", "pattern": r"^(\d{2}|no)$"},
            }
        ),
        [{"short": "abc", "start": "a/bc", "within": "a15z", "whole": "12"}],
    ),
    "formats": (
        closed(
            {name: {"type": "string", "format": name} for name in ("date", "ipv4", "ipv6", "uuid", "colour")}
        ),
        [
            {
                "date": "2024-02-29",
                "ipv4": "10.0.0.1",
                "ipv6": "fe80::1",
                "uuid": "-".join("a" * n for n in (8, 4, 4, 4, 12)),
                "colour": "red",
            }
        ],
    ),
    "enums": (
        closed(
            {
                "e": {"enum": ["a", "ab", "5", ""]},
                "mixed": {"enum": ["x", 2, None, True]},
                "c": {"const": [1]},
            }
        ),
        [{"e": "5", "mixed": mixed, "c": [1]} for mixed in ("x", 2, None, True)],
    ),
    "nullable": (
        closed(
            {
                "a": {"type": ["string", "null"]},
                "b": {"anyOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
            }
        ),
        [{"a": None, "b": "12"}, {"a": "nullable", "b": None}],
    ),
    "unions": (
        closed(
            {
                "free": {"type": ["string", "integer"]},
                "high": {"anyOf": [STRING, {"type": "integer", "minimum": 100}]},
                "list": {"anyOf": [STRING, {"type": "array", "items": INTEGER, "minItems": 1}]},
            }
        ),
        [{"free": "2024-01", "high": 150, "list": [1, 2]}, {"free": 7, "high": "all", "list": "one"}],
    ),
    "references": (
        closed(
            {
                "node": {"$ref": "#/$defs/node"},
                "name": {"$ref": "#/$defs/a~1b"},
                "again": {"$ref": "#/properties/name"},
            },
            **{"$defs": {"node": NODE, "a/b": {"allOf": [STRING, {"maxLength": 2}]}}},
        ),
        [{"node": {"next": {}}, "name": "12", "again": ""}],
    ),
    "composed root": (
        {
            "allOf": [{"$ref": "#/$defs/base"}],
            "anyOf": [
                closed({"kind": {"const": "n"}, "v": INTEGER}),
                closed({"kind": {"const": "s"}, "v": {"enum": ["x"]}}),
            ],
            "$defs": {"base": closed({"id": INTEGER})},
        },
        [{"id": 1, "kind": "n", "v": 4}, {"id": 1, "kind": "s", "v": "x"}],
    ),
    "map": (
        {
            "type": "object",
            "properties": {"n": INTEGER},
            "additionalProperties": {"type": "string", "maxLength": 2},
        },
        [{}, {"n": 1, "other": "12"}],
    ),
    "untyped": (
        closed({"any": {"description": "anything"}, "low": {"maximum": 3}}),
        [{"any": "word", "low": 2}],
    ),
    "hostile text": (
        closed({HOSTILE: {"enum": [HOSTILE]}, "$ref": {"const": {"$ref": "#/nowhere"}}}),
        [],
    ),
}


@pytest.mark.parametrize(
    ("name", "tool_format"),
    [
        pytest.param(name, BY_PARSER[parser], id=f"{name}-{parser}", marks=marks)
        for parser, marks in {"glm47": (), "hermes": (), "deepseek_v32": SLOW, "llama3_json": SLOW}.items()
        for name in SCHEMAS
        if (name, parser) != ("hostile text", "deepseek_v32")  # whose keys cannot hold a quote
    ],
)
def test_a_forced_call_parses_to_valid_arguments(model, name, tool_format):
    schema, examples = SCHEMAS[name]
    settings = {"tool_format": tool_format, "thinking": THINKING_OPEN}
    grammar = build_grammar(tools=[READ, Tool("f.1", schema, strict=True)], named_tool="f.1", **settings)
    for seed in range(12):
        message = model.ramble(grammar, with_tools({"f.1": schema}, **settings), seed, closers(tool_format))
        [(called, arguments)] = message.calls
        assert (called, message.content.strip()) == ("f.1", "")
        jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())
    for arguments in examples:
        assert model.may_write(grammar, "Hm.</think>" + call("f.1", tool_format, **arguments))


@FORMATS
@pytest.mark.parametrize("thinking", [0, THINKING_OPEN, THINKING_OPTIONAL])
@pytest.mark.parametrize("parallel", [True, False])
def test_required_gives_calls_and_nothing_else(model, tool_format, thinking, parallel):
    settings = {"tool_format": tool_format, "thinking": thinking}
    grammar = build_grammar(
        tools=[READ, READ_ALL], tool_choice="required", parallel_tool_calls=parallel, **settings
    )
    messages = [
        model.ramble(grammar, with_tools({"read": READ.parameters}, **settings), seed) for seed in range(15)
    ]
    assert {name for message in messages for name, _ in message.calls} == {"read", "read_all"}
    assert {min(len(message.calls), 2) for message in messages} == ({1, 2} if parallel else {1})
    assert any(message.reasoning for message in messages) == bool(thinking)
    for message in messages:
        assert not message.content.strip()
        for name, arguments in message.calls:
            assert isinstance(arguments["path"], str) if name == "read" else arguments == {}


@FORMATS
def test_strict_binds_only_the_strict_tools_calls(model, tool_format):
    tools = [Tool("read", READ.parameters, strict=True), Tool("lax", READ.parameters)]
    grammar = build_grammar(tools=tools, tool_format=tool_format)
    good = call("read", tool_format, path="a")
    for turn in ("", "Just <words>.", f"First: {good}\n{call('lax', tool_format, other='x')} Done."):
        assert model.may_write(grammar, turn)
    for turn in (call("read", tool_format, limit=1), call("read", tool_format, path="a", limit="x")):
        assert not model.may_write(grammar, turn)
    single = build_grammar(tools=tools, tool_format=tool_format, parallel_tool_calls=False)
    assert [model.may_write(single, turn) for turn in ("Words.", good, good * 2)] == [True, True, False]


@EVERY_FORMAT
def test_every_format_can_be_forced(model, tool_format):
    settings = {"tool_format": tool_format, "thinking": THINKING_OPEN}
    grammar = build_grammar(tools=[READ, READ_ALL], tool_choice="required", **settings)
    decoding = with_tools({"read": READ.parameters, "read_all": {}}, **settings)
    messages = [model.ramble(grammar, decoding, seed, closers(tool_format)) for seed in range(3)]
    for message in messages:
        assert message.calls and not message.content
        for name, arguments in message.calls:
            jsonschema.validate(arguments, READ.parameters if name == "read" else {"const": {}})

    one, other = ("read", {"path": "a", "limit": 2}), ("read_all", {})
    named = build_grammar(tools=[READ, READ_ALL], named_tool="read", **settings)
    turns = ["</think>" + spell(tool_format, *calls) for calls in ([one], [other], [one, other], [one, one])]
    several = tool_format is not LLAMA
    assert [model.may_write(grammar, turn) for turn in turns] == [True, True, several, several]
    assert [model.may_write(named, turn) for turn in turns] == [True, False, False, False]


@EVERY_FORMAT
def test_no_call_escapes_a_strict_tool_or_none(model, tool_format):
    tools = [Tool("read", READ.parameters, strict=True)]
    good, bad = (spell(tool_format, ("read", arguments)) for arguments in ({"path": "a"}, {"limit": 1}))
    turns = [good, "Just {words}.", bad, " " + bad, spell(HERMES, ("read", {}))]
    turns += [tag + "x" for tag in tool_format.openers]
    for choice, allowed in (("auto", turns[:2]), ("none", turns[1:2])):
        grammar = build_grammar(tools=tools, tool_choice=choice, tool_format=tool_format)
        assert [turn for turn in turns if model.may_write(grammar, turn)] == allowed


@EVERY_FORMAT
def test_an_answer_in_json_and_a_call_are_both_within_reach(model, tool_format):
    answer = schema_format(closed({"name": STRING, "age": INTEGER}, additionalProperties=False))
    grammar = build_grammar(response_format=answer, tools=[READ], tool_format=tool_format)
    turns = [
        spell(tool_format, ("read", {"path": "a"})),
        '{"name": "Ada", "age": 1}',
        '{"name":"read","age":1}',
    ]
    turns += ['{\n  "name": "read", "age": 1}', '{"name": "read", "age": 1}']
    assert [turn for turn in [*turns, '{"name": "Ada"}'] if model.may_write(grammar, turn)] == turns


def test_tags_that_a_tokenizer_calls_special_are_written_and_read(tmp_path):
    tokenizer = vocabularies.byte_level()
    tokenizer.add_special_tokens(["｜DSML｜", "<｜tool▁calls▁begin｜>", "<｜tool▁sep｜>"])
    model = Model(vocabularies.save(tokenizer, tmp_path))
    for tool_format in (DSML, BY_PARSER["deepseek_v31"]):
        turn = spell(tool_format, ("read", {"path": "a"}))
        assert model.may_write(build_grammar(tools=[READ], named_tool="read", tool_format=tool_format), turn)
        log = Progress(tokens=[*tokenizer.encode(turn).ids, 0], finish=FINISH_END_TOKEN)
        delta = IncrementalDetokenizer(model.vocabulary, with_tools(tool_format=tool_format)).feed(log)
        assert gather([delta]).calls == [("read", {"path": "a"})]


def test_none_bars_the_tag_and_nothing_else(model):
    grammar = build_grammar(tools=[READ], tool_choice="none", thinking=THINKING_OPEN)
    assert model.may_write(grammar, "Hm.</think>Use <tool> or <tool_call.")
    assert not model.may_write(grammar, "</think>" + call("read"))


@pytest.mark.parametrize(
    "demands",
    [
        {},
        {"tool_choice": "none"},
        {"tools": [READ], "parallel_tool_calls": False},
        {"response_format": {"type": "text"}, "structured_outputs": {"regex": None, "json_object": False}},
    ],
)
def test_free_output_has_no_grammar(demands):
    assert build_grammar(thinking=THINKING_OPEN, **demands) == ""


@FORMATS
@pytest.mark.parametrize(
    "flaw", [{"type": "array", "contains": INTEGER}, {"type": "strng"}, {"$ref": "#/no"}]
)
def test_a_schema_out_of_reach_is_refused_only_if_strict(model, tool_format, flaw):
    parameters = closed({"list": flaw})
    grammar = build_grammar(tools=[Tool("f", parameters)], tool_choice="required", tool_format=tool_format)
    assert model.may_write(grammar, call("f", tool_format, list=[1]))
    assert not model.may_write(grammar, "Words.")
    with pytest.raises(ConstraintError, match="'f'") as caught:
        build_grammar(tools=[READ, Tool("f", parameters, strict=True)], tool_format=tool_format)
    assert caught.value.param == "tools"


def test_an_answer_format_leaves_room_for_tools(model):
    demands = {"response_format": {"type": "json_object"}, "tools": [READ], "thinking": THINKING_OPEN}
    turns = ["</think>{}", "</think>" + call("read", path="a"), "</think>Words."]
    expected = {"auto": [True, True, False], "none": [True, False, False], "required": [False, True, False]}
    for choice, verdicts in expected.items():
        assert [
            model.may_write(build_grammar(tool_choice=choice, **demands), turn) for turn in turns
        ] == verdicts


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_schema_binds_the_content_after_the_reasoning(model, name):
    schema = {"type": "object", **SCHEMAS[name][0]}
    grammar = build_grammar(response_format=schema_format(schema), thinking=THINKING_OPEN)
    for seed in range(3):
        message = model.ramble(grammar, with_tools(tool_format=None, thinking=THINKING_OPEN), seed)
        jsonschema.validate(json.loads(message.content), schema)


@pytest.mark.parametrize(
    ("outputs", "good", "bad"),
    [
        ({"json": '{"type": "integer"}'}, ["12"], ["1.5", ""]),
        (
            {"json_object": True},
            ['{"a": [1,\n  2]}'],
            ["[]", "{  }", "{\n\n}", "{\n" + " " * 25 + "}", "{} "],
        ),
        ({"json": {"type": "object", "x-guidance": {"whitespace_pattern": " +"}}}, ["{ }"], ["{  }"]),
        ({"regex": r"^\d+/\w\n?$"}, ["12/a", "1/_\n"], ["12/", "\n1/a", "٣/a"]),
        ({"regex": 'a/ | "b" /'}, ["a/ ", ' "b" /'], ["b"]),
        ({"regex": ""}, [""], ["a"]),
        (
            {"choice": ["yes", "yes!", HOSTILE.replace("<|user|>", ""), ""]},
            ["yes", "yes!", ""],
            ["ye", "a", "x"],
        ),
        ({"grammar": 'root ::= "(" root? ")" | num\nnum ::= [0-9]+'}, ["((12))", "()"], ["(()"]),
        ({"grammar": 'start: r0 T0\nr0: "a"\nT0: "b"\n%ignore " "'}, ["ab", "a b"], ["a"]),
    ],
)
def test_structured_outputs_allow_exactly_their_language(model, outputs, good, bad):
    for thinking, reasoning in [
        (0, ""),
        (THINKING_OPEN, "a <tool_call> {</think>"),
        (THINKING_OPTIONAL, ""),
        (THINKING_OPTIONAL, "<think>a</think>"),
    ]:
        grammar = build_grammar(structured_outputs=outputs, thinking=thinking)
        assert [text for text in good + bad if model.may_write(grammar, reasoning + text)] == good


def test_the_turn_cannot_end_inside_the_reasoning(model):
    grammar = build_grammar(structured_outputs={"choice": ["a"]}, thinking=THINKING_OPEN)
    assert [model.may_write(grammar, text) for text in ("a", "a</think>", "a</think>a")] == [
        False,
        False,
        True,
    ]


LONG_REFS = {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(9000)}}
LONG_RULES = "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(9000)) + 'r9000: "a"'


@pytest.mark.parametrize(
    ("demands", "param", "cause"),
    [
        ({"response_format": {"type": "yaml"}}, "response_format.type", "json_schema"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "object"),
        ({"response_format": schema_format({"type": "strng"})}, "response_format", "strng"),
        ({"response_format": schema_format(False)}, "response_format", "Unsatisfiable"),
        ({"response_format": schema_format([])}, "response_format", "object"),
        ({"response_format": schema_format({"not": STRING})}, "response_format", "not"),
        ({"response_format": schema_format({"$ref": "other.json"})}, "response_format", "other.json"),
        ({"response_format": schema_format(LONG_REFS)}, "response_format", "refer to one another"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json", "not JSON"),
        ({"structured_outputs": {"json": "[" * 9000}}, "structured_outputs.json", "nested"),
        ({"structured_outputs": {"regex": "(?=a)"}}, "structured_outputs.regex", "look-around"),
        ({"structured_outputs": {"regex": "a\\"}}, "structured_outputs.regex", "backslash"),
        ({"structured_outputs": {"regex": 5}}, "structured_outputs.regex", "string"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice", "one or more"),
        ({"structured_outputs": {"grammar": "root ::= missing"}}, "structured_outputs.grammar", "missing"),
        ({"structured_outputs": {"grammar": "start: missing"}}, "structured_outputs.grammar", "missing"),
        ({"structured_outputs": {"grammar": LONG_RULES}}, "structured_outputs.grammar", "rules"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs", "one format"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag", "supported"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": [READ], "named_tool": "write"}, "tool_choice", "write"),
        ({"tools": [Tool(HOSTILE)], "tool_choice": "required"}, "tools", "name"),
        ({"tools": [Tool("f", STRING, strict=True)]}, "tools", "object"),
        ({"tools": [Tool("f", closed({"a</arg_key>": STRING}), strict=True)]}, "tools", "cannot be written"),
        ({"tools": [Tool("f", {"minProperties": 1}, strict=True)]}, "tools", "minProperties"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_names_its_parameter_and_cause(demands, param, cause):
    with pytest.raises(ConstraintError) as caught:
        build_grammar(**demands)
    assert caught.value.param == param
    assert cause in caught.value.message


@pytest.mark.parametrize("tokenizer", ["glm", "tags in pieces"])
def test_tags_are_text_whatever_the_tokenizer_makes_of_them(tokenizer, tmp_path):
    if tokenizer == "glm":
        model = Model(vocabularies.glm_checkpoint(), end_tokens=(154820, 154827, 154829))
    else:
        model = Model(vocabularies.save(vocabularies.byte_level(tags=[]), tmp_path))
    grammar = build_grammar(tools=[READ], tool_choice="required", thinking=THINKING_OPEN)
    assert model.may_write(grammar, "先读文件。</think>" + call("read", path="<think>.md", limit=5))
    assert not model.may_write(grammar, "</think>" + call("read", limit=5))
