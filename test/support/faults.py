"""Deterministic fault simulation: the production scheduler and supervisor, with everything going wrong around them.

A seed decides the policy, the pools, the requests and the faults. The faults stop after `FAULTY_S`, and then
every request must finish and all memory must return.
"""

import math
import random
from collections import Counter, defaultdict
from functools import partial
from types import SimpleNamespace

from sglang_nebula.core.messages import Command, Done, Heartbeat, Report, Started, Written
from sglang_nebula.policy.router.supervisor import Fail, Kill, Limits, ResizeError, Start, State, Supervisor
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.stage import Stage
from support.audit import Auditor, over_the_wire
from support.frontend import Frontend, ready
from support.virtual import VirtualCluster, VirtualWorker, plain_decode

FAULTY_S, DEADLINE_S, TICK_S, PAGES = 1.5, 300.0, 0.1, 1500
MAX_DEATHS = 40  # from requests and from large batches
LIMITS = Limits(silence_s=0.5, batch_s=4.0, start_s=0.8, first_wait_s=0.05, longest_wait_s=0.4, stable_s=1.0)


class MortalWorker(VirtualWorker):
    """One process. It goes on after it has been fenced, until it is dead."""

    def __init__(self, cluster, name, spec):
        super().__init__(cluster, name, spec)
        self.dead = self.hung = self.poisoned = False
        self.backlog = None  # while it is frozen
        self.heard = {}  # batch -> its reports that the coordinator has had
        self._outcomes = {}

    def act(self, action):
        if self.backlog is not None:
            self.backlog.append(action)
        elif not self.dead:
            action()

    def thaw(self):
        backlog, self.backlog = self.backlog or [], None
        for action in backlog:
            self.act(action)

    def pages_to_write(self, batch_id):
        return {page for _, _, page in self._writes(*self._outcomes[batch_id])}

    def _compute(self, work):
        poison = self.cluster.clients[work.epoch].poison
        is_poison = poison and poison[0] is self.spec.stage and work.trusted <= poison[1] < work.end
        if (is_poison or len(self.history[-1][1]) > (self.cluster.fatal_size or math.inf)) and not self.dead:
            self.poisoned = True
            self.cluster.crash(self)
        outcome = super()._compute(work)
        if self.spec.stage is Stage.DRAFT:
            tokens = self.held[work.epoch].tokens[: work.end] + (work.assumed or [])
            self.cluster.auditor.drafted(work.epoch, tokens, outcome.tokens, guessed=work.assumed is not None)
        return outcome

    def _finish(self, batch, done):
        self._outcomes[batch.id] = batch, done
        if not self.hung:
            super()._finish(batch, done)

    def _write_back(self, batch, done):
        for epoch, position, page in self._writes(batch, done):
            self.cluster.auditor.landed(self, batch.id, epoch, page, self.held[epoch].kv[position])
        super()._write_back(batch, done)


