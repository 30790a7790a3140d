"""Tells each gateway how its requests stand, for its metrics."""

from collections import Counter

from fourstroke.scheduler.core import Core
from fourstroke.scheduler.intake import GatewayLink, Intake
from fourstroke.v1.scheduler_pb2 import Load


def report_loads(core: Core, intake: Intake, gateways: set[GatewayLink]) -> None:
    lanes = core.lanes.values()
    running = Counter(
        intake.owners.get(each.id) for lane in lanes for each in lane.running if not each.finish
    )
    for link in gateways:
        load = Load(
            running=running[link],
            blocks=sum(lane.pool.size for lane in lanes),
            held_blocks=sum(lane.pool.size - lane.pool.available for lane in lanes),
            block_size=max((lane.block_size for lane in lanes), default=0),
            preemptions=sum(lane.unreported_preemptions for lane in lanes),
        )
        for lane in lanes:
            lane.unreported_preemptions = 0
        if load != link.load or load.preemptions:
            link.load = load
            load.preemptions += link.outbox.next.load.preemptions  # of a report that has not left yet
            link.outbox.next.load.CopyFrom(load)
