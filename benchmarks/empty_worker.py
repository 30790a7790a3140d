"""A worker that computes nothing, and takes as many seconds for a step as its argument says."""

import os
import sys
import time

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.rpc.identity import identify
from fourstroke.common.settings import load
from fourstroke.v1.group_pb2 import Report
from fourstroke.v1.worker_pb2 import Batch, BatchResult, DescribeResponse
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.inbox import Inbox
from fourstroke.worker.service import WorkerService

BLOCK_SIZE, CONTEXT = 16, 1 << 18
TOKEN = 64  # a letter in a byte-level vocabulary


def execute(batch: Batch, uncomputed: dict[int, int]) -> BatchResult:
    for arrival in batch.arrivals:
        uncomputed[arrival.slot] = (
            len(arrival.request.prompt) + len(arrival.output)
        ) // 4 - arrival.computed_tokens
    sampled = []
    for slot, count in zip(batch.slots, batch.counts, strict=True):
        uncomputed[slot] -= count
        if not uncomputed[slot]:
            uncomputed[slot] = 1
            sampled.append(slot)
    return BatchResult(slots=sampled, tokens=[TOKEN] * len(sampled))


def describe(vocab_size: int) -> DescribeResponse:
    return DescribeResponse(
        pools=1,
        num_blocks=4 * CONTEXT // BLOCK_SIZE,
        block_size=BLOCK_SIZE,
        max_num_seqs=256,
        max_num_batched_tokens=8192,
        max_model_len=CONTEXT,
        vocab_size=vocab_size,
    )


def main() -> None:
    settings, step_seconds = load(WorkerSettings, os.environ), float(sys.argv[1])
    checkpoint, service = Checkpoint.open(settings), WorkerService(settings)
    description = describe(checkpoint.config["vocab_size"])
    description.identity.MergeFrom(identify(checkpoint))
    description.identity.block_size = BLOCK_SIZE
    server, inbox = service.start(settings), Inbox(description)
    service.ready(description, inbox, lambda grammar: None)
    uncomputed: dict[int, int] = {}
    while step := inbox.steps.get():
        due = time.perf_counter() + step_seconds
        result = execute(step.batch, uncomputed)
        time.sleep(max(due - time.perf_counter(), 0))
        step.reply(Report(result=result))
    server.stop(grace=None)


if __name__ == "__main__":
    main()
