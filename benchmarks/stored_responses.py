"""What the heaviest loads of stored responses cost a gateway, and those who wait for it meanwhile."""

import argparse

from tests.support.heavy_responses import CASES, measure
from tests.support.server import running_server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a checkpoint's folder; the demo model if absent")
    print("| Request | Status | Growth, MB | Longest stall, CPU s | Redis, CPU s |")
    print("|---|---|---|---|---|")
    with running_server(parser.parse_args().model, "--attention-backend", "reference") as server:
        for name, case in CASES.items():
            status, growth, stall, redis = measure(server, case)
            print(f"| {name} | {status} | {growth / 1e6:.0f} | {stall:.2f} | {redis:.2f} |", flush=True)


if __name__ == "__main__":
    main()
