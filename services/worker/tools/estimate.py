"""Estimates how fast a layout decodes, for `fourstroke plan`. Needs no torch."""

from fourstroke.worker.config.formats import Formats
from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.config.tensors import Shapes
from fourstroke.worker.tools.cards import Card
from fourstroke.worker.tools.limit import Peaks, Scene, StepLimit

CONVERSATION_TOKENS = 64 * 1024 + 400
BANDWIDTH_SHARE = 0.75
LAUNCH_SECONDS, COLLECTIVE_SECONDS = 2.5e-6, 15e-6
METHOD = (
    f"a step reads its weights and cache at {BANDWIDTH_SHARE:.0%} of the card's bandwidth, and adds "
    f"{LAUNCH_SECONDS * 1e6:g} us a launch and {COLLECTIVE_SECONDS * 1e6:g} us a collective; "
    "drafts are left out"
)
# In each layer of a decode step, as `fourstroke profile` counts them.
LAUNCHES, DCP_LAUNCHES, DP_LAUNCHES = 17, 14, 9


def decode_pace(shard: ShardSpec, tensors: Shapes, formats: Formats, card: Card, conversations: int) -> float:
    """Tokens per second of each conversation, while that many decode together. `shard` holds all layers."""
    parallel, config = shard.parallel, shard.config
    scene = Scene("decode", -(-conversations // parallel.data), 1, CONVERSATION_TOKENS)
    peaks = Peaks(BANDWIDTH_SHARE * card.gigabytes_per_second * 1e9, float("inf"))
    reading = StepLimit(shard, tensors, formats, fp8=True).seconds(scene, peaks, conversations)
    striped, dispatched = parallel.context > 1, parallel.data > 1 and config.experts is not None
    launches = LAUNCHES + DCP_LAUNCHES * striped + DP_LAUNCHES * dispatched
    collectives = 2 * ((parallel.tensor > 1) + striped + dispatched)
    return 1 / (reading + config.main_layers * (launches * LAUNCH_SECONDS + collectives * COLLECTIVE_SECONDS))
