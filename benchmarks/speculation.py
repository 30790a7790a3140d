"""The demo model with and without ngram speculation, when it copies a passage and when it writes freely.

Both servers stay up and take turns, request by request. Exits 1 if a target is missed or an answer differs.
"""

import argparse
import json
import statistics
import sys
import time
import urllib.request

from benchmarks.peers import spread
from benchmarks.servers import Server, processor, serving

NGRAM = '{"method": "ngram", "num_speculative_tokens": 5}'
LEAST_SPEED_UP = {"copying": 1.5, "ordinary": 0.95}
PASSAGE = (
    "The harbour froze early that winter, and the ferry stopped running before anyone had laid in enough "
    "flour. For six weeks the island lived on salted fish, potatoes and whatever the baker could stretch "
    "with oats. The schoolteacher kept a list of who owed what to whom, in pencil, on the back of a map. "
    "When the ice finally broke, in the second week of March, the first boat brought nothing but lamp oil "
    "and a piano that somebody had ordered in September. People stood on the quay and laughed until they "
    "had to sit down. The list was never settled, but it still hangs in the schoolroom."
)
QUESTIONS = (
    "Explain why the seasons change.",
    "Write a short story about a lighthouse keeper.",
    "Give me advice for my first week in a new job.",
    "How does a bicycle's gear work?",
)
PROMPTS = {
    "copying": [f"Original:\n{PASSAGE}\n\nAn exact copy:\n{PASSAGE[:11]}"],
    "ordinary": [f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n" for text in QUESTIONS],
}


def complete(server: Server, prompt: str, salt: str) -> tuple[float, str]:
    """Seconds for the whole request, prefill included, and its text."""
    body = {"prompt": prompt, "max_tokens": 128, "temperature": 0, "cache_salt": salt}
    request = urllib.request.Request(
        f"{server.url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    started = time.perf_counter()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        text = json.load(reply)["choices"][0]["text"]
    return time.perf_counter() - started, text


def speed_up(plain: Server, speculating: Server, prompts: list[str], salt: str) -> float:
    pairs = [(complete(plain, prompt, salt), complete(speculating, prompt, salt)) for prompt in prompts]
    if any(without[1] != with_drafts[1] for without, with_drafts in pairs):
        sys.exit("Speculation changed an answer.")
    return sum(without[0] for without, _ in pairs) / sum(with_drafts[0] for _, with_drafts in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs, met = parser.parse_args().runs, True
    with serving() as plain, serving("--speculative-config", NGRAM) as speculating:
        speed_up(plain, speculating, PROMPTS["copying"], "warm-up")
        print(processor())
        for kind, prompts in PROMPTS.items():
            ratios = [speed_up(plain, speculating, prompts, str(run)) for run in range(runs)]
            print(f"{kind}: {spread(ratios, 2)} times as fast")
            met &= statistics.median(ratios) >= LEAST_SPEED_UP[kind]
    sys.exit(not met)


if __name__ == "__main__":
    main()
