"""Checkpoints from a Hub that stalls, fails or changes, through the Hub's real client."""

import json

import pytest
from filelock import FileLock
from huggingface_hub import constants, hf_api

from fourstroke.common import hub as client
from fourstroke.common.checkpoint import WEIGHT_FILE, WEIGHT_INDEX, Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.common.settings import ModelSettings
from tests.support.hub import MODEL, MockHub

SHARDS = {"a.safetensors": b"first", "b.safetensors": b"second"}
INDEX = json.dumps({"weight_map": {name: name for name in SHARDS}}).encode()
FILES = {"config.json": b"{}", WEIGHT_INDEX: INDEX, "README.md": b"unwanted", **SHARDS}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with MockHub() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(client, "PAUSES", (0,))
        monkeypatch.setattr(client, "WEIGHT_PAUSES", (0, 0))
        hub.commit(FILES)
        yield hub


def opened(model=MODEL, **flags):
    return Checkpoint.open(ModelSettings(model=model, **flags))


def weights(**flags):
    return {path.name: path.read_bytes() for path in opened(**flags).weight_files()}


def test_only_what_is_needed_is_fetched_and_only_once(hub):
    opened()
    assert hub.downloads == [WEIGHT_INDEX, "config.json"]
    assert weights() == weights() == SHARDS
    assert sorted(hub.downloads[2:]) == list(SHARDS)


@pytest.mark.parametrize("status", [None, 503, 429, 403])
def test_a_cached_model_starts_without_the_hub(hub, monkeypatch, caplog, status):
    weights()
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    hub.status = status
    assert weights() == weights(revision=hub.head) == SHARDS
    assert "Using the cached copy" in caplog.text
    with pytest.raises(StartupError, match=f"someone/else.*: .*{status or 'timed out'}"):
        opened("someone/else")


def test_a_shard_is_tried_again(hub):
    hub.outages["b.safetensors"] = 2
    assert weights() == SHARDS


def test_a_long_outage_is_named_and_costs_no_whole_shard(hub):
    hub.outages["b.safetensors"] = 3
    with pytest.raises(StartupError, match=r"did not supply the weights of someone/model: .*503"):
        weights()
    assert weights() == SHARDS
    assert hub.downloads.count("a.safetensors") == 1


def test_a_new_commit_does_not_hide_the_cached_weights(hub, monkeypatch):
    def offline_weights():
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            return weights()

    weights()
    newer = SHARDS | {"b.safetensors": b"retrained"}
    assert hub.commit(FILES | newer) == opened().folder.name
    assert offline_weights() == SHARDS
    assert weights() == offline_weights() == newer


def test_room_is_checked_before_any_weight_is_fetched(hub):
    hub.claimed_sizes["b.safetensors"] = 756 * 10**15
    with pytest.raises(StartupError, match=r"need 756,000,000\.0 GB more, and the disk of .* GB free"):
        weights()
    assert not SHARDS.keys() & hub.downloads


def test_partial_files_are_removed_unless_they_are_being_written(hub, tmp_path):
    repository = opened().folder.parents[1]
    left, written = (repository / f"blobs/{digest}.0a1b2c3d.incomplete" for digest in ("aa", "bb"))
    left.touch()
    written.touch()
    with FileLock(tmp_path / ".locks" / repository.name / "bb.lock"):
        weights()
    assert list(repository.glob("blobs/*.incomplete")) == [written]


def test_a_stale_index_is_ignored(hub):
    hub.commit({"config.json": b"{}", WEIGHT_INDEX: INDEX, WEIGHT_FILE: b"whole"})
    assert weights() == {WEIGHT_FILE: b"whole"}


def test_the_download_dir_holds_everything(hub, tmp_path, tmp_path_factory, monkeypatch):
    chosen = tmp_path_factory.mktemp("downloads") / "new"
    assert weights(download_dir=str(chosen)) == SHARDS
    assert list(tmp_path.iterdir()) == []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert {path.parents[3] for path in opened(download_dir=str(chosen)).weight_files()} == {chosen}


@pytest.mark.parametrize(("given", "sent"), [("hf_given", "hf_given"), (True, "hf_stored")])
def test_the_token_goes_with_every_request_and_nowhere_else(hub, monkeypatch, caplog, given, sent):
    seen, handler = set(), hub.RequestHandlerClass
    monkeypatch.setattr(handler, "log_message", lambda self, *_: seen.add(self.headers["Authorization"]))
    monkeypatch.setenv("HF_TOKEN", "hf_stored")
    caplog.set_level("DEBUG")
    hub.outages["b.safetensors"] = 1
    assert weights(hf_token=given) == SHARDS and seen == {f"Bearer {sent}"}
    assert sent not in caplog.text + repr(opened(hf_token=given)) + repr(ModelSettings(hf_token=given))


def test_a_bare_token_flag_needs_a_stored_token(hub, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "none"))
    with pytest.raises(StartupError, match="--hf-token has no value, and none is stored"):
        opened(hf_token=True)


def test_a_tokenizer_has_its_own_revision_and_needs_no_config(hub, tmp_path, monkeypatch):
    def tokenizer(*model, **flags):
        return opened(*model, **flags).read_json("tokenizer.json")

    old = hub.commit({"tokenizer.json": b'{"age": "old"}'})
    hub.commit(FILES | {"tokenizer.json": b'{"age": "new"}'})
    (tmp_path / "config.json").write_text("{}")
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert tokenizer(str(tmp_path), tokenizer=MODEL) == tokenizer() == {"age": "new"}
        assert tokenizer(tokenizer_revision=old) == {"age": "old"}
    assert not SHARDS.keys() & hub.downloads


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"model": "someone/else"}, "is neither a folder nor a model"),
        ({"model": "not/a/name"}, "is neither a folder nor a model"),
        ({"revision": "v9"}, "has no revision v9"),
        ({"tokenizer": "someone/else"}, "The tokenizer someone/else is neither"),
        ({"tokenizer": "./missing"}, "The tokenizer ./missing is not a folder"),
        ({"tokenizer": "/", "tokenizer_revision": "v1"}, "--tokenizer-revision needs a tokenizer on the"),
    ],
)
def test_refusals_are_named(hub, flags, words):
    with pytest.raises(StartupError, match=words):
        opened(**flags)
