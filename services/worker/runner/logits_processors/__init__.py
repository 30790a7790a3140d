"""What a request does to its logits before sampling: penalties, barred tokens, a budget and a grammar."""

from fourstroke.worker.runner.logits_processors.batch import LogitsProcessors

__all__ = ["LogitsProcessors"]
