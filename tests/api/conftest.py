"""Four servers, each started when a test first needs it."""

import contextlib
from pathlib import Path

import pytest

from tests.api import models
from tests.support.chat_models import write_chat_model
from tests.support.server import running_server

pytest.register_assert_rewrite("tests.api.client")

from tests.api.client import Client  # noqa: E402

COMMON = ("--attention-backend", "reference", "--dtype", "float32", "--served-model-name", "served")


@contextlib.contextmanager
def serving(folder, *flags, key=None, env=None):
    env = {"OMP_NUM_THREADS": "1"} | (env or {})  # these models are too small to gain from threads
    with running_server(folder, *COMMON, *flags, env=env) as server, Client(server, folder, key) as client:
        yield client


@pytest.fixture(scope="package")
def toy(tmp_path_factory):
    """Random weights and one token per byte, with the faults of faults/sitecustomize.py lying in wait."""
    faults = {"PYTHONPATH": str(Path(__file__).with_name("faults"))}
    with serving(models.write_random(tmp_path_factory.mktemp("toy")), env=faults) as client:
        yield client


@pytest.fixture(scope="package")
def glm(tmp_path_factory):
    """Random weights behind GLM-5.2's own tokenizer, template and defaults."""
    with serving(write_chat_model(tmp_path_factory.mktemp("glm"), "glm-5.2")) as client:
        yield client


@pytest.fixture(params=["toy", "glm"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["toy", pytest.param("glm", marks=pytest.mark.slow)])
def mostly_toy(request):
    """For tests that write many tokens, each of which is costly in GLM's vocabulary."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="package")
def agent(tmp_path_factory):
    """Always reasons, remarks and calls a tool: see models.TURN."""
    with serving(models.write_agent(tmp_path_factory.mktemp("agent")), "--block-size", "16") as client:
        yield client


@pytest.fixture(scope="package")
def guarded(tmp_path_factory):
    """Runs one request at a time, behind keys and low limits."""
    flags = (
        *("--api-key", "first-key", "second-key", "--allowed-origins", '["https://app.example"]'),
        *("--max-num-seqs", "1", "--max-queued-requests", "4", "--keep-alive-interval", "0.01"),
        *("--max-num-batched-tokens", "32"),  # so that a prefill outlasts many keep-alive intervals
        *(
            "--max-body-bytes",
            "100000",
            "--max-reply-bytes",
            "2000000",
            "--no-store-responses",
            "--log-level",
            "debug",
        ),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "glm45"),
    )
    with serving(models.write_random(tmp_path_factory.mktemp("guarded")), *flags, key="first-key") as client:
        yield client


@pytest.fixture(scope="package")
def oracle(toy):
    from tests.support.oracle import Oracle  # transformers takes seconds to import

    return Oracle(toy.folder)
