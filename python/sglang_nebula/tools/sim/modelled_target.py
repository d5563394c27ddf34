"""Stands for SGLang's Scheduler around the real `TargetPolicy`. Its model only takes time, and always says `RIGHT`."""

import math
from collections import deque
from collections.abc import Sequence
from functools import partial

from sglang_nebula.policy.costs import Load
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.worker.features import SlotTeller
from sglang_nebula.policy.worker.target import Batch, TargetPolicy
from sglang_nebula.policy.worker.target_request import CLOSED, TargetRequest
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.leases import End, Grant, Revoke
from sglang_nebula.protocol.rounds import Asks
from sglang_nebula.protocol.routes import RELAY, Outbox, ToWorker
from sglang_nebula.protocol.streams import Output
from sglang_nebula.protocol.tokens import Tokens, pack
from sglang_nebula.protocol.workers import Call, Flush, Ready
from sglang_nebula.tools.sim.device import Hardware
from sglang_nebula.tools.sim.memory import Memory
from sglang_nebula.tools.sim.scenario import UNLIMITED, Scenario

RIGHT, WRONG = 0, 1  # the only tokens of a reply, and of a draft


def count_accepted(proposals: Sequence[int]) -> int:
    return proposals.index(WRONG) if WRONG in proposals else len(proposals)


def _slots_of(requests: list[TargetRequest]) -> list[Tokens]:
    return [pack([0]) * each.max_length for each in requests]


