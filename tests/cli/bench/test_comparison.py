"""The comparison with other servers, with a second fourstroke as the peer."""

import json
import shlex
import subprocess
import sys

import pytest

from benchmarks import peers
from benchmarks.chart import OURS
from tests.support.checkpoints import write_checkpoint
from tests.support.server import FOURSTROKE, clean_environment


def compare(*arguments):
    command = [sys.executable, "-m", peers.__name__, *map(str, arguments)]
    return subprocess.run(command, env=clean_environment(), capture_output=True, text=True)


def test_the_ratio_is_of_medians_and_over_the_best_peer():
    figures = {"single": {OURS: [90, 300, 120], "slow": [10, 10, 500], "fast": [40, 80, 60]}}
    row = "| `single` | 120 (90 to 300) | 10 (10 to 500) | 60 (40 to 80) | 2.00 |"
    assert peers.table(figures).splitlines()[-1] == row


@pytest.mark.slow
def test_results_gain_a_model_and_the_chart_shows_all(tmp_path):
    model = write_checkpoint(tmp_path / "tiny", vocab_size=32768, num_hidden_layers=1)
    results = tmp_path / "results.json"
    results.write_text(json.dumps({"earlier": {"batch": {OURS: [2], "other": [1]}}}))
    twin = "twin=" + shlex.join([*FOURSTROKE, "serve", str(model), "--port", "{port}"])

    done = compare(model, "--peer", twin, "--workload", "single", "--runs", 2, "--results", results)

    assert done.returncode == 0, done.stderr
    figures = json.loads(results.read_text())
    assert list(figures) == ["earlier", "tiny"]
    assert {name: len(rates) for name, rates in figures["tiny"]["single"].items()} == {OURS: 2, "twin": 2}
    assert peers.table(figures["tiny"]) in done.stdout
    chart = results.with_suffix(".svg").read_text()
    assert all(f">{label}<" in chart for label in ("earlier", "tiny", "twin", "other"))

    absent = compare(model, "--peer", "absent=no-such-server {port}", "--results", results)
    assert "Cannot run no-such-server" in absent.stderr and "Traceback" not in absent.stderr
    assert json.loads(results.read_text()) == figures