class FaultyCluster(VirtualCluster):
    def __init__(self, seed):
        rng = random.Random(seed)
        policy = Policy(
            depth=rng.randint(1, 5),
            prefill_chunk=rng.choice([1, 7, 64]),
            restore_full=rng.random() < 0.25,
            draft_context=rng.choice([20, 1000]),
            adaptive=rng.random() < 0.5,
            selective=rng.random() < 0.5,
            overlap=rng.choice(["off", "auto", "on", "on"]),
            draft_priority=rng.choice([None, None, None, 0, 1, 10]),
            draft_prompt=rng.choice([4, 12, 1000, 1000]),
        )
        self.auditor = Auditor(PAGES)
        frontend = Frontend(policy, PAGES, share_prompts=rng.random() < 0.6, ledger=self.auditor)
        delays = {"latency_s": rng.choice([0, 0.005, 0.03]), "copy_s": rng.choice([0.001, 0.05, 0.2])}
        super().__init__(frontend, {}, rng, slowdown=rng.choice([1, 3]), **delays)
        self.core, self.supervisor = frontend.core, Supervisor(frontend.core, LIMITS)
        self.devices = rng.choice([None, None, 1, 2])
        self.make_spec = partial(
            ready,
            batch_limit=rng.choice([1, 3, 8, 12]),
            num_slots=rng.choice([64, 160, 4096]),
            num_rows=rng.choice([2, 64]),
            page_size=rng.choice([1, 4]),
            free_tokens=rng.choice([2, 4096]),
            link=rng.choice([1e5, 1e9]),
            token_limit=rng.choice([6, 1000]),
        )
        self.clients = {}  # by epoch
        self.seen = Counter()  # so that a test can tell that the faults bite
        self.num_faults = rng.choice([0, 4, 12, 30])
        self.fatal_size = rng.choice([None] * 7 + [2])  # a larger batch runs a worker out of memory
        self._looks_up = rng.random() < 0.15  # and so often has fewer proposals than are asked for
        self._verifiers = defaultdict(list)  # by epoch: the authors that have had its input since its last token
        self._losing = False
        for stage in Stage:
            for _ in range(rng.randint(1, 3)):
                self.supervisor.add(stage)

    def run(self):
        rng, began = self.rng, 0.4  # by which time the first workers have loaded
        prompts = [[rng.randrange(50) for _ in range(rng.randint(1, 24))] for _ in range(3)]
        prompts += [each[: rng.randint(1, len(each))] for each in prompts[:2]]
        clients = [self._client(rng.choice(prompts)) for _ in range(12)]
        for client in clients:
            self.at(began + rng.random() * 0.6, partial(self._admit, client, client.prompt))
        faults = [self._kill, self._kill, self._freeze, self._hang, self._lose_report, self._add, self._drain]
        for _ in range(self.num_faults):
            self.at(began + rng.random() * (FAULTY_S - began), rng.choice(faults))
        for _ in range(rng.randrange(6)):
            self.at(began + rng.random(), partial(rng.choice([self._abort, self._retract]), rng.choice(clients)))
        self.at(0.0, self._tick)
        super().run()

        for client in clients:
            assert client.ended or self.frontend.outputs[client.request.epoch] == client.answer
        self.frontend.assert_idle()
        for name in ("reused_lookaheads", "own_tokens", "late_drafts", "breaker_trips"):
            self.seen[name.replace("_", " ")] += getattr(self.core.counters, name)
        assert not any(worker.held for worker in self.workers.values()), "8: a worker holds KV of nothing"
        assert self.num_faults or self.seen["deaths"] or not self.core.counters.stale_reports
        assert self.seen["deaths"] <= self.num_faults + MAX_DEATHS, "workers die without end"

    def num_proposals(self, depth):
        return self.rng.randint(0, depth) if self._looks_up else depth

    # Clients.

    def _client(self, prompt):
        rng = self.rng
        answer = plain_decode(prompt, rng.randint(1, 24))
        poison = (rng.choice(list(Stage)), rng.randrange(len(answer))) if rng.random() < 0.04 else None
        options = {"speculate": rng.random() < 0.8, "rank": rng.randrange(2)}
        options["author"] = rng.choice([Stage.TARGET, *self.core.policy.authors])
        return SimpleNamespace(prompt=prompt, answer=answer, poison=poison, options=options, request=None, ended=False)

    def _admit(self, client, tokens):
        client.request = self.frontend.admit(tokens, len(client.answer) - len(tokens), self.now, **client.options)
        self.clients[client.request.epoch] = client
        self.auditor.admitted(client.request, client.answer)

    def _abort(self, client):
        if client.request and not client.request.removed:
            client.ended = True
            self.frontend.end(client.request)

    def _retract(self, client):
        """Invariant 8: its tokens are all that it needs to go on."""
        if client.request and not client.request.removed:
            self.frontend.end(client.request, cache_output=self.rng.random() < 0.5)
            self._admit(client, client.request.tokens)

    # Faults.

    def _victim(self):
        return self.rng.choice(list(self.workers.values()) or [MortalWorker(self, "", ready(Stage.DRAFT))])

    def _kill(self):
        self.crash(self._victim())

    def _freeze(self):
        worker = self._victim()
        worker.backlog = worker.backlog or []
        self.at(self.now + self.rng.random() * 1.2, worker.thaw)

    def _hang(self):
        self._victim().hung = True

    def _lose_report(self):
        self._losing = True

    def _add(self):
        self.supervisor.add(self.rng.choice(list(Stage)))

    def _drain(self):
        try:
            self.supervisor.drain(self.rng.choice(list(self.supervisor.posts)), self.now)
        except ResizeError:
            self.seen["refused drains"] += 1

    def crash(self, worker):
        if not worker.dead and worker.name:
            worker.dead = True
            for page in self.auditor.being_written(worker):
                worker.arena[page] = "torn"
            self.at(self.now + self.rng.random() * TICK_S, partial(self._reap, worker))

    # The caller's part around the supervisor.

    def _tick(self):
        for worker in self.workers.values():
            if worker.name in self.core.workers:
                worker.act(partial(self.report, worker, Heartbeat()))
        self._obey()
        states = {post.state for post in self.supervisor.posts.values()} - {State.READY, State.FAILED}
        is_sick = any(each.dead or each.backlog is not None for each in self.workers.values())
        if self.now < FAULTY_S or self.core.requests or self.core.has_batches or states or is_sick:
            assert self.now < DEADLINE_S, "no progress after the faults stopped"
            self.at(self.now + TICK_S, self._tick)

    def _obey(self):
        for order in self.supervisor.review(self.now):
            match order:
                case Start(name):
                    self._start(name)
                case Kill(name, reason):
                    self.seen[reason] += 1
                    self._fence(self.workers[name])
                    self.at(self.now + self.rng.choice([0, 0.1, 0.6]), partial(self.crash, self.workers[name]))
                case Fail(request):
                    client, verifiers = self.clients[request.epoch], self._verifiers[request.epoch]
                    lost = {each for each in verifiers if each.fenced or each.name not in self.core.workers}
                    assert len(lost) >= 3, "failed before three deaths"
                    assert client.poison or not verifiers[-1].poisoned, "failed by another's crash"
                    self.seen["failed requests"] += 1
                    self._abort(client)

    def _start(self, name):
        stage, number = name.split("-")
        spec = self.make_spec(Stage(stage), device=self.devices and str(int(number) % self.devices))
        worker = self.workers[name] = MortalWorker(self, name, spec)
        self.at(self.now + self.rng.random() * 0.3, partial(worker.act, partial(self.report, worker, spec)))

    def _fence(self, worker):
        worker.fenced = True
        self.auditor.fenced(worker)

    def _reap(self, worker):
        self._fence(worker)
        self.auditor.gone(worker)
        self.seen["deaths"] += 1
        self.seen["deaths under a batch"] += bool(worker.held)
        del self.workers[worker.name]
        self.supervisor.exited(worker.name, "died", self.now)
        self.frontend.collect()
        self._obey()

    # The network.

    def send(self, worker, command):
        self.auditor.sent(worker, command, self.core)
        for work in getattr(command, "work", ()):
            if worker.spec.stage is self.clients[work.epoch].options["author"]:
                self._verifiers[work.epoch].append(worker)
        super().send(worker, over_the_wire(command, Command))

    def report(self, worker, report):
        if self._losing and isinstance(report, Started | Done | Written):
            self._losing = False
        elif not worker.dead:
            super().report(worker, over_the_wire(report, Report))

    def deliver(self, worker, report):
        is_of_a_batch = isinstance(report, Started | Done | Written)
        if self.num_faults and self.now < FAULTY_S and self.rng.random() < 0.05:
            self.at(self.now + self.rng.random() * 0.5, partial(self.deliver, worker, report))
        if self.workers.get(worker.name) is not worker and not is_of_a_batch:
            return  # the hub's check of generations. The scheduler must see through the rest by itself.
        is_fresh = is_of_a_batch and not worker.fenced and self._is_next(worker, report)
        if is_fresh:
            self.auditor.arrived(worker, report)
        before = self.core.counters.stale_reports
        verdicts = self.supervisor.receive(worker.name, report, self.now)
        if is_of_a_batch:
            assert self.core.counters.stale_reports - before == (not is_fresh), "6: a stale report is believed"
            self.seen["stale reports"] += not is_fresh
        for verdict in verdicts:
            self.auditor.committed(verdict.request, verdict.outcome.tokens)
            if verdict.outcome.tokens:
                del self._verifiers[verdict.request.epoch][:-1]
        self.frontend.commit(verdicts)

    def _is_next(self, worker, report):
        """Whether it is the first of its kind for its batch, and follows the one that it should."""
        if isinstance(report, Started) and any(len(each) == 1 for each in worker.heard.values()):
            return False  # the DONE before it was lost
        heard = worker.heard.setdefault(report.batch, [])
        if len(heard) < 3 and type(report) is (Started, Done, Written)[len(heard)]:
            heard.append(report)
            return True
        return False


def run_seed(seed):
    """Returns what happened, by kind."""
    cluster = FaultyCluster(seed)
    try:
        cluster.run()
    except Exception as error:
        error.add_note(
            f"at {cluster.now:.3f} s; replay with: scripts/test test/core/test_faults.py --seeds {seed}:{seed + 1}"
        )
        raise
    return cluster.seen
