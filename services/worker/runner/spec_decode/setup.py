"""Adds speculation to a runner, and says what it asks of the scheduler."""

from fourstroke.v1.worker_pb2 import DescribeResponse
from fourstroke.worker.config.engine import StepLimits
from fourstroke.worker.config.model import ModelConfig
from fourstroke.worker.kernels.interface import A
from fourstroke.worker.runner.model_runner import ModelRunner
from fourstroke.worker.runner.spec_decode.mtp import MtpDrafter
from fourstroke.worker.runner.spec_decode.ngram import NgramDrafter
from fourstroke.worker.runner.spec_decode.verifier import Drafter, Verifier


def add_speculation(runner: ModelRunner[A], limits: StepLimits, context: int) -> None:
    if (config := limits.speculation) is None:
        return
    drafter: Drafter[A] = NgramDrafter(runner.input_batch, config)
    if runner.model.draft is not None:  # a pipeline's earlier stages are told the drafts
        drafter = MtpDrafter(runner, limits.rows, limits.decode_rows)
    runner.speculate = Verifier(runner, drafter, config.drafts, context).execute


def describe_speculation(config: ModelConfig, limits: StepLimits) -> DescribeResponse:
    drafts = limits.speculation.drafts if limits.speculation else 0
    writes_ahead = config.drafting and not config.drafts_share_topk
    description = DescribeResponse(draft_tokens=drafts, lookahead=drafts - 1 if writes_ahead else 0)
    description.identity.block_overlap = int(config.drafting)
    return description
