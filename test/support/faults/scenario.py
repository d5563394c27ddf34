"""All that a seed decides before the start."""

import math
from dataclasses import replace

from msgspec import structs

from sglang_nebula.policy.router.admission import QueueLimits
from sglang_nebula.policy.router.records import Request
from sglang_nebula.policy.settings import Policy, headroom
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage
from sglang_nebula.protocol.tokens import pack
from sglang_nebula.protocol.workers import Endpoint
from support.faults.texts import VOCABULARY, Client
from support.specs import ready

_LONGEST_PROMPT, _LONGEST_REPLY = 100, 60


class Scenario:
    def __init__(self, rng):
        self._rng, choice = rng, rng.choice
        restore_full = rng.random() < 0.1
        self.policy = Policy(
            depth=rng.randint(1, 5),
            adaptive=rng.random() < 0.4,
            selective=rng.random() < 0.4,
            overlap=choice(["off", "auto", "on", "on"]),
            answering_stages=choice([(TARGET,)] * 3 + [(TARGET, DRAFT)]),
            draft_context=choice([60, 176, 176]),
            draft_prompt=choice([4, 40, 1000, 1000]),
            prefill_chunk=choice([16, 64, 2048]),
            lease_rounds=1 if restore_full else choice([None, None, None, 1, 3]),
            restore_full=restore_full,
            plain_batch_limit=choice([None, 2]),
        )
        self.queue_limits = QueueLimits(
            running=choice([2, 5, 100, 100]),
            queued=choice([2, math.inf, math.inf]),
            preemption_threshold=choice([0, math.inf]),
        )
        self.arena_tokens = choice([0, 128, 400, 400, 1 << 12])
        self.target_slots = choice([_LONGEST_PROMPT + _LONGEST_REPLY + headroom(5), 400, 4096])
        self.staging_tokens = choice([20, 1000])
        self.cached_prefixes = choice([0, 2, 20])
        self.batches_in_flight = choice([1, 2, 2])
        self.accuracy = choice([20, 80, 95, 100])  # of the draft, in percent
        self.looks_up = rng.random() < 0.15  # and so often has fewer proposals than are asked for
        self.has_near_ties = rng.random() < 0.5
        self.latency_s, self.copy_s = choice([0, 0.002, 0.02]), choice([0.001, 0.01, 0.1])
        self.slowdown = choice([1.2, 3])
        self.num_workers = {stage: rng.randint(1, 3) for stage in Stage}
        self.num_faults = choice([0, 4, 4, 12, 12, 24])
        self.fatal_size = choice([math.inf] * 11 + [2])  # a larger batch runs a worker out of memory
        self._num_devices = choice([None, None, None, 1, 2])
        self._spec = {
            "batch_limit": choice([1, 3, 8, 12]),
            "num_rows": choice([2, 64]),
            "page_size": choice([1, 4]),
            "free_tokens": choice([8, 4096]),
            "token_limit": choice([6, 1000]),
            "round_s": choice([0.01, 0.01, 0.04]),
        }
        prompts = [[rng.randrange(VOCABULARY) for _ in range(rng.randint(1, _LONGEST_PROMPT))] for _ in range(3)]
        self._prompts = prompts + [each[: rng.randint(1, len(each))] for each in prompts[:2]]
        self._has_ranks, self._has_poison = rng.random() < 0.5, rng.random() < 0.25
        self._draft_slots = choice([self.policy.draft_context, self.policy.draft_context + 40, 4096])
        if rng.random() < 0.3 and not self.policy.regroups_every_round:  # for which a launch always makes a pool
            placement = choice(["target", "auto", "auto"])
            self.policy = replace(
                self.policy,
                draft_placement=placement,
                answering_stages=(TARGET,),
                may_queue=self.policy.overlap != "off",
            )
            self.num_workers = {TARGET: rng.randint(1, 5)}
        self.is_calm = rng.random() < 0.15  # nothing goes wrong, and nothing is slow or full
        if self.is_calm:
            self.num_faults, self.fatal_size, self._has_poison = 0, math.inf, False
            self.latency_s, self.copy_s, self._spec["round_s"] = 0.002, 0.01, 0.01
            self._draft_slots, self._spec["num_rows"] = 4096, 64  # a drafter that has to recompute is rightly late
            self.staging_tokens = 1000  # or a device may rightly wait for many short write-backs in a row

    def spec(self, name, generation):
        stage, number = name.split("-")
        holds_drafter = self.policy.draft_placement != "pool"
        devices = (str(int(number) % self._num_devices),) if self._num_devices else (name,) * holds_drafter
        endpoint, shared = Endpoint(f"{name}/{generation}"), self._spec | {"devices": devices}
        drafter = ready(DRAFT, num_slots=self._draft_slots, endpoint=endpoint, **shared)
        if stage == DRAFT:
            return drafter
        drafter = structs.replace(
            drafter, profile=structs.replace(drafter.profile, shares_contexts=True)
        )  # and so it may queue
        return ready(TARGET, num_slots=self.target_slots, drafter=drafter if holds_drafter else None, **shared)

    def client(self, number):
        rng = self._rng
        prompt, stage = rng.choice(self._prompts), rng.choice([TARGET, *self.policy.answering_stages])
        if rng.random() < 0.3:
            prompt = [*prompt[:-1], rng.randrange(VOCABULARY)]
        max_length = len(prompt) + rng.randint(1, rng.choice([8, 24, _LONGEST_REPLY]))
        length = rng.choice([max_length, rng.randint(len(prompt) + 1, max_length)])
        request = Request(
            number,
            pack(prompt),
            max_length,
            Sampling(prompt_length=len(prompt)),
            namespace=rng.choice(["", "", "", "salt"]),
            stage=stage,
            speculate=stage is TARGET and rng.random() < 0.85,
            reuses_prompt=rng.random() < 0.9,
            rank=rng.randrange(3) * self._has_ranks,
            call=rng.choice([None, "a batch", "a batch"]),
            is_streamed=rng.random() < 0.2,
        )
        is_poison = self._has_poison and rng.random() < 0.15
        poison = (rng.choice(list(Stage)), rng.choice([rng.randrange(length), length - 2])) if is_poison else None
        return Client(self, request, prompt, length, rng.choice([1, 1, 50]), poison)
