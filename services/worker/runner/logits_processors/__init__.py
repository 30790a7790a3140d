"""What a request does to its logits before sampling: bias, penalties, min_tokens and a grammar."""

from fourstroke.worker.runner.logits_processors.batch import LogitsProcessors

__all__ = ["LogitsProcessors"]
