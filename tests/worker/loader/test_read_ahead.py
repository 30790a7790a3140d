"""Threads read what comes next, within their budget, and change nothing that the model sees."""

import os
import threading
from contextlib import closing

import pytest

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.worker.config.model import read_glm_config
from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.config.tensors import glm_tensors
from fourstroke.worker.loader.checkpoint_weights import open_weights
from fourstroke.worker.loader.read_ahead import ReadAhead
from fourstroke.worker.loader.safetensors_file import SafetensorsFile
from tests.support.checkpoints import write_checkpoint
from tests.worker.driver import Driver


def test_reads_run_side_by_side_up_to_the_budget():
    together, loaded = threading.Barrier(4, timeout=60), []

    def load(name):
        loaded.append(name)
        together.wait()
        return name.upper()

    with closing(ReadAhead(load, dict.fromkeys("abcdefgh", 10), budget=35)) as ahead:
        assert ahead.take("a") == "A"
    assert sorted(loaded) == list("abcd")


def test_any_order_reads_each_once_and_fails_only_when_asked():
    loaded = []

    def load(name):
        loaded.append(name)
        if name == "c":
            raise ValueError(name)
        return name

    with closing(ReadAhead(load, dict.fromkeys("abcdefg", 10) | {"b": 99}, budget=30)) as ahead:
        assert [ahead.take(name) for name in "gadbfe"] == list("gadbfe")
        with pytest.raises(ValueError, match="c"):
            ahead.take("c")
    assert sorted(loaded) == list("abcdefg")


def test_a_models_tensors_are_read_by_other_threads_than_its_own(tmp_path, monkeypatch):
    read, readers = SafetensorsFile.read, {}

    def noted(file, name, cut=None):
        readers.setdefault(name, set()).add(threading.current_thread())
        return read(file, name, cut)

    monkeypatch.setattr(SafetensorsFile, "read", noted)
    Driver(write_checkpoint(tmp_path, num_hidden_layers=2), attention_backend="reference")
    unaided = [name for name, threads in readers.items() if threads == {threading.current_thread()}]
    assert unaided == ["model.embed_tokens.weight"]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("read-ahead")]


def test_a_file_that_shrinks_while_it_loads_is_named(tmp_path):
    checkpoint = Checkpoint("test", write_checkpoint(tmp_path, num_hidden_layers=1))
    config, [path] = read_glm_config(checkpoint.config), checkpoint.weight_files()
    with open_weights([path], ShardSpec(config), glm_tensors(config)) as weights:
        os.truncate(path, 100)
        with pytest.raises(StartupError, match=r"Cannot read lm_head.weight from .*has become shorter"):
            weights.matrix("lm_head")
