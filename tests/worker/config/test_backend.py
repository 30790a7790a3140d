"""Which kernels a machine gets, and what it is told about the others."""

import logging
import subprocess
import sys
from dataclasses import replace

import pytest

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.worker.config import probe
from fourstroke.worker.config.backend import Backend, Workload, choose_backend
from fourstroke.worker.config.engine import make_engine_config
from fourstroke.worker.config.families import KIB
from fourstroke.worker.config.formats import Formats
from fourstroke.worker.config.settings import WorkerSettings
from tests.worker.kernels.triton.glm import FP8, write_config

USUAL = Workload(Formats("bfloat16", False, 16), heads=64)
CARDS = {
    "T4": (75, 64),
    "A100": (80, 163),
    "A10": (86, 99),
    "L40S": (89, 99),
    "H100": (90, 227),
    "B200": (100, 227),
    "B300": (103, 227),
    "RTX 5090": (120, 99),
}


@pytest.fixture
def plug_in(monkeypatch, caplog):
    def plug(name):
        capability, shared_kib = CARDS[name]
        monkeypatch.setattr(probe, "has_driver", lambda: True)
        monkeypatch.setattr(
            probe, "find_gpu", lambda: probe.Gpu(name, capability, shared_kib * KIB, 100, 80 << 30)
        )

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(probe, "has_driver", lambda: False)
    caplog.set_level(logging.INFO, "fourstroke")
    return plug


@pytest.mark.parametrize(
    ("card", "family"),
    [
        ("A100", "sm80"),
        ("A10", "sm86"),
        ("L40S", "sm89"),
        ("H100", "sm90"),
        ("B200", "sm100"),
        ("B300", "sm100"),
        ("RTX 5090", "sm120"),
    ],
)
def test_a_gpu_is_used_by_default(plug_in, card, family):
    plug_in(card)
    backend = choose_backend("auto", USUAL)
    assert (backend.name, backend.family.name, backend.gpu.name) == ("triton", family, card)


def test_each_refusal_is_logged(plug_in, caplog):
    plug_in("A10")
    choose_backend("auto", USUAL)
    assert "sm89 tiles: it needs compute capability 8.9, and the A10 has 8.6" in caplog.text
    assert "sm80 tiles: it needs 163 KiB of shared memory, and the A10 has 99" in caplog.text


def test_an_old_gpu_is_passed_over_with_a_warning_and_cannot_be_forced(plug_in, caplog):
    plug_in("T4")
    assert choose_backend("auto", USUAL).name == "cpu"
    assert {record.levelname for record in caplog.records} == {"WARNING"}
    with pytest.raises(StartupError, match=r"compute capability 8\.0, and the T4 has 7\.5"):
        choose_backend("triton", USUAL)


def test_without_a_gpu_triton_runs_only_when_forced_into_the_interpreter(plug_in, monkeypatch):
    assert choose_backend("auto", USUAL).name == "cpu"
    with pytest.raises(StartupError, match=r"no NVIDIA driver \(TRITON_INTERPRET=1"):
        choose_backend("triton", USUAL)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert choose_backend("auto", USUAL).name == "cpu"
    assert choose_backend("triton", USUAL).gpu is None


def test_a_driver_is_not_enough(plug_in, monkeypatch):
    monkeypatch.setattr(probe, "has_driver", lambda: True)
    monkeypatch.setattr("torch.version.cuda", None)
    with pytest.raises(StartupError, match="was built without CUDA"):
        choose_backend("triton", USUAL)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(StartupError, match=r"too old for CUDA 13\.0"):
        choose_backend("triton", USUAL)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(StartupError, match="needs a C compiler"):
        choose_backend("triton", USUAL)


@pytest.mark.parametrize(
    ("wanted", "workload", "reason"),
    [
        ("cpu", replace(USUAL, formats=Formats("float16", False, 16)), "bfloat16 and float32, not float16"),
        (
            "triton",
            replace(USUAL, formats=Formats("bfloat16", False, 8)),
            "blocks of 16 to 128 tokens, not 8",
        ),
        ("triton", replace(USUAL, heads=70_000), "65535 heads on a rank"),
    ],
)
def test_a_forced_backend_gives_its_reasons(plug_in, wanted, workload, reason):
    plug_in("H100")
    with pytest.raises(StartupError, match=reason):
        choose_backend(wanted, workload)


def test_weights_that_exceed_the_gpu_are_refused_from_the_config(plug_in, tmp_path):
    plug_in("H100")
    with pytest.raises(StartupError, match=r"weights need 69\d\.\d GiB, .* 72\.0 of the H100's 80\.0 GiB"):
        make_engine_config(Checkpoint("glm", write_config(tmp_path, **FP8)), WorkerSettings())


@pytest.mark.skipif(probe.has_driver(), reason="with a driver, torch is asked about the GPU")
def test_choosing_imports_no_torch():
    script = (
        "import sys; from fourstroke.worker.config.backend import *;"
        "choose_backend('auto', Workload(Formats('bfloat16', False, 16), 1));"
        "sys.exit('torch' in sys.modules or 'triton' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, env={"PYTHONPATH": ":".join(sys.path)})


def test_a_candidate_is_held_to_what_it_declares():
    modest = Backend("modest", "", fp8_latents=False, context_parallel=False)
    demanding = replace(USUAL, formats=replace(USUAL.formats, fp8_latents=True), context_ranks=2)
    assert list(modest.objections(USUAL)) == []
    assert list(modest.objections(demanding)) == ["it has no FP8 cache", "it has no context parallelism"]
