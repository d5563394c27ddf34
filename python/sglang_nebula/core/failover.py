"""What the loss of a worker does to its requests. They go back to their last committed token.

A request that keeps being there when workers die is a *suspect*. It then runs alone on a worker with nothing
else in flight, so one more death is its own doing, and a step that ends well clears it.
"""

from sglang_nebula.core.outbox import Outbox
from sglang_nebula.core.progress import Progress
from sglang_nebula.core.request import Request
from sglang_nebula.core.residency import WorkerView
from sglang_nebula.policy.router.throttle import Throttle


def blame(worker: WorkerView, throttle: Throttle) -> list[Request]:
    """Give a strike to each request that the worker may have been running. Returns those that must fail."""
    # A worker can die before it has said STARTED.
    batches = [batch for batch in (worker.running, worker.prepared) if batch and batch.has_input]
    present = {ticket.request: batch for batch in batches for ticket in batch.tickets if not ticket.dropped}
    if present:
        members = [request for request, batch in present.items() if batch is batches[0]]
        if len(members) > 1 and any(each.lanes[worker.stage].strikes for each in members):
            throttle.died_again(len(members))
    culprits = []
    for request, batch in present.items():
        request.lanes[worker.stage].strikes += 1
        if batch.is_trial and not request.removed:
            if worker.stage is not request.author:
                request.speculate, request.depth = False, 0  # a target alone can still answer it
            else:
                culprits.append(request)
    return culprits


def recall(worker: WorkerView, progress: Progress, outbox: Outbox) -> list[Request]:
    """Take back all that the worker holds or has been asked to do. Returns the live requests concerned."""
    outbox.forget(worker)
    for batch in worker.batches.values():
        for ticket in batch.tickets:
            request, lane = ticket.request, ticket.lane
            progress.abandon(ticket)
            if request.lookahead and request.lookahead.ticket is ticket and not request.lookahead.outcome:
                request.lookahead = None
            if request.in_flight is ticket:
                request.in_flight, request.overlaps = None, False
                for other in request.lanes.values():
                    if other is not lane and other.prepared and other.prepared.ends_turn:
                        outbox.drop(other.prepared)
                # The next round's depth has been chosen, but this one is to be verified again.
                request.depth = max(request.depth, len(request.proposals))
            lane.prepared = None if lane.prepared is ticket else lane.prepared
            lane.running = None if lane.running is ticket else lane.running

    requests = [request for request in worker.forget_residents() if not request.removed]
    for request in requests:
        if (lane := request.lanes[worker.stage]).home is worker:
            lane.home, lane.computed = None, lane.on_host
    return requests
