"""Gathers the router's messages, so that a worker gets one of a kind however many leases it concerns."""

from collections import defaultdict

from sglang_nebula.protocol.leases import Abort, AddBlocks, DraftRoute, Grant, Reroute, Revoke
from sglang_nebula.protocol.rounds import Asks, Proposals
from sglang_nebula.protocol.routes import Outbox

# Of the requests in one message. Only the features of images and videos come near it.
MOST_BODY_BYTES = 1 << 28


class RouterOutbox:
    def __init__(self) -> None:
        self.first: Outbox = []
        self.grants: defaultdict[str, Grant] = defaultdict(Grant)
        self.revokes: defaultdict[str, dict[int, Abort | None]] = defaultdict(dict)
        self.routes: defaultdict[str, dict[int, DraftRoute | None]] = defaultdict(dict)
        self.blocks: defaultdict[str, dict[int, list[int]]] = defaultdict(dict)
        self.asks: defaultdict[str, Asks] = defaultdict(Asks)
        self.proposals: defaultdict[str, Proposals] = defaultdict(Proposals)
        self._by_worker = (self.grants, self.revokes, self.routes, self.blocks, self.asks, self.proposals)

    def forget(self, worker: str) -> None:
        """Its successor, under the same id, must get none of its messages."""
        self.first = [each for each in self.first if each[0] != worker]
        for gathered in self._by_worker:
            gathered.pop(worker, None)

    def take(self) -> Outbox:
        """A lease is granted before anything else is said about it."""
        messages, self.first = self.first, []
        if any(self._by_worker):
            messages += [(worker, part) for worker, grant in self.grants.items() for part in _in_parts(grant)]
            messages += [(worker, Revoke(leases)) for worker, leases in self.revokes.items()]
            messages += [(worker, Reroute(routes)) for worker, routes in self.routes.items()]
            messages += [(worker, AddBlocks(blocks)) for worker, blocks in self.blocks.items()]
            messages += [*self.asks.items(), *self.proposals.items()]
            for gathered in self._by_worker:
                gathered.clear()
        return messages


def _in_parts(grant: Grant) -> list[Grant]:
    if sum([len(each.body) for each in grant.leases]) <= MOST_BODY_BYTES:
        return [grant]
    return [Grant([], grant.draft_leases), *(Grant([each]) for each in grant.leases)]
