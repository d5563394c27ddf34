"""An emulated worker's process: the production loop, with a model and a link that only wait."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from msgspec.structs import replace

from sglang_nebula.cluster.sockets import Address, Link
from sglang_nebula.core.messages import Outcome, Ready
from sglang_nebula.kv.dma import CHUNK_BYTES, Moved
from sglang_nebula.kv.streams import Event, InlineStream
from sglang_nebula.policy.costs import Profile
from sglang_nebula.policy.settings import Policy
from sglang_nebula.tools.sim.device import Device
from sglang_nebula.tools.sim.relay import relay
from sglang_nebula.tools.sim.scenario import Workload
from sglang_nebula.worker.loop import Worker
from sglang_nebula.worker.sequences import Job


class _WaitingLink:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._in, self._out = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    def restore(self, pages: Sequence[int], slots: Sequence[int]) -> Future[Moved]:
        return self._in.submit(self._carry, len(pages), self._profile.restore_bytes_per_s)

    def write_back(self, slots: Sequence[int], pages: Sequence[int], after: Event) -> Future[Moved]:
        return self._out.submit(self._carry, len(pages), self._profile.write_back_bytes_per_s)

    def close(self) -> None:
        self._in.shutdown()
        self._out.shutdown()

    def _carry(self, tokens: int, bytes_per_s: float) -> Moved:
        num_bytes = tokens * self._profile.token_bytes
        seconds = num_bytes / bytes_per_s + -(-num_bytes // CHUNK_BYTES) * self._profile.round_trip_s
        time.sleep(seconds)
        return Moved(num_bytes, seconds)


def run(argument: tuple[Address, Ready, Workload, Policy]) -> None:
    address, spec, workload, policy = argument
    if delay_s := spec.profile.round_trip_s / 2:
        address = replace(address, endpoint=relay(address.endpoint, delay_s))
    device = Device(address.worker_id, spec, workload, policy)

    def compute(jobs: list[Job]) -> list[Outcome]:
        began = time.perf_counter()
        outcomes, seconds = device.run((job.work, job.ends_turn) for job in jobs)
        time.sleep(max(began + seconds - time.perf_counter(), 0.0))
        return outcomes

    Worker(Link(address), spec, compute, _WaitingLink(spec.profile), InlineStream()).run()
