"""What the relay does around `Streams`. It hands tokens straight to the clients."""

import msgspec

from sglang_nebula.policy.streams import Streams
from sglang_nebula.protocol.leases import Progress, Resume
from sglang_nebula.protocol.routes import RELAY, ToRelay
from sglang_nebula.protocol.streams import Fence, Finished, Forget, Output
from sglang_nebula.protocol.tokens import pack
from support.faults.network import Process


class Relay(Process):
    incoming, address = ToRelay, RELAY

    def __init__(self, world):
        super().__init__(world)
        self.streams = Streams()

    def receive(self, sender, message):
        match message:
            case Fence():
                self._tell_router(self.streams.fence(message))
            case Forget():
                self.streams.forget(message)
            case _ if not self.streams.hears(sender.name, sender.generation):
                self.world.seen["messages of fenced workers"] += 1
            case Progress():
                self._tell_router(message)
            case Output():
                self._pass_on(message)

    def _pass_on(self, output):
        finished = []
        for request, row in zip(output.requests, msgspec.msgpack.decode(output.body), strict=True):
            tokens, num_sent_tokens, ends, is_aborted = row
            client = self.world.clients[request]
            client.receive(tokens)
            self.streams.record(request, pack(tokens), Resume(num_sent_tokens))
            if ends:
                client.end(is_aborted)
                self.streams.finish(request)
                finished.append(request)
        if finished:
            self._tell_router(Finished(finished))

    def _tell_router(self, message):
        self.world.network.send(self, self.world.router, message)