class ModelledTarget:
    def __init__(self, scenario: Scenario, policy: Policy, spec: Ready, hardware: Hardware, usage: Usage) -> None:
        self.policy = TargetPolicy(policy, spec, usage)
        self._settings, self._stage, self._hardware = policy, spec.stage, hardware
        if policy.head:
            self.policy.drafts.slot_teller = SlotTeller("", self.policy.holdings.by_lease, _slots_of)
        self._moves_freely = scenario.ideal
        self._memory = Memory(spec, scenario.most_states, policy)
        self._queue: deque[TargetRequest] = deque()  # for memory
        self._restoring: set[TargetRequest] = set()
        self._revoked: set[TargetRequest] = set()  # of those
        self._prefills: dict[TargetRequest, int] = {}  # with the tokens that have KV, in order of arrival
        self._outputs: Outbox = []

    @property
    def ready_since(self) -> float | None:
        """Since when it has had a batch to launch."""
        since = min(next((each.leased_at for each in self._prefills), math.inf), self.policy.ready_since)
        return since if since < math.inf else None

    def receive(self, message: ToWorker, now: float) -> None:
        if isinstance(message, Grant):
            self._queue += [self.policy.add(lease, now) for lease in message.leases]
        elif isinstance(message, Revoke):
            for request in filter(None, map(self.policy.holdings.by_lease.get, message.leases)):
                self._revoke(request)
        elif not isinstance(message, Asks | Flush | Call):
            self.policy.receive(message, now)

    def start_copies(self, now: float) -> None:
        """Write back what is due, and restore the requests for which there is now room."""
        while request := self._memory.retract_one():
            self._close(request, End.RETRACTED)
        holdings = self.policy.holdings
        if spans := holdings.plan_write_back(now, UNLIMITED)[0]:
            self._hardware.write_back(sum(end - start for _, start, end in spans), holdings.write_back_ended, now)
        restores, num_tokens = {}, 0
        while self._queue and (num_cached_tokens := self._memory.admit(self._queue[0])) is not None:
            request = self._queue.popleft()
            if self._moves_freely and len(request.tokens) > request.sampling.prompt_length:
                num_cached_tokens = len(request.tokens) - 1
            if num_cached_tokens < request.num_restorable_tokens:
                restores[request] = request.num_restorable_tokens
                num_tokens += request.num_restorable_tokens - num_cached_tokens
            else:
                self._begin(request, num_cached_tokens, now)
        if restores:
            self._restoring.update(restores)
            self._hardware.restore(num_tokens, partial(self._restored, restores), now)

    def predicted_s(self, now: float) -> float:
        """Of the batch that `launch` would run."""
        if self._prefills:
            return self.policy.costs.compute_s(Load(0, 0, self._plan_prefill()[2]))
        requests = self.policy.next_batch(now)
        return self.policy.costs.compute_s(Load(len(requests), sum(len(each.tokens) for each in requests)))

    def launch(self, now: float) -> bool:
        """Prefills go before rounds. Returns whether there was a batch."""
        policy, unfinished = self.policy, None
        if self._prefills and policy.may_compute:
            requests, unfinished, num_tokens = self._plan_prefill()
            batch = policy.launch_prefill(requests, unfinished, num_tokens, now)
            num_tokens -= sum(len(each.tokens) - self._prefills.pop(each) for each in requests)
            if unfinished:
                self._prefills[unfinished] += num_tokens
        elif requests := policy.next_batch(now):
            batch = policy.launch(requests, now)
            self._memory.reserve.stepped()
        else:
            return False
        self._hardware.compute(batch.load, partial(self._commit, batch, unfinished), now)
        return True

    def take(self) -> Outbox:
        """An `Output`'s body has the number of new tokens of each request."""
        messages, self._outputs = self.policy.drafts.take() + self._outputs, []
        if progress := self.policy.holdings.take_progress():
            messages.append((RELAY, progress))
        return messages

    def _plan_prefill(self) -> tuple[list[TargetRequest], TargetRequest | None, int]:
        requests: list[TargetRequest] = []
        room = chunk = self._settings.prefill_chunk
        for request, num_kv_tokens in self._prefills.items():
            if len(request.tokens) - num_kv_tokens > room:
                return requests, request if room else None, chunk
            requests.append(request)
            room -= len(request.tokens) - num_kv_tokens
        return requests, None, chunk - room

    def _restored(self, restores: dict[TargetRequest, int], now: float) -> None:
        self._restoring.difference_update(restores)
        for request, num_kv_tokens in restores.items():
            if request in self._revoked:
                self._revoked.remove(request)
                self._close(request, End.REVOKED)
            else:
                self.policy.restored(request, now)
                self._begin(request, num_kv_tokens, now)

    def _begin(self, request: TargetRequest, num_kv_tokens: int, now: float) -> None:
        if request.sampling.prompt_length <= num_kv_tokens == len(request.tokens) - 1:
            self.policy.join(request, now)
        else:
            self._prefills[request] = num_kv_tokens

    def _commit(self, batch: Batch, unfinished: TargetRequest | None, seconds: float, now: float) -> None:
        if not self._prefills and self.policy.tables_after() is not None:
            successor = self.policy.launch_successor(now)
            self._memory.reserve.stepped()
            self._hardware.compute(successor.load, partial(self._commit, successor, None), now)
        runs, finished, ids, counts = [], [], [], pack()
        for request in batch.requests:
            count = 1 + count_accepted(request.proposals)
            runs.append([RIGHT] * count)
            if request.state is not CLOSED:
                ids.append(request.request)
                counts.append(count)
                if len(request.tokens) + count >= request.max_length:
                    finished.append(request)
        expired = self.policy.commit(batch, runs, set(finished), seconds, now)
        if ids:
            self._outputs.append((RELAY, Output(self._stage, ids, counts.tobytes())))
        for request in finished:
            self._close(request, End.FINISHED)
        for request in expired:
            self._close(request, End.EXPIRED)
        self._memory.grow(sum(counts))
        if unfinished and unfinished in self._prefills:
            unfinished.num_kv_tokens = self._prefills[unfinished]
            self.policy.prefilled(unfinished, unfinished.num_kv_tokens)

    def _revoke(self, request: TargetRequest) -> None:
        if request in self._restoring:
            self._revoked.add(request)
            return
        if request in self._queue:
            self._queue.remove(request)
        self._close(request, End.REVOKED)

    def _close(self, request: TargetRequest, end: End) -> None:
        self._prefills.pop(request, None)
        self._memory.release(request, caches=end is not End.FINISHED and not self._settings.restore_full)
        self.policy.close(request, end)
