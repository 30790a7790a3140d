"""vLLM's command lines, and the page that lists every flag."""

import dataclasses
import re
import shlex
from pathlib import Path

import pytest

from fourstroke.cli.main import COMMANDS, read_settings, settings_class
from fourstroke.cli.vllm_flags import translate
from fourstroke.cli.vllm_flags.rules import RULES
from fourstroke.cli.vllm_flags.table import ALIASES, SHORT_FORMS, TOPICS
from fourstroke.common.errors import StartupError
from fourstroke.common.settings import flag_name, switch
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
        ("m --max-model-len 128k", "max_model_len", 128_000),
        ("m --max-num-batched-tokens 8K", "max_num_batched_tokens", 8192),
        ("m --kv-cache-memory-bytes 10G", "kv_cache_memory_bytes", 10 * 2**30),
        ("m --kv-cache-memory=1.1t", "kv_cache_memory_bytes", 11 * 10**11),
        ("m --spec-method mtp --spec-tokens 3", "speculative_config", SpeculativeConfig("mtp", 3)),
        ("m --no-enable-log-requests", "log_requests", False),
        ("m --hf-token", "hf_token", True),
        ("m --hf-token --port 9", "hf_token", True),
        ("m --hf-token hf_a", "hf_token", "hf_a"),
        ("""m --hf-overrides '{"a": {"b": null}}'""", "hf_overrides", {"a": {"b": None}}),
        (
            "m --hf_overrides.a_b.c 1M --hf-overrides.a_b.d=yarn --hf-overrides.e+ x,y --hf-overrides.e+=z",
            "hf_overrides",
            {"a_b": {"c": 2**20, "d": "yarn"}, "e": ["x", "y", "z"]},
        ),
        ("m --override-generation-config.top_k -1", "override_generation_config", {"top_k": -1}),
        ("m -O3 --cudagraph-capture-sizes 1 2 4 -n 2 -r 1", "node_rank", 1),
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
        ("m --lora-modules a=b", "--lora-modules is not supported: .* Merge the adapter"),
        ("m --distributed-executor-backend ray", "ray is not supported: .* --nnodes"),
        ("m --no-enable-prompt-tokens-details", "usage always has cached_tokens"),
        ("m --ssl-cert-reqs 2", "End TLS at a proxy"),
        ("m --max-model-length 9", r"Did you mean --max-model-len\?"),
        ("m --trust-remote-cod", r"Did you mean --trust-remote-code\?"),
        ("m --zzz", "--help lists"),
        ("m --no-port", "only a switch has a --no- form"),
        ("m --trust-remote-code=false", "takes no value"),
        ("m --kv-cache-memory-bytes 10GB", "a size such as 8k or 10G"),
        ("m --kv-cache-memory-bytes 0G", "at least 1"),
        ("m --hf-overrides [1]", "--hf-overrides .* expected a JSON object"),
        ("m --hf-overrides.rope_theta NaN", "--hf-overrides .* expected a JSON object"),
        ("m --master-addr host:29501", "with no port"),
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


def test_every_flag_of_vllm_serve_is_ours_or_has_a_rule():
    """The file has the spellings that vLLM 0.32 takes."""
    theirs = Path(__file__).with_name("vllm-serve-flags.txt").read_text().split()
    options = dataclasses.fields(settings_class("serve"))
    ours = {flag_name(each.name) for each in options}
    ours |= {flag_name(f"no_{each.name}") for each in options if each.metadata["parse"] is switch}
    meant = {(ALIASES | SHORT_FORMS).get(flag, flag).partition(".")[0] for flag in theirs}
    assert len(meant) > 400 and meant - ours - RULES.keys() == set()
    assert ours & RULES.keys() == set()
    names = [
        re.split(r"[=.]", name)[0] for topic in TOPICS for listed in topic[2:] for name in listed.split()
    ]
    assert len(names) == len(set(names))


def test_an_ignored_flag_changes_no_setting_and_a_refused_one_has_advice():
    options = dataclasses.fields(settings_class("serve"))
    for flag, rule in RULES.items():
        if rule.is_refused or rule.harmless:
            with pytest.raises(StartupError, match=rf"^{flag} .*not supported: .*\. \S.*\.$"):
                translate(["serve", "m", flag, "other"], options)
        if not rule.is_refused:
            values = rule.harmless[:1] or {"nothing": (), "one": ("1",), "several": ("1", "2")}[rule.takes]
            kept, notices = translate(["serve", "m", flag, *values], options)
            assert (kept, notices) == (["serve", "m"], [f"Ignoring {flag}: {rule.topic.reason}"])


def test_another_service_s_flag_is_not_taken_for_a_slip():
    with pytest.raises(StartupError, match="--max-num-seqs is a flag of `fourstroke serve`, but not of this"):
        read_settings(["gateway", "--max-num-seqs", "4"], {})


def test_serve_s_children_read_the_same_settings():
    line = """serve m --api-keys-file k.toml --ssl-certfile c.pem --ssl-keyfile k.pem --hf-token
        --otlp-traces-endpoint http://127.0.0.1:1 --enable-force-include-usage --no-enable-request-id-headers
        --hf-overrides.index_topk 4 --tokenizer t --download-dir d --generation-config vllm -tp 2 -n 2"""
    environment = {}
    given = read_settings(line.split(), environment).settings
    assert given.enable_force_include_usage and not given.enable_request_id_headers
    for service in ("gateway", "scheduler", "worker", "detok"):
        _, settings, notices = read_settings([service], dict(environment))
        assert notices == [] and vars(settings).items() <= vars(given).items()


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
    assert [flag for flag in ALIASES if f"`{flag}`" not in page] == []
    rows = re.findall(r"^\| (`--.*?) \|", page.partition("## Ignored")[2], re.MULTILINE)
    ignored, refused = (
        {flag for row in rows if row in part for flag in re.findall(r"`(--[\w-]+)`", row)}
        for part in page.partition("## Ignored")[2].split("## Refused")
    )
    assert ignored and not any(RULES[flag].is_refused for flag in ignored)
    assert refused and all(RULES[flag].is_refused for flag in refused)
