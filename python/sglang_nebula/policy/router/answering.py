"""The life of one model's requests in the router: from the queue, through leases, to their end."""

import math
from http import HTTPStatus

from sglang_nebula.policy.router.admission import Admission, QueueLimits
from sglang_nebula.policy.router.drafting import Drafting
from sglang_nebula.policy.router.followers import Followers
from sglang_nebula.policy.router.leases import LeaseTable
from sglang_nebula.policy.router.outbox import RouterOutbox
from sglang_nebula.policy.router.pool import Pool
from sglang_nebula.policy.router.records import LeaseRecord, Member, Request, State
from sglang_nebula.policy.router.suspects import Suspects, trial_rounds
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.leases import BLOCK_TOKENS, Abort, End, Lease, Update
from sglang_nebula.protocol.streams import Sent

# All running requests take turns, so a call for very many replies would make every stream stall. While there are
# streams, it gets only as many places as take this long for a round each. Without any, throughput comes first.
CALL_SHARE_S = 0.1
_STREAMS_RETURN_S = 60.0  # for which a server expects another stream after its last


class Answering:
    def __init__(
        self,
        pool: Pool,
        limits: QueueLimits,
        leases: LeaseTable,
        drafting: Drafting,
        policy: Policy,
        outbox: RouterOutbox,
    ) -> None:
        self.pool = pool
        self.admission = Admission(limits)
        self.requests: dict[int, Request] = {}
        self.aborted: list[Request] = []  # whose clients no worker will tell
        self.num_weight_updates = 0  # so that no device takes KV from before one for a cached prefix
        self._leases = leases
        self._drafting = drafting
        self._policy = policy
        self._outbox = outbox
        self._followers = Followers()
        self._suspects = Suspects(pool, leases)
        self._streams: set[Request] = set()
        self._stream_ended_at = -math.inf

    def submit(self, request: Request, now: float, *, admits: bool) -> None:
        self.requests[request.id] = request
        if request.is_streamed:
            self._streams.add(request)
        self._enqueue(request, now)
        if admits and self.admission.overflow(request):
            self.admit(now)
        if refused := self.admission.overflow(request):
            self.abort(*refused, now)

    def admit(self, now: float) -> None:
        admission = self.admission
        if not admission.queued or not self.pool.members:
            return
        has_streams = self._streams or now < self._stream_ended_at + _STREAMS_RETURN_S
        admission.limit_calls(self.pool.served_in(CALL_SHARE_S) if has_streams else math.inf)
        room = self.pool.prefill_room()
        while (request := admission.first()) and (room > 0 or admission.outranks_any(request)):
            if admission.is_full:
                if not (preempted := admission.preempted_by(request)):
                    return
                self.retract(preempted, now)
            admission.admit(request)
            request.state, request.since = State.FOLLOWING, now
            if not self._followers.follows(request, self._look_up(request)):
                self._begin(request, now)
                room -= request.num_uncached_tokens

    def plan(self, now: float) -> None:
        if trial := self._suspects.next_trial():
            member, request = trial
            self._suspects.trial = self._grant(member, request, trial_rounds(request), 0.0)
        for member, group in self.pool.plan(now, len(self.admission.running)):
            self._leases.count_group(group)
            for request, (_, ready_at) in group:
                self._grant(member, request, self.pool.lease_rounds, ready_at - now)

    def abort(self, request: Request, abort: Abort, now: float) -> None:
        """The holder of its lease ends the reply, so that the client gets all of its tokens first."""
        request.abort = abort
        if lease := request.lane.lease:
            self._leases.revoke(lease, abort)
        else:
            self.finish(request, now)
            self.aborted.append(request)

    def retract(self, request: Request, now: float) -> None:
        """It gives up its place, and goes back to the queue."""
        self._leave(request, now)
        if lease := request.lane.lease:
            request.state = State.RETRACTING
            self._leases.revoke(lease)
        else:
            self._enqueue(request, now)

    def finish(self, request: Request, now: float) -> None:
        self._leave(request, now)
        request.state = State.FINISHED
        del self.requests[request.id]
        if request.is_streamed:
            self._streams.remove(request)
            self._stream_ended_at = now

    def updated(self, lease: LeaseRecord, update: Update, now: float) -> None:
        request = lease.request
        fitting = min(request.sampling.prompt_length, len(lease.reservation.blocks) * BLOCK_TOKENS)
        if update.num_host_tokens >= fitting:  # also once the lease has ended, and has no blocks
            self._release_followers(request, now)
        if update.end:
            self._suspects.returned(lease)
            if update.end is End.FINISHED and request.state is not State.FINISHED:  # the relay would have said so first
                request.abort = Abort("The end of this reply was lost.", HTTPStatus.INTERNAL_SERVER_ERROR)
            if resume := update.resume:
                resume.retractions += update.end is End.RETRACTED or request.state is State.RETRACTING
                request.resume = resume
            self._returned(request, now)

    def recover(self, lease: LeaseRecord, sent: Sent, now: float) -> None:
        """Its worker has been fenced. The request goes on from the last token that its client has."""
        request = lease.request
        self._leases.close(lease)
        self._release_followers(request, now)
        request.tokens[request.sampling.prompt_length :] = sent.output
        request.lane.hashes.truncate(request.sampling.prompt_length)
        request.resume = sent.resume
        if self._suspects.strike(lease):
            message = f"This request crashes {request.stage} workers."
            request.abort = request.abort or Abort(message, HTTPStatus.INTERNAL_SERVER_ERROR)
        if request.state is State.LEASED:
            self._drafting.restart(request, now)
            self._look_up(request)
        self._returned(request, now)

    def _returned(self, request: Request, now: float) -> None:
        if request.state is State.FINISHED:
            return
        if request.abort:
            self.abort(request, request.abort, now)
        elif request.state is State.RETRACTING:
            self._enqueue(request, now)
        else:
            request.state = State.POOLED
            if request.has_output:
                request.num_uncached_tokens = 0
            if not (self._suspects.detain(request) or self._drafting.holds_back(request, now)):
                self.pool.add(request, request.lane, now, now)

    def _enqueue(self, request: Request, now: float) -> None:
        request.state, request.since = State.QUEUED, now
        self.admission.push(request)

    def _look_up(self, request: Request) -> int:
        """Note what the host cache has of it, and where. Returns the number of tokens."""
        lane = request.lane
        match = self.pool.cache.match(lane.hashes, request.tokens)
        request.num_uncached_tokens = len(request.tokens) - (match.num_tokens if request.reuses_prompt else 0)
        lane.home = lane.ran_on or match.worker or self.pool.holder_of(request.adapter)
        return match.num_tokens

    def _begin(self, request: Request, now: float) -> None:
        request.state = State.POOLED
        self._drafting.begin(request, now)
        if not self._suspects.detain(request):
            self.pool.add(request, request.lane, now, now)

    def _release_followers(self, leader: Request, now: float) -> None:
        for request in self._followers.release(leader):
            if request.state is State.FOLLOWING:
                self._look_up(request)
                self._begin(request, now)

    def _leave(self, request: Request, now: float) -> None:
        self.admission.remove(request)
        self.pool.discard(request)
        self._suspects.discard(request)
        self._drafting.end(request)
        if not request.lane.lease:
            self._release_followers(request, now)

    def _grant(self, member: Member, request: Request, rounds: int | None, ready_in_s: float) -> LeaseRecord:
        record = self._leases.open(self.pool, member, request, request.lane)
        request.state = State.LEASED
        if request.adapter:
            self.pool.note_adapter(member, request.adapter)
        namespace = f"{request.namespace}/{record.id}" if self._policy.restore_full else request.namespace
        namespace += f"@{self.num_weight_updates}" if self.num_weight_updates else ""
        about = request.tokens[:], request.max_length, request.sampling, record.reservation.describe()
        lease = Lease(record.id, request.id, *about, rounds, request.body, namespace, request.resume)
        self._outbox.grants[member.name].leases.append(lease)
        self._drafting.describe(request, lease, ready_in_s)
        return record
