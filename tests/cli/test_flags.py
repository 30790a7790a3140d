"""vLLM's command lines, and the page that lists every flag."""

import dataclasses
import re
import shlex
from pathlib import Path

import pytest

from fourstroke.cli.main import COMMANDS, read_settings, settings_class
from fourstroke.cli.vllm_flags import ALIASES, IGNORED
from fourstroke.common.errors import StartupError
from fourstroke.common.settings import flag_name
from fourstroke.worker.config.speculative import SpeculativeConfig

DOCS = Path(__file__).parents[2] / "docs"
AGENT = "--tool-call-parser glm47 --reasoning-parser glm47 --enable-auto-tool-choice --served-model-name glm"
MTP = "--speculative-config.method mtp --speculative-config.num_speculative_tokens 5"
MTP_JSON = '{"method":"mtp","num_speculative_tokens":5}'


def serve(line):
    return read_settings(["serve", *shlex.split(line)], {})


@pytest.mark.parametrize(
    "flags",
    [
        f"--kv-cache-dtype fp8 --tensor-parallel-size 8 {MTP} {AGENT}",
        f"--kv-cache-dtype fp8_e4m3 --tensor-parallel-size 8 {MTP} --max-num-seqs 32 {AGENT}",
        f"--kv_cache_dtype=fp8 -tp 8 --speculative-config '{MTP_JSON}' {AGENT}",
    ],
)
def test_the_flags_of_vllm_s_recipe(flags):
    _, settings, notices = serve(f"zai-org/GLM-5.2-FP8 {flags}")
    assert (settings.model, settings.kv_cache_dtype, settings.tensor_parallel_size) == (
        "zai-org/GLM-5.2-FP8",
        "fp8",
        8,
    )
    assert settings.speculative_config == SpeculativeConfig("mtp", 5)
    assert (settings.served_model_name, settings.tool_call_parser, notices) == (("glm",), "glm47", [])


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("m --served-model-name a b", "served_model_name", ("a", "b")),
        ("--model m --revision v1.0", "revision", "v1.0"),
        ("m --max-model-len auto", "max_model_len", None),
        ("m --max-model-len -1", "max_model_len", None),
        ("m --max-model-len 128K", "max_model_len", 131072),
        ("m --max-model-len 25.6k", "max_model_len", 25600),
        ("m --dtype half", "dtype", "float16"),
        ("m -dp 8 -ep", "enable_expert_parallel", True),
        ("m --no-enable-prefix-caching", "enable_prefix_caching", False),
        ("m --api-key=--a_b.c=d", "api_key", ("--a_b.c=d",)),
        ("""m --default-chat-template-kwargs '{"a": 1}'""", "default_chat_template_kwargs", {"a": 1}),
        (
            "m --default-chat-template-kwargs.enable_thinking false",
            "default_chat_template_kwargs",
            {"enable_thinking": False},
        ),
        ("--trust-remote-code m", "model", "m"),
        ("--seed 0 m", "model", "m"),
    ],
)
def test_spellings(line, name, value):
    assert getattr(serve(line).settings, name) == value


def test_harmless_flags_get_a_notice():
    notices = serve("m --trust-remote-code -q fp8 --compilation-config.mode=3").notices
    assert [notice.split()[1] for notice in notices] == [
        "--trust-remote-code:",
        "--quantization:",
        "--compilation-config.mode:",
    ]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("m --enable-lora", "--enable-lora is not supported"),
        ("m --hf-overrides.index_topk 4", "--hf-overrides is not supported"),
        ("m --quantization awq", "--quantization awq is not supported"),
        ("m --kv-cache-dtype fp8_e5m2", "cannot be 'fp8_e5m2'"),
        ("m --speculative-config.method dspark", "expected method to be mtp or ngram"),
        ("m --speculative-config.method", "needs a value"),
        ("m --speculative-config {} --speculative-config.method mtp", "not both"),
    ],
)
def test_other_flags_are_refused_by_name(line, words):
    with pytest.raises(StartupError, match=words):
        serve(line)


def test_the_manual_lists_every_flag_with_its_default():
    page = (DOCS / "configuration.md").read_text()
    listed = set(re.findall(r"^\| `(--[\w-]+)` \| (.*?) ?\|", page, re.MULTILINE))
    fields = [field for command in COMMANDS for field in dataclasses.fields(settings_class(command))]
    assert listed == {(flag_name(field.name), shown(field.default)) for field in fields}


def shown(default):
    if isinstance(default, bool):
        return "on" if default else "off"
    text = (
        ",".join(default)
        if isinstance(default, tuple)
        else f"{default:g}"
        if isinstance(default, float)
        else default
    )
    return "" if text in (None, "") else f"`{text}`"


def test_the_manual_lists_what_happens_to_vllm_s_flags():
    page = (DOCS / "vllm.md").read_text()
    assert [flag for flag in (*ALIASES, *IGNORED) if f"`{flag}" not in page] == []
