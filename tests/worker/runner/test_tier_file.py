import os
import stat

import pytest

from fourstroke.common.errors import StartupError
from fourstroke.worker.config.memory import GIB
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.runner.tier_file import TierFile


def claim(folder, size=0.001, beside=0, **flags):
    return TierFile.claim(
        WorkerSettings(kv_offloading_size=size, kv_offloading_path=str(folder), **flags), beside
    )


def test_each_living_worker_has_a_private_file_and_a_successor_finds_it(tmp_path):
    first, second, elsewhere = claim(tmp_path), claim(tmp_path), claim(tmp_path, worker_listen="unix:other")
    assert len({int(each.map()[0]) for each in (first, second, elsewhere)} - {0}) == 3
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o600] * 3
    second.map()[5] = 55
    name = int(second.map()[0])
    os.close(second._descriptor)
    memory = claim(tmp_path, size=0.002).map()
    assert (memory[0], memory[5], len(memory)) == (name, 55, int(0.002 * GIB) // 8)


@pytest.mark.parametrize("flags", [{"size": 100_000}, {"beside": 100_000 * GIB}])
def test_a_size_that_the_machine_cannot_give_is_refused_with_the_figures(tmp_path, flags):
    with pytest.raises(StartupError, match=r"size [\d.]+: .* room for [\d,.]+ GiB, and of the [\d,.]+ GiB"):
        claim(tmp_path, **flags)
    assert not any(path.stat().st_size for path in tmp_path.iterdir())


def test_no_file_of_the_user_s_is_ever_overwritten(tmp_path):
    os.close(claim(tmp_path)._descriptor)
    [path] = tmp_path.iterdir()
    (precious := tmp_path / "precious").write_text("Keep me.")
    path.unlink()
    path.symlink_to(precious)
    for place in (tmp_path, precious, tmp_path / "missing"):
        with pytest.raises(StartupError, match="--kv-offloading-path"):
            claim(place)
    assert precious.read_text() == "Keep me."


def test_another_user_s_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda own=os.getuid(): own + 1)  # noqa: B008
    with pytest.raises(StartupError, match="belongs to another user"):
        claim(tmp_path)
