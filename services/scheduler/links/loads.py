"""Tells each gateway how its requests stand, for its metrics."""

from collections import Counter

from fourstroke.scheduler.links.intake import GatewayLink, Intake
from fourstroke.scheduler.policy.lane import add_speculation
from fourstroke.scheduler.policy.scheduler import Scheduler
from fourstroke.v1.scheduler_pb2 import Events, Load


def report_loads(scheduler: Scheduler, intake: Intake, gateways: set[GatewayLink]) -> None:
    lanes = scheduler.lanes.values()
    running = Counter(
        intake.owners.get(each.id) for lane in lanes for each in lane.running if not each.finish
    )
    tiers = [lane.tier.pool for lane in lanes if lane.tier]
    for link in gateways:
        load = Load(
            running=running[link],
            blocks=sum(lane.pool.size for lane in lanes),
            held_blocks=sum(lane.pool.size - lane.pool.available for lane in lanes),
            block_size=max((lane.block_size for lane in lanes), default=0),
            tier_entries=sum(pool.size for pool in tiers),
            filled_tier_entries=sum(len(pool.block_of) for pool in tiers),
        )
        eventful = [lane for lane in lanes if lane.events.ByteSize()]
        if load == link.load and not eventful:
            continue
        link.load, report = load, link.outbox.next.load
        unsent = Events.FromString(report.events.SerializeToString())  # of a report that has not left yet
        report.CopyFrom(load)
        for events in (unsent, *(lane.events for lane in eventful)):
            report.events.preemptions += events.preemptions
            add_speculation(report.events.speculation, events.speculation)
            report.events.transfers.extend(events.transfers)
            events.Clear()
