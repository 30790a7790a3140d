import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.server import running_server
from tests.support.streams import Stream, results, sixteen_bodies


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=2)


@pytest.fixture(scope="package")
def bodies():
    return sixteen_bodies(300)


@pytest.fixture(scope="package")
def undisturbed(folder, bodies):
    with running_server(folder, "--num-gpu-blocks-override", 2048) as server:
        answers = results([Stream(server.url, body) for body in bodies])
    assert len(answers[0][0, "arguments"]) > 300 and answers[0][0, "finish"] in ("tool_calls", "stop")
    assert len(answers[2][0, "content"]) == 20 and answers[2][0, "finish"] == "stop"
    assert answers[3][0, "reasoning"] != answers[3][1, "reasoning"]
    return answers
