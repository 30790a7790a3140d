"""Slips in a command line or an environment that would leave a server open, or serve the wrong model."""

import dataclasses
import shlex

import pytest

from fourstroke.cli.main import COMMANDS, read_settings, settings_class
from fourstroke.common.errors import StartupError
from fourstroke.common.rpc.link import read_pem
from fourstroke.common.settings import flag_name, is_list, switch, variable_name

SECRET = "hunter2"
OPTIONS = [(command, field) for command in COMMANDS for field in dataclasses.fields(settings_class(command))]
WITH_A_KEY = [command for command, field in OPTIONS if field.name == "api_key"]
WITH_A_MODEL = [command for command, field in OPTIONS if field.name == "model"]


def read(line, **environment):
    return read_settings(shlex.split(line), environment)


def refusal(line, **environment):
    with pytest.raises(StartupError) as error:
        read(line, **environment)
    assert SECRET not in str(error.value)
    return str(error.value)


@pytest.mark.parametrize("command", WITH_A_KEY)
def test_vllm_s_variable_holds_one_key_and_gives_way_to_ours(command):
    assert read(command, VLLM_API_KEY="a,b").settings.api_key == ("a,b",)
    assert read(command, VLLM_API_KEY="a", FOURSTROKE_API_KEY="").settings.api_key == ("a",)
    for line, own in ((f"{command} --api-key b", {}), (command, {"FOURSTROKE_API_KEY": "b"})):
        _, settings, [notice] = read(line, VLLM_API_KEY=SECRET, **own)
        assert settings.api_key == ("b",) and "VLLM_API_KEY" in notice and SECRET not in notice
    assert "VLLM_API_KEY is set but empty" in refusal(command, VLLM_API_KEY=" ")


@pytest.mark.parametrize("keys", [["a,b"], ["a,b", "c"], ['["a"]'], ["[a", 'b"\\'], ["é", ","], ["12"]])
def test_keys_on_the_command_line_reach_serve_s_children_whole(keys):
    environment = {}
    assert read_settings(["serve", "m", "--api-key", *keys], environment).settings.api_key == tuple(keys)
    assert read_settings(["gateway"], environment).settings.api_key == tuple(keys)


@pytest.mark.parametrize(
    ("text", "keys"), [("a, b", ("a", "b")), ("a\n", ("a",)), ('["a,b", "c"]', ("a,b", "c")), ("12", ("12",))]
)
def test_our_variable_holds_a_list_of_keys(text, keys):
    settings = read("gateway", FOURSTROKE_API_KEY=text).settings
    assert settings.api_key == keys and "api_key=" not in repr(settings)


@pytest.mark.parametrize("text", [",", f"{SECRET},", f",{SECRET}", "[]", f'["{SECRET}", ""]'])
def test_no_key_in_a_list_may_be_empty(text):
    assert "none is empty" in refusal("serve", FOURSTROKE_API_KEY=text)
    assert "--api-key is empty" in refusal(f"serve --api-key {SECRET} ''")


@pytest.mark.parametrize("command", COMMANDS)
def test_no_flag_may_be_empty_whatever_its_variable_holds(command):
    for field in dataclasses.fields(settings_class(command)):
        if field.metadata["parse"] is not switch:
            flag, variable = flag_name(field.name), {variable_name(field.name): SECRET}
            assert f"{flag} is empty" in refusal(f"{command} {flag} ''", **variable)


def test_an_empty_variable_is_unset_unless_it_guards_something():
    guards = {"api_key", "rpc_secret", "rpc_tls_cert", "rpc_tls_key", "rpc_tls_ca"}
    guards |= {"rpc_secret_file", "redis_password_file", "api_keys_file", "ssl_certfile", "ssl_keyfile"}
    for field in dataclasses.fields(settings_class("serve")):
        empty = {variable_name(field.name): ""}
        if field.name in guards:
            assert refusal("serve", **empty).startswith(f"{variable_name(field.name)} is set but empty")
        else:
            assert read("serve", **empty).settings == read("serve").settings


@pytest.mark.parametrize(
    "name",
    [
        *(
            f"FOURSTROKE_{end}"
            for end in ("APIKEY", "API_KEYS", "API_KYE", "KEY", "API_TOKEN", "API_KEY_FILE")
        ),
        *(f"FOURSTROKE_{end}" for end in ("RPC_SECERT", "SECRET", "REDIS_PASSWORD", "TOKEN", "_API_KEY")),
        *("VLLM_APIKEY", "VLLM_API_KEYS", "VLLM_AUTH_TOKEN", "vllm_api_key", "fourstroke_api_key"),
        *(f"FOURSTROKE_{end}" for end in ("APIKEYSFILE", "SSL_CERT", "SSL_CERT_FILE", "TLS_CERT", "HFTOKEN")),
        *("VLLM_SSL_CERTFILE", "VLLM_SSL_KEYFILE"),
        *("FOURSTOKE_API_KEY", "FOUR_STROKE_API_KEY", "FOURSTROKE-API-KEY"),
    ],
)
def test_a_misspelt_secret_stops_the_start(name):
    for command in ("serve", "gateway", "scheduler", "worker", "detok"):
        assert refusal(command, **{name: SECRET}).startswith(f"{name} looks like a secret")


@pytest.mark.parametrize(
    ("name", "meant"),
    [("API_KEY_FILE", "API_KEYS_FILE"), ("SSL_KEY_FILE", "SSL_KEYFILE"), ("APIKEY", "API_KEY")],
)
def test_the_secret_that_was_meant_is_named(name, meant):
    assert refusal("serve", **{f"FOURSTROKE_{name}": SECRET}).endswith(f"mean FOURSTROKE_{meant}?")


