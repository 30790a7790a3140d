import pytest
import torch

from tests.worker.distributed.ranks import Ranks


@pytest.fixture
def ranks():
    threads, group = torch.get_num_threads(), Ranks()
    torch.set_num_threads(1)
    yield group
    group.stop()
    torch.set_num_threads(threads)
