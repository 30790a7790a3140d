"""What the heaviest loads of stored responses cost a gateway, and those who wait for it meanwhile."""

import argparse

import redis

from tests.support.heavy_responses import CASES, measure
from tests.support.server import running_server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a checkpoint's folder; the demo model if absent")
    print("| Request | Status | Growth, MB | Longest stall, CPU s | Longest script in Redis, s |")
    print("|---|---|---|---|---|")
    with running_server(parser.parse_args().model, "--attention-backend", "reference") as server:
        store = redis.from_url(server.response_redis_url)
        for name, case in CASES.items():
            store.flushall()
            store.slowlog_reset()
            status, growth, stall = measure(server, case)
            script = max((entry["duration"] for entry in store.slowlog_get(128)), default=0) / 1e6
            print(f"| {name} | {status} | {growth / 1e6:.0f} | {stall:.2f} | {script:.2f} |", flush=True)


if __name__ == "__main__":
    main()
