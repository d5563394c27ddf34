"""Which messages each process takes."""

from sglang_nebula.protocol.leases import AddBlocks, Grant, Progress, Reroute, Revoke
from sglang_nebula.protocol.rounds import Asks, Proposals
from sglang_nebula.protocol.streams import Fence, Fenced, Finished, Forget, Label, Output
from sglang_nebula.protocol.workers import Answer, Call, Configure, Flush, Heartbeat, Loading, Ready

# The addresses of the two central processes. Any other is a worker's id.
ROUTER, RELAY = "router", "relay"

ToWorker = Configure | Grant | Reroute | AddBlocks | Revoke | Flush | Call | Asks | Proposals
ToRouter = Loading | Ready | Heartbeat | Answer | Progress | Proposals | Finished | Fenced
# The progress of a lease that commits tokens passes through the relay, so that it cannot overtake those tokens.
ToRelay = Output | Label | Progress | Fence | Forget

Message = ToWorker | ToRouter | ToRelay
Outbox = list[tuple[str, Message]]  # with their addresses, in the order in which to send them
