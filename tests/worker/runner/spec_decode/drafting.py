"""Checkpoints with a draft layer, and a real runner under the real scheduling core."""

import json
from collections import deque
from types import SimpleNamespace

import torch

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.worker.config.model import read_glm_config
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.config.speculative import read_speculative_config
from fourstroke.worker.config.tensors import glm_tensors
from fourstroke.worker.runner.startup import start_runner
from fourstroke.worker.runner.step import Step
from tests.scheduler.paper import Rig
from tests.support.checkpoints import _random_tensor, read_tensors, write_checkpoint, write_tensors

LAYERS = 2
DRAFT = f"model.layers.{LAYERS}"


def write_with_draft(folder, damping=None, **config):
    """With `damping`, layers add that little to the embedding, and the draft layer passes it on.

    So the next token depends mostly on the last one, and drafts are mostly right; at 0, always.
    """
    config = {"index_share_for_mtp_iteration": True, "dtype": "float32"} | config
    write_checkpoint(folder, num_hidden_layers=LAYERS, num_nextn_predict_layers=1, **config)
    stated, generator = json.loads((folder / "config.json").read_text()), torch.Generator().manual_seed(1)
    shapes = glm_tensors(read_glm_config(stated).with_draft_layer())
    tensors = {name: _random_tensor(name, shape, generator) for name, shape in shapes.items()} | read_tensors(
        folder
    )
    if damping is not None:
        for name in tensors:
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                tensors[name] *= damping
        joining = tensors[f"{DRAFT}.eh_proj.weight"]
        joining *= damping
        joining += torch.eye(*joining.shape)
        tensors[f"{DRAFT}.enorm.weight"].fill_(1)
        tensors[f"{DRAFT}.shared_head.norm.weight"] = tensors["model.norm.weight"].clone()
        tensors["lm_head.weight"] *= 3  # so that sampling prefers some tokens clearly
    write_tensors(folder, tensors)
    return folder


def speculative(method, drafts=4, **fields):
    return json.dumps({"method": method, "num_speculative_tokens": drafts, **fields})


class Engine(Rig):
    def __init__(self, folder, speculation=None, start=start_runner, **flags):
        config = speculation and read_speculative_config(speculation)
        flags = {"num_gpu_blocks_override": 64, "max_num_seqs": 8, "max_num_batched_tokens": 48} | flags
        settings = WorkerSettings(model=str(folder), speculative_config=config, **flags)
        self.runner, description = start(Checkpoint.open(settings), settings)
        super().__init__(description, workers=0)
        self.lane = self.scheduler.add_lane("real/0", description, 0, [])
        self.workers[self.lane], self.queues[self.lane] = self.runner, deque()

    def overlapped(self):
        """Like a worker, launch each step that has been sent before the one before it is answered."""
        launched, results = deque(), deque()

        @torch.inference_mode()
        def execute(batch):
            for each in [batch, *self.queues[self.lane]][len(launched) :]:
                launched.append(self.runner.step(Step(each, lambda report: results.append(report.result))))
            if not results:
                self.runner._retire(keeping=0)
            launched.popleft()
            return results.popleft()

        self.workers[self.lane] = SimpleNamespace(execute=execute)
        return self

    def generate(self, *requests):
        """Each request is the arguments of `submit` after the name."""
        sequences = [
            self.submit(f"r{len(self.scheduler.sequences)}", prompt, count, **fields)
            for prompt, count, fields in requests
        ]
        self.run()
        assert not any(sequence.error for sequence in sequences)
        return sequences

    @property
    def counts(self):
        return self.lane.events.speculation
