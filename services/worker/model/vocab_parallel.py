"""An embedding or output head whose tokens are shared out among the tensor-parallel ranks."""

import torch
from torch import Tensor
from torch.nn import functional

from fourstroke.worker.config.shard_spec import Part
from fourstroke.worker.distributed.group_coordinator import GroupCoordinator, as_tensor, like
from fourstroke.worker.kernels.interface import A, Vocabulary


class VocabParallel(Vocabulary[A]):
    def __init__(self, own: Vocabulary[A], size: int, group: GroupCoordinator) -> None:
        self._own = own
        self._group = group
        self._runs = [Part(rank, group.world_size).cut(size) for rank in range(group.world_size)]

    def embed(self, tokens: A) -> A:
        held = self._runs[self._group.rank_in_group]
        places = as_tensor(tokens) - held.start
        foreign = (places < 0) | (places >= len(held))
        embeddings = self._own.embed(like(tokens, places.masked_fill_(foreign, 0)))
        as_tensor(embeddings).masked_fill_(foreign[:, None], 0)
        return self._group.all_reduce(embeddings)

    def logits(self, hidden: A) -> Tensor:
        """Every rank gets the same bits, and so draws the same tokens without being told."""
        own = self._own.logits(hidden)
        if missing := len(self._runs[0]) - own.shape[1]:
            own = functional.pad(own, (0, missing))
        every = self._group.all_gather(own)
        return torch.cat([part[:, : len(run)] for part, run in zip(every, self._runs, strict=True)], dim=1)
