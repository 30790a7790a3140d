import pytest
import torch

from fourstroke.worker.runner.logits_processors import LogitsProcessors
from tests.detok import vocabularies


@pytest.fixture(scope="module")
def tokenizer():
    return vocabularies.byte_level()


@pytest.fixture(scope="module")
def width(tokenizer):
    """Like GLM's, the logits are wider than the tokenizer."""
    return tokenizer.get_vocab_size() + 5


@pytest.fixture
def processors(tokenizer, width, tmp_path):
    return LogitsProcessors(vocabularies.save(tokenizer, tmp_path), width, torch.device("cpu"))
