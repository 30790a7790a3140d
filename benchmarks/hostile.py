"""What each hostile request costs: the most that any service grows, and another stream's longest gap.

python -m benchmarks.hostile [NAME ...]

The model is tiny, behind GLM-5.2's tokenizer. Each request meets services that earlier ones have grown.
"""

import argparse
import multiprocessing
import tempfile
import time
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

from tests.support.hostile import COMPLETIONS, MB
from tests.support.siege import EVERY_KIND, besiege, besieged_server
from tests.support.streams import CLIENT

SETTLE_SECONDS = 0.3


def read_streams(url: str, longest: "Synchronized[float]") -> None:
    """In a process of its own, since writing a hostile body would hold up a thread."""
    body = {"prompt": "Go", "max_tokens": 2000, "ignore_eos": True, "stream": True, "temperature": 0}
    while True:
        last = time.monotonic()
        with CLIENT.stream("POST", url + COMPLETIONS, json=body) as reply:
            for data in reply.raise_for_status().iter_raw():
                if b"data:" in data:
                    longest.value, last = max(longest.value, time.monotonic() - last), time.monotonic()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(EVERY_KIND))
    names, longest = parser.parse_args().names, multiprocessing.Value("d", 0)
    with tempfile.TemporaryDirectory() as folder, besieged_server(Path(folder)) as server:
        reader = multiprocessing.Process(target=read_streams, args=(server.url, longest), daemon=True)
        reader.start()
        print("| Request | Status | Seconds | Growth, MB | In | Longest gap, s |\n|---|---|---|---|---|---|")
        for name in names:
            request = EVERY_KIND[name]()
            longest.value, started = 0, time.monotonic()
            [status], growth = besiege(server, [request], cap=8000 * MB)
            seconds, service = time.monotonic() - started, max(growth, key=growth.__getitem__)
            time.sleep(SETTLE_SECONDS)
            cells = name, status, f"{seconds:.1f}", growth[service] // MB, service, f"{longest.value:.2f}"
            print("|", " | ".join(map(str, cells)), "|", flush=True)
        assert reader.is_alive(), "The other stream broke off."
        reader.kill()


if __name__ == "__main__":
    main()
