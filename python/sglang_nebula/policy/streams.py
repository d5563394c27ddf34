"""The relay's record of what each client has been sent. It is the only state that a failover needs."""

from sglang_nebula.protocol.leases import Resume
from sglang_nebula.protocol.streams import Fence, Fenced, Forget, Sent
from sglang_nebula.protocol.tokens import Tokens, pack


class Streams:
    def __init__(self) -> None:
        self._sent: dict[int, Sent] = {}  # by request
        self._fenced: dict[str, int] = {}  # each worker's latest generation to have been fenced

    def __len__(self) -> int:
        return len(self._sent)

    def hears(self, worker: str, generation: int) -> bool:
        return generation > self._fenced.get(worker, 0)

    def record(self, request: int, tokens: Tokens, resume: Resume) -> None:
        if sent := self._sent.get(request):
            sent.output += tokens
            sent.resume = resume
        else:
            self._sent[request] = Sent(pack(tokens), resume)

    def finish(self, request: int) -> Tokens:
        """Returns what had been recorded of its output."""
        return sent.output if (sent := self._sent.pop(request, None)) else pack()

    def forget(self, message: Forget) -> None:
        for request in message.requests:
            self.finish(request)

    def fence(self, message: Fence) -> Fenced:
        self._fenced[message.worker] = max(message.generation, self._fenced.get(message.worker, 0))
        records = {lease: self._sent.get(request, Sent(pack(), None)) for lease, request in message.requests.items()}
        return Fenced({lease: Sent(sent.output[:], sent.resume) for lease, sent in records.items()})
