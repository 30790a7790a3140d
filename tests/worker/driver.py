"""A runner in this process, and a plain stand-in for the scheduler that feeds it."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.tokens import pack_ids
from fourstroke.v1.request_pb2 import Request, Sampling
from fourstroke.v1.worker_pb2 import Arrival, Batch
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.runner.startup import start_runner


@dataclass
class Answer:
    tokens: list[int] = field(default_factory=list)  # the prompt's, then the generated ones
    logprobs: list[float] = field(default_factory=list)  # of each token after the first


class Driver:
    def __init__(self, folder, start=start_runner, **flags):
        settings = WorkerSettings(model=str(folder), **{"num_gpu_blocks_override": 128} | flags)
        self.runner, self.limits = start(Checkpoint.open(settings), settings)

    def generate(self, prompts, new_tokens, chunk=None, prompt_logprobs=0, **sampling):
        """Run prompts side by side on shuffled blocks, never block 0, `chunk` rows of each in a step."""
        free = (np.random.default_rng(0).permutation(self.limits.num_blocks - 1) + 1).tolist()
        batch, answers, computed = Batch(), [Answer(list(prompt)) for prompt in prompts], defaultdict(int)
        for slot, prompt in enumerate(prompts):
            request = Request(
                prompt=pack_ids(prompt),
                max_tokens=new_tokens,
                sampling=Sampling(**sampling),
                logprobs=0,
                prompt_logprobs=prompt_logprobs,
            )
            blocks = [free.pop() for _ in range(0, len(prompt) + new_tokens, self.limits.block_size)]
            batch.arrivals.append(Arrival(slot=slot, request=request, blocks=blocks))
        chunk = chunk or self.limits.max_num_batched_tokens // len(prompts)
        while True:
            for slot in reversed(range(len(prompts))):
                end = min(len(answers[slot].tokens), len(prompts[slot]) + max(new_tokens - 1, 0))
                if count := min(end - computed[slot], chunk):
                    batch.slots.append(slot)
                    batch.counts.append(count)
                    computed[slot] += count
            if not batch.slots:
                self.runner.execute(Batch(vacated_slots=range(len(prompts))))
                return answers
            result, batch = self.runner.execute(batch), Batch()
            for slot, token in zip(result.slots, result.tokens, strict=True):
                answers[slot].tokens.append(token)
            for scores in result.scores:
                answers[scores.slot].logprobs += [each.logprob for each in (*scores.prompt, *scores.output)]