def test_other_unread_variables_are_named_once_and_without_their_values():
    named = [
        "FOURSTROKE_MAX_NUM_SEQ",
        "FOURSTROKE_MAX_TOKENS",
        "VLLM_MAX_TOKENS_PER_EXPERT_FP4_MOE",
        "VLLM_PORT",
    ]
    silent = ["FOURSTROKE_CACHE_DIR", "HF_TOKEN", "LLM_API_KEY", "OPENAI_API_KEY", "FOURSTROKE_RPC_SECRET"]
    environment = dict.fromkeys(named + silent, SECRET)
    notices = read_settings(["serve"], environment).notices
    assert [notice.split()[1] for notice in notices] == [f"{name}:" for name in named]
    assert notices[0].endswith("did you mean FOURSTROKE_MAX_NUM_SEQS?") and SECRET not in "".join(notices)
    assert read_settings(["worker"], environment).notices == []
    assert read("scheduler", FOURSTROKE_API_KEY="k", VLLM_API_KEY="k", FOURSTROKE_MODEL="m").notices == []


@pytest.mark.parametrize("command", WITH_A_MODEL)
@pytest.mark.parametrize("model", ["/models/glm", "./glm", "~/glm", "zai-org/GLM-5.2-FP8", "here"])
def test_no_list_swallows_the_model(command, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    (tmp_path / "here/config.json").touch()
    for flag in (flag_name(field.name) for name, field in OPTIONS if name == command and is_list(field)):
        for variables in ({}, {"FOURSTROKE_MODEL": "other"}):
            message = refusal(f"{command} {flag} {SECRET} {model} --log-level info", **variables)
            assert message.startswith(f"{flag} has swallowed")
            assert model in message or (flag == "--api-key" and model != "/models/glm")
        assert read(f"{command} {flag}={SECRET} {model}").settings.model == model


@pytest.mark.parametrize(
    "flag", ["--api-key", "--rpc-secret", "--served-model-name", "--chat-template", "--seed"]
)
def test_a_flag_whose_value_vanished_does_not_swallow_the_model(flag, tmp_path):
    (tmp_path / "config.json").touch()
    assert f"{flag} has swallowed '{tmp_path}'" in refusal(f"serve {flag} {tmp_path}")


@pytest.mark.parametrize(
    ("line", "variables", "words"),
    [
        ("serve '' --served-model-name chat", {}, "MODEL is empty"),
        ("worker ''", {"FOURSTROKE_MODEL": "m"}, "MODEL is empty"),
        ("serve --served-model-name chat", {"FOURSTROKE_MODEL": ""}, "FOURSTROKE_MODEL is empty"),
        ("serve --served-model-name glm-5.2", {}, "would be served as 'glm-5.2'"),
        ("gateway", {"FOURSTROKE_SERVED_MODEL_NAME": "GLM"}, "would be served as 'GLM'"),
        ("serve --revision zai-org/GLM-5.2", {}, "but no model"),
        ("serve a --model b", {}, "different models"),
        (f"serve m --api-key -{SECRET}", {}, "write --api-key=VALUE"),
        (f"serve m --api-key a -{SECRET}", {}, "write --api-key=VALUE"),
        (f"serve m --rpc-secret --{SECRET}", {}, "write --rpc-secret=VALUE"),
        (f"serve m --rpc-secret two {SECRET}", {}, "No flag takes 1 of these words"),
        (f"serve m --hf-token '{SECRET} x'", {}, "--hf-token (or FOURSTROKE_HF_TOKEN) cannot be used"),
        (f"serve m --hf-token -{SECRET}", {}, "write --hf-token=VALUE"),
        ("serve --hf-token zai-org/GLM-5.2", {}, "--hf-token has swallowed"),
        ("serve --cudagraph-capture-sizes 1 2 zai-org/GLM-5.2", {}, "has swallowed 'zai-org/GLM-5.2'"),
        (f"serve '--api-key {SECRET}'", {}, "--api-key and its value must be separate words"),
        (f"serve m --api-key {SECRET} --enable-lora", {}, "--enable-lora is not supported"),
    ],
)
def test_a_refusal_names_the_slip_and_no_secret(line, variables, words):
    assert words in refusal(line, **variables)


@pytest.mark.parametrize(
    ("line", "variables", "model"),
    [
        ("serve --api-key a b --served-model-name small tiny", {}, None),
        ("serve --api-key /k3Jq0Zx8vB2mN7/cT5yLwP9aR1sD4fG", {}, None),
        ("serve --api-key=a/b --chat-template templates/mine.jinja", {}, None),
        ("serve fourstroke-demo --served-model-name glm-5.2", {}, None),
        ("serve /models/glm --served-model-name glm zai-org/GLM-5.2", {}, "/models/glm"),
        ("serve --served-model-name zai-org/GLM-5.2", {"FOURSTROKE_MODEL": "/models/glm"}, "/models/glm"),
        ("serve --api-key a --port 8001 /models/glm", {}, "/models/glm"),
    ],
)
def test_what_is_no_slip_is_served(line, variables, model):
    assert read(line, **variables).settings.model == model


def test_a_private_key_given_in_place_of_its_path_is_not_quoted():
    with pytest.raises(
        StartupError, match=r"^The --rpc-tls flags take the path of a PEM file, not its text\.$"
    ):
        read_pem(f"-----BEGIN PRIVATE KEY-----\n{SECRET}")
