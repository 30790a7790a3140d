"""`fourstroke bench`: a load client for any OpenAI-compatible server."""

import json
from pathlib import Path

from fourstroke.cli.bench.load import measure
from fourstroke.cli.bench.report import table
from fourstroke.cli.bench.settings import BenchSettings
from fourstroke.common.errors import StartupError

__all__ = ["BenchSettings", "measure", "run"]


def run(settings: BenchSettings) -> None:
    results = measure(settings)
    as_json = json.dumps(results, indent=2)
    print(as_json if settings.output_json == "-" else table(results))
    if settings.output_json not in (None, "-"):
        try:
            Path(str(settings.output_json)).write_text(as_json + "\n")
        except OSError as error:
            raise StartupError(f"Cannot write {settings.output_json}: {error.strerror}.") from None
    if failed := [result["workload"] for result in results if not result["ok"]]:
        raise StartupError(f"Not every workload finished: {', '.join(failed)} failed.")
