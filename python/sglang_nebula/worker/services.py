"""Brings a worker with a model from loaded weights to the point where it can serve, or be profiled."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import msgspec
from tqdm import tqdm

from sglang_nebula.cluster.remote_metrics import MetricsReader
from sglang_nebula.cluster.sites import RankInfo
from sglang_nebula.cluster.turns import take_turn
from sglang_nebula.kv.arena import Arena, HostArena
from sglang_nebula.kv.dma import DmaWorker
from sglang_nebula.kv.proxy import Permit
from sglang_nebula.kv.streams import current_stream
from sglang_nebula.launch.deployment import Assignment
from sglang_nebula.policy.costs import Profile
from sglang_nebula.policy.worker.usage import Usage
from sglang_nebula.protocol.stage import TARGET
from sglang_nebula.protocol.workers import Needs, Ready
from sglang_nebula.worker.calibration import THOROUGH, Calibration, Rehearsal
from sglang_nebula.worker.mailbox import Mailbox
from sglang_nebula.worker.model import Model
from sglang_nebula.worker.ranks import Ranks
from sglang_nebula.worker.replicas import ReplicaMailbox
from sglang_nebula.worker.transfers import Transfers

logger = logging.getLogger(__name__)


class Services(NamedTuple):
    """What a worker's loop works with."""

    spec: Ready
    model: Model
    mailbox: Mailbox
    transfers: Transfers
    ranks: Ranks  # of its replica
    usage: Usage


@contextmanager
def alone_on_device(turn: int | None, ranks: Ranks) -> Iterator[None]:
    """For timing. Only the first rank takes a turn."""
    with nullcontext() if turn is None else take_turn(turn):
        ranks.share(None)  # on the host, as waiting in a device's collective would keep that busy
        yield


class Startup:
    def __init__(
        self, assignment: Assignment, model: Model, passes: Rehearsal, ranks: Ranks, arena: int | Permit
    ) -> None:
        """`arena` is a descriptor, or a permit to reach it on another machine."""
        self._assignment, self._model, self._ranks = assignment, model, ranks
        deployment, stage = assignment.deployment, assignment.worker.stage
        self._plan = plan = deployment.stages[stage]
        pool, pages = model.records(), deployment.arena_pages(stage)
        opened: Arena
        if isinstance(arena, int):
            opened = HostArena(arena, pages, pool.tokens.num_bytes, model.device)
        else:
            from sglang_nebula.kv.remote import RemoteArena  # loading NIXL takes time

            opened = RemoteArena(arena, pages, pool.tokens.num_bytes)
        self._calibration = Calibration(
            stage=stage,
            policy=deployment.policy,
            passes=passes,
            stream=current_stream(model.device),
            max_length=plan.length_within(model.num_slots) - deployment.policy.depth,
            max_batch=plan.max_batch,
            max_rows=model.decode_rows,
            num_slots=model.num_slots,
            page_size=model.page_size,
            agree=ranks.share,
            dma=DmaWorker(pool, opened),
            device=model.device,
            spare_pages=range(deployment.arena_tokens + 1, pages + 1),
            ranks=ranks.replica.count,
        )

    def join(
        self, info: RankInfo, turn: int | None, num_rows: int, details: bytes = b"", num_slots: int | None = None
    ) -> Services:
        """Measure a worker that has one model, and tell the router that it is ready."""
        with alone_on_device(turn, self._ranks):
            spec = self.measure(info, num_rows, details, num_slots)
        return self.connect(info, spec)

    def measure(self, info: RankInfo, num_rows: int, details: bytes = b"", num_slots: int | None = None) -> Ready:
        model, plan, stage = self._model, self._plan, self._assignment.worker.stage
        costs = self._costs(is_remote=bool(info.permit))
        # On a CPU, the tokens of one request read its context once, so padding never helps.
        if stage is TARGET and model.device.type != "cpu":
            costs = msgspec.structs.replace(costs, verify_width=model.verify_width)
        policy = self._assignment.deployment.policy
        least_steps = policy.depth if stage is not TARGET and policy.head == "block" else 0
        costs = msgspec.structs.replace(costs, shares_contexts=model.has_round_graphs, least_steps=least_steps)
        batch_limit, token_limit = policy.batch_limits(stage, costs.step, plan.batch_limit, plan.max_batch)
        link = f" through NIXL, with a round trip of {costs.round_trip_s * 1e3:.1f} ms" if info.permit else ""
        logger.info(
            "Ready: a %s step of one token takes %.1f ms; batch limit %d; KV is restored at %.2f GB/s%s",
            *(stage, costs.step(1) * 1e3, batch_limit, costs.restore_bytes_per_s / 1e9, link),
        )
        sizes = batch_limit, num_slots or model.num_slots, num_rows, model.page_size
        token_limit = min(token_limit, model.decode_rows * (model.verify_width if model.has_state else 1))
        pool = self._calibration.dma.pool
        needs = Needs(pool.window, pool.state_pages)
        return Ready(stage, *sizes, costs, token_limit, info.devices, details=details, needs=needs)

    def connect(self, info: RankInfo, spec: Ready, draft_usage: Usage | None = None) -> Services:
        """Tell the router that the worker is ready. `draft_usage` is that of `spec.drafter`."""
        usage = Usage(info.address.worker_id, spec.stage)
        if info.node and self._plan.server_args.get("enable_metrics"):
            usage.take_rises = MetricsReader().take
        kind = Mailbox if self._ranks.replica.count == self._ranks.count else ReplicaMailbox
        return self.services(spec, kind(info.address, spec, usage, self._ranks, draft_usage=draft_usage), usage)

    def services(self, spec: Ready, mailbox: Mailbox, usage: Usage) -> Services:
        transfers = Transfers(self._calibration.dma, mailbox, self._ranks.replica, usage)
        mailbox.copying_since.append(transfers.oldest_start)
        return Services(spec, self._model, mailbox, transfers, self._ranks.replica, usage)

    def write_profile(self, rank: int, descriptor: int) -> None:
        """A thorough Measurement, in JSON. All ranks take part, and the first writes it."""
        title = f"Timing the {self._assignment.worker.stage}"
        with tqdm(total=self._calibration.num_points(), desc=title, unit="point", disable=rank > 0) as bar:
            measurement = replace(self._calibration, effort=THOROUGH, on_point=bar.update).measure()
            bar.update(bar.total - bar.n)
        if rank == 0:
            os.write(descriptor, msgspec.json.encode(measurement))
        self._ranks.share(0.0)  # the first to exit would end the others

    def _costs(self, *, is_remote: bool) -> Profile:
        calibration, known = self._calibration, self._assignment.costs
        round_trip_s = calibration.measure_round_trip() if is_remote else 0.0
        if known is None:
            return msgspec.structs.replace(calibration.measure().costs, round_trip_s=round_trip_s)
        if is_remote:  # what is known is for a mapped arena
            restore, write_back = calibration.measure_link()
            known = msgspec.structs.replace(known, restore_bytes_per_s=restore, write_back_bytes_per_s=write_back)
        calibration.warm_up()
        return msgspec.structs.replace(known, round_trip_s=round_trip_s)
