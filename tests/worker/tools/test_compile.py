"""`fourstroke kernels` at GLM-5.2's shapes. It runs in a process of its own, outside the interpreter."""

import re
import subprocess
import sys
from typing import NamedTuple

import pytest

from fourstroke.cli.kernels import KernelsSettings, run
from fourstroke.common.errors import StartupError
from fourstroke.worker.config.families import FAMILIES, KIB
from tests.worker.kernels.triton.glm import FP8, INT4, NVFP4, compressed, write_config

FIVE = ["sm80", "sm89", "sm90", "sm100", "sm120"]
PRODUCTS = (
    "matmul",
    "project_down",
    "merge_values",
    "score_history",
    "absorbed_attention",
    "expanded_attention",
)
TENSOR_CORES = {"sm90": "wgmma", "sm100": "tcgen05"}


class Line(NamedTuple):
    name: str
    variant: str
    shared_kib: float
    spill_bytes: int
    instruction: str


def kernels(folder, *flags):
    command = [sys.executable, "-m", "fourstroke", "kernels", folder, *flags]
    return subprocess.run(command, capture_output=True, text=True)


def report(folder, arch, *flags):
    done = kernels(folder, "--arch", arch, *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = []
    for text in done.stdout.strip().splitlines()[2:]:
        name, *variant, shared, _, spill, instruction = text.split()
        lines.append(Line(name, " ".join(variant), float(shared), int(spill), instruction))
    return lines


def assert_fit(lines, arch):
    assert lines
    for line in lines:
        assert line.shared_kib <= FAMILIES[arch].shared_bytes / KIB, line
        if line.name in PRODUCTS:
            assert TENSOR_CORES.get(arch, "mma.sync") in line.instruction, line
        if (arch == "sm90" and line.name != "expanded_attention") or (
            arch == "sm80" and "16x64" in line.variant
        ):
            assert line.spill_bytes == 0, line


@pytest.mark.slow
@pytest.mark.parametrize("arch", FIVE)
def test_every_kernel_of_the_fp8_model_fits(tmp_path, arch):
    lines = report(write_config(tmp_path, **FP8), arch, "--kv-cache-dtype", "fp8")
    assert_fit(lines, arch)
    assert {*PRODUCTS, "rms_norm", "write_caches", "select_best", "route", "sample_tokens"} <= {
        line.name for line in lines
    }
    assert any("w8a8" in line.variant for line in lines) == (arch != "sm80")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "config"),
    [
        ("sm90", NVFP4),
        ("sm100", NVFP4),
        ("sm80", compressed({"re:.*[.]experts": INT4 | {"symmetric": False}})),
    ],
    ids=["sm90", "sm100", "sm80"],
)
def test_packed_experts_decode_from_registers(tmp_path, arch, config):
    """Widened weights that passed through shared memory would need more of it than the pipeline's buffers."""
    folder = write_config(tmp_path, num_hidden_layers=4, **config)
    flags = (
        "-tp",
        "8",
        "--max-num-batched-tokens",
        "2",
        "--max-num-seqs",
        "2",
        "--only",
        "matmul,project_down",
    )
    lines = [line for line in report(folder, arch, *flags) if re.search(r"\b(fp|int)4\b", line.variant)]
    assert all(line.instruction != "-" for line in lines)
    assert [(line.name, line.spill_bytes) for line in lines] == [("matmul", 0)] * 2 + [
        ("project_down", 0)
    ] * 2
    tile = FAMILIES[arch].packed_tiles.few_experts.up
    tokens, weights = tile.rows * tile.depth_bytes, tile.columns * tile.depth_bytes // 2 * 9 // 16
    buffers = tile.stages * tokens + (tile.stages - 1) * weights
    assert max(line.shared_kib for line in lines) <= buffers / KIB + 1


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "heads"), [("sm90", 8), ("sm90", 64), ("sm100", 64), ("sm89", 8)])
def test_attention_over_the_plain_cache_fits(tmp_path, arch, heads):
    folder = write_config(tmp_path, num_hidden_layers=1, num_attention_heads=heads)
    assert_fit(report(folder, arch, "--only", "absorbed_attention"), arch)


def test_a_kernel_that_cannot_run_fails_the_command(tmp_path):
    folder = write_config(tmp_path, num_hidden_layers=1, index_head_dim=1024)
    flags = ["--max-num-batched-tokens", "1", "--enforce-eager"]
    done = kernels(folder, "--arch", "sm120", "--only", "score_history", *flags)
    assert done.returncode != 0
    assert "score_history (tile 128x1) on sm120: it needs" in done.stderr
    assert "of 99 KiB of shared memory" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, "Name a model"),
        ({"model": "x", "arch": ("sm75",)}, "--arch cannot be 'sm75': expected some of sm80"),
    ],
)
def test_bad_flags_are_named(flags, message):
    with pytest.raises(StartupError, match=message):
        run(KernelsSettings(**flags))


@pytest.mark.slow
def test_the_router_that_returns_its_choices_fits(tmp_path):
    flags = "--enable-return-routed-experts", "--only", "route"
    assert_fit(report(write_config(tmp_path, **FP8), "sm90", *flags), "sm90")
