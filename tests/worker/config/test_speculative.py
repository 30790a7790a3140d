import json

import pytest

from fourstroke.worker.config.speculative import read_speculative_config


def read(ranges, method="mtp"):
    fields = {"method": method, "num_speculative_tokens": 3, "num_speculative_tokens_per_batch_size": ranges}
    return read_speculative_config(json.dumps(fields))


@pytest.mark.parametrize("method", ["mtp", "ngram"])
def test_ranges_are_sorted_capped_and_carried_over_gaps(method):
    ranges = [[6, 6, 0], [1, 2, 9], [3, 3, 1]]
    assert read(ranges, method).drafts_per_batch_size(8) == [3, 3, 1, 1, 1, 0, 0, 0]
    assert read(None, method).drafts_per_batch_size(8) == []


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        *((each, "to list") for each in ([], 3, {"1": 3}, [1, 8, 3], [[1, 8]], [[1, 8, -1]], [[1, "8", 1]])),
        ([[2, 8, 1]], "to start at a batch size of 1"),
        ([[1, 2, 1], [8, 4, 0]], "to end before it starts"),
        ([[1, 4, 1], [4, 8, 0]], "not to overlap"),
    ],
)
def test_bad_ranges_are_named(ranges, message):
    with pytest.raises(ValueError, match=f"num_speculative_tokens_per_batch_size {message}"):
        read(ranges)
