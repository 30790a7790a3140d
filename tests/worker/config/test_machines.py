"""vLLM's flags for several machines, and the ranks that they give this one."""

import pytest

from fourstroke.cli.main import read_settings
from fourstroke.cli.serve.checks import check_machine
from fourstroke.common.errors import StartupError
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.distributed.launch import Seat


def settings_of(line):
    return read_settings(["serve", "m", *line.split()], {}).settings


@pytest.mark.parametrize(
    ("line", "ranks", "address"),
    [
        ("-tp 8 -pp 2 --nnodes 2 --node-rank 0 --master-addr first", range(8), "first:29501"),
        ("-tp 16 -n 2 -r 1 --headless --master-addr ::1 --master-port 9", range(8, 16), "[::1]:9"),
        ("-dp 4 -tp 2 -n 2 -r 1 -dpl 2 -dpr 2 -dpa first --headless", range(4, 8), "first:29501"),
        ("-dp 4 -tp 2 -dpl 1 -dpa first", range(2), "first:29550"),
        ("-dp 4 -tp 2 -dpl 3 -dpr 1 -dpa first -dpp 9 --headless", range(2, 8), "first:9"),
    ],
)
def test_the_ranks_of_this_machine(line, ranks, address):
    check_machine(settings := settings_of(line))
    parallel = ParallelConfig.of(settings)
    assert (parallel.machine_of(ranks[-1]), parallel.local_ranks) == (ranks, len(ranks))
    assert parallel.machine.address == address


@pytest.mark.parametrize("line", ["-tp 2 --nnodes 1 --master-addr first", "-dp 2 -dpl 2 -dpr 0 -dpa first"])
def test_a_lone_machine_meets_nobody(line):
    assert ParallelConfig.of(settings_of(line)).machine is None


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-tp 2 --node-rank 1", "--node-rank 1 must be below --nnodes 1"),
        ("-tp 8 --nnodes 3", "--nnodes 3 does not divide 8"),
        ("--nnodes 2", "--nnodes 2 does not divide 1"),
        ("-tp 2 -n 2 -r 1", "--node-rank 1 needs --headless"),
        ("-dp 2 -dpl 1 -dpr 1", "--data-parallel-start-rank 1 needs --headless"),
        ("-tp 2 -n 2 --headless", "--headless is for the machines after the first"),
        ("-dp 4 -n 2 -dpl 1", "--data-parallel-size-local 1 contradicts --nnodes 2"),
        ("-dp 4 -n 2 -r 1 -dpr 1 --headless", "--data-parallel-start-rank 1 contradicts"),
        ("-dp 4 -dpl 3 -dpr 2 --headless", "exceeds --data-parallel-size 4"),
        ("-dp 4 -dpr 2 --headless", "needs --data-parallel-size-local"),
        ("-dp 4 -dpl 0", "--data-parallel-size-local 0 .* `fourstroke gateway`"),
        ("-tp 2 -n 2 --master-addr a -dpa b", "--master-addr a and --data-parallel-address b differ"),
    ],
)
def test_flags_that_contradict_each_other(line, words):
    with pytest.raises(StartupError, match=words):
        check_machine(settings_of(line))


def test_torchrun_and_the_flags_cannot_both_place_the_ranks(monkeypatch):
    for name, value in {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(StartupError, match="torchrun has placed the ranks already"):
        Seat.take(ParallelConfig.of(settings_of("-tp 2 -n 2")))
