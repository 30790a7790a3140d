"""Grouped-query attention against the reference, on shuffled pages whose unused slots hold NaN."""

import numpy as np
import pytest
import torch

from fourstroke.worker.config.formats import Formats
from fourstroke.worker.config.model import GroupedConfig
from fourstroke.worker.kernels.cpu import CpuKernels
from fourstroke.worker.kernels.interface import Kernels
from tests.support.twins import Pages, as_tensor, cos_sin_for, matrix, noise, poisoned, put


class Requests:
    """Histories of the given lengths, which steps bring into one cache."""

    def __init__(self, kernels, config, lengths):
        self.kernels, self.config = kernels, config
        self.pages = Pages(lengths, kernels.formats.block_size)
        width = (config.heads + 2 * config.kv_heads) * config.dim
        self.inputs = [noise(slot, length, width) for slot, length in enumerate(lengths)]
        norms = 1 + noise(9, 2, config.dim, scale=0.3) if config.has_norms else None
        self.attention = kernels.grouped_attention(config, norms, 1e-5)
        self.cache = poisoned(kernels.grouped_cache(config, 1, self.pages.blocks))
        self.done = [0] * len(lengths)

    def step(self, counts, padding=0):
        self.done = self.pages.lengths = [done + count for done, count in zip(self.done, counts, strict=True)]
        rows = self.pages.rows(self.kernels, counts, padding)
        taken = [
            each[done - count : done]
            for each, done, count in zip(self.inputs, self.done, counts, strict=True)
        ]
        projected = torch.cat([*taken, torch.full((padding, taken[0].shape[1]), torch.nan)])
        cos_sin = cos_sin_for(self.kernels, rows, self.config.dim)
        return as_tensor(self.attention(put(self.kernels, projected), cos_sin, self.cache, rows))


@pytest.mark.parametrize(
    ("config", "block_size"),
    [
        (GroupedConfig(6, 2, 64), 16),
        (GroupedConfig(2, 2, 6, has_norms=True), 17),
        (GroupedConfig(5, 1, 40, has_norms=True), 128),
    ],
    ids=["usual", "odd blocks", "one key head"],
)
def test_prefills_mixed_steps_and_decodes(make_twins, config, block_size):
    def run(kernels):
        requests = Requests(kernels, config, [39, 4, 19])
        steps = [requests.step(counts, padding=2) for counts in ([23, 2, 0], [15, 1, 18], [1, 1, 1])]
        assert all(not step[-2:].any() for step in steps)
        return torch.cat(steps)

    make_twins(block_size=block_size).assert_agree(run)


@pytest.mark.parametrize("dtype", ["float32"])
def test_a_group_of_more_lines_than_a_cpu_tile(make_twins):
    make_twins().assert_agree(lambda kernels: Requests(kernels, GroupedConfig(49, 1, 2), [2]).step([2]))


def test_a_long_history_is_split(make_twins):
    def run(kernels):
        requests = Requests(kernels, GroupedConfig(1, 1, 16), [290])
        return torch.cat([requests.step([count])[-9:] for count in (280, 9, 1)])

    make_twins(block_size=24).assert_agree(run)


@pytest.mark.parametrize("dtype", ["float32"])
def test_wide_heads_in_a_group_that_takes_several_tiles(make_twins):
    def run(kernels):
        requests = Requests(kernels, GroupedConfig(17, 1, 130), [4])
        return torch.cat([requests.step([3]), requests.step([1])])

    make_twins().assert_agree(run)


@pytest.mark.parametrize("block_size", [16, 21])
def test_on_the_cpu_a_row_has_the_same_bits_in_any_step(dtype, block_size):
    config, length = GroupedConfig(6, 2, 24, has_norms=True), 600

    def run(chunk, threads, neighbours=0):
        kernels = CpuKernels(Formats(dtype, False, block_size), 1 << 20)
        kernels.machine.threads = threads  # decides whether histories are shared out
        requests = Requests(kernels, config, [length] * (1 + neighbours))
        counts = np.diff([*range(0, length, chunk), length]).tolist()
        return torch.cat([requests.step([count] + [1] * neighbours)[:count] for count in counts])

    whole = run(length, threads=1)
    for how in ((1, 1), (1, 4), (7, 4), (7, 1, 3), (255, 64), (257, 2, 1)):
        assert torch.equal(run(*how), whole), how


@pytest.mark.parametrize("adding", [False, True])
def test_on_the_cpu_a_block_has_the_bits_of_its_separate_operators(dtype, adding):
    config, hidden = GroupedConfig(6, 2, 24, has_norms=True), 70

    def run(join):
        kernels = CpuKernels(Formats(dtype, False, 16), 1 << 20)  # its scratch has yet to grow
        kernels.machine.threads = 4
        block = join(
            kernels,
            kernels.norm(1 + noise(0, hidden, scale=0.3), 1e-2),
            kernels.linear(matrix(1, 10 * config.dim, hidden), noise(2, 10 * config.dim)),
            kernels.grouped_attention(config, 1 + noise(3, 2, config.dim, scale=0.3), 1e-5),
            kernels.linear(matrix(4, hidden, 6 * config.dim), noise(5, hidden)),
        )
        pages, results = Pages([300, 3], 16), []
        cache = poisoned(kernels.grouped_cache(config, 1, pages.blocks))
        for rows in (pages.rows(kernels, padding=2), pages.rows(kernels, [1, 0])):
            x, residual = (put(kernels, noise(seed, len(rows.positions), hidden)) for seed in (6, 7))
            cos_sin = cos_sin_for(kernels, rows, config.dim)
            results += block(x if adding else None, residual, cos_sin, cache, rows), residual
        return np.concatenate(results)

    assert np.array_equal(run(CpuKernels.grouped_block), run(Kernels.grouped_block))
