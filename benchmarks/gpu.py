"""`make test-gpu`: test the Triton kernels on this GPU, then time them at GLM-5.2's shapes.

Needs only torch, triton, numpy and pytest. Each time is set against the card's own measured bandwidth or
BF16 matmul peak, and against the torch reference.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.gpu_cases import PLAIN, Case, Run, Sizes, all_cases
from fourstroke.common.errors import StartupError
from fourstroke.worker.config.backend import Backend, Workload, choose_backend
from fourstroke.worker.kernels.loading import load_kernels
from fourstroke.worker.kernels.reference import ReferenceKernels
from tests.worker.kernels.triton.glm import GLM

ROOT = Path(__file__).parent.parent
TEST_SECONDS, TOTAL_SECONDS = 300, 450
SCORE_BUDGET = 512 << 20
# Compiling takes most of the time and uses one core, so the tests run as several processes.
TEST_GROUPS = [
    *(
        [f"tests/worker/kernels/test_{name}.py", "-k", f"triton and {'not ' * other}float32"]
        for name in ("attention", "layers")
        for other in (False, True)
    ),
    ["tests/worker/kernels/test_sampling.py", "-k", "triton"],
    *(
        [f"tests/worker/kernels/triton/test_{name}.py"]
        for name in ("fp8", "experts", "fusions", "limits", "topk")
    ),
    ["tests/worker/device/test_device.py"],
    *(
        ["tests/worker/kernels/triton/test_routes.py", "-k", chosen]
        for chosen in ("size_of_glm", "not size_of_glm")
    ),
]
# These need the package with its `dev` extra.
INSTALLED_GROUPS = [
    ["tests/worker/kernels/test_grouped.py", "-k", "triton"],
    ["tests/worker/kernels/triton/test_chained.py"],
    ["tests/worker/kernels/triton/test_packed.py"],
    ["tests/worker/runner/test_offloader.py"],
    ["tests/worker/runner/gpu/test_runner.py"],
    ["tests/worker/runner/spec_decode/test_speculation.py", "-k", "replayed"],
]

Clock = Callable[[Run], float]


class Peaks(NamedTuple):
    bytes: float  # per second
    operations: float


def run_tests(group: list[str]) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *group]
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=TEST_SECONDS)
    except subprocess.TimeoutExpired:
        print(f"{' '.join(group)}: not finished in {TEST_SECONDS} s; a second run reuses what was compiled")
        return False
    passed, output = done.returncode == 0, (done.stdout + done.stderr).strip()
    print(f"{' '.join(group)}: {done.stdout.strip().splitlines()[-1] if passed else output}", flush=True)
    return passed


def gpu_seconds(run: Run) -> float:
    """The median time on the device, with the L2 cache emptied before each run."""
    from triton.testing import do_bench

    return float(do_bench(run, warmup=10, rep=50, return_mode="median")) / 1000


def measure_peaks(clock: Clock, side: int) -> Peaks:
    source, square = torch.empty(16 * side * side, dtype=torch.uint8), torch.randn(side, side).bfloat16()
    target = torch.empty_like(source)
    copy, product = clock(lambda: target.copy_(source)), clock(lambda: square @ square)
    return Peaks(2 * len(source) / copy, 2 * side**3 / product)


def time_cases(cases: Iterable[Case], backend: Backend, clock: Clock, peaks: Peaks) -> Iterator[str]:
    yield f"{'':<40}{'microseconds':>13}{'of peak':>9}{'':<11}{'reference':>11}{'speed-up':>10}"
    for case in cases:
        kernels = load_kernels(backend, case.formats, SCORE_BUDGET)
        with kernels.router.overruled(case.expand):
            run = case.prepare(kernels)
            own = clock(kernels.gpu.capture([run])[0])
        del run
        reference = clock(case.prepare(ReferenceKernels(case.formats, SCORE_BUDGET)))
        share = (case.bytes / peaks.bytes + case.operations / peaks.operations) / own
        bound = "bandwidth" if case.bytes else "matmul"
        figures = f"{own * 1e6:>13,.1f}{share:>9.0%} {bound:<10}{reference * 1e6:>11,.0f}"
        yield f"{case.name:<40}{figures}{reference / own:>10.1f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-tests", action="store_true", help="only time the kernels")
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="time only the cases with this in their name"
    )
    arguments, deadline = parser.parse_args(), time.monotonic() + TOTAL_SECONDS
    try:
        backend = choose_backend("triton", Workload(PLAIN, GLM.attention.heads))
    except StartupError as error:
        sys.exit(f"This needs a GPU. {error}")
    if backend.gpu is None:
        sys.exit("This needs a GPU: unset TRITON_INTERPRET.")
    if not (cases := [case for case in all_cases(GLM, Sizes()) if arguments.only in case.name]):
        sys.exit(f"No case has {arguments.only!r} in its name.")
    print(f"{backend.gpu.name}, {backend}, torch {torch.__version__}")
    installed = any(metadata.distributions(name="fourstroke"))
    groups = [*TEST_GROUPS, *INSTALLED_GROUPS] if installed else TEST_GROUPS
    with ThreadPoolExecutor(len(groups)) as pool:
        passed = all(list(pool.map(run_tests, [] if arguments.no_tests else groups)))

    with torch.device("cuda"), torch.inference_mode():
        peaks = measure_peaks(gpu_seconds, 8192)
        print(f"\nMeasured: {peaks.bytes / 1e9:,.0f} GB/s, {peaks.operations / 1e12:,.0f} TFLOP/s in BF16")
        for done, line in enumerate(time_cases(cases, backend, gpu_seconds, peaks)):
            print(line, flush=True)
            if time.monotonic() > deadline and done < len(cases):
                sys.exit(f"Out of time with {len(cases) - done} cases left; run again with --no-tests.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
