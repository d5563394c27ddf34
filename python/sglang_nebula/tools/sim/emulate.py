"""A scenario in real time: the real core, worker loops, processes and sockets, with waits for models and links."""

import contextlib
import functools
import os
import time

import zmq
from msgspec.structs import replace

from sglang_nebula.cluster.network import LOOPBACK
from sglang_nebula.cluster.processes import describe_exit, spawn, stop
from sglang_nebula.cluster.sockets import Hub
from sglang_nebula.core.messages import Heartbeat
from sglang_nebula.tools.sim.host import Host
from sglang_nebula.tools.sim.records import Records
from sglang_nebula.tools.sim.scenario import Scenario
from sglang_nebula.tools.sim.summary import Summary, summarize

_TICK_S = 0.2


def emulate(scenario: Scenario) -> tuple[Summary, Records]:
    host, processes, over_network = Host(scenario), {}, scenario.round_trip_s > 0
    with contextlib.ExitStack() as stack:
        hub = stack.enter_context(contextlib.closing(Hub(host=LOOPBACK if over_network else None)))
        for worker_id, spec in scenario.pooled_workers().items():
            address = hub.invite(worker_id, over_network=over_network)
            if over_network:
                public_key, secret_key = zmq.curve_keypair()
                hub.admit(worker_id, public_key)
                address = replace(address, secret_key=secret_key)
            argument = (address, spec, scenario.workload, scenario.core_policy())
            processes[worker_id] = spawn(f"{__package__}.emulated_worker:run", argument, os.environ)
            stack.callback(stop, processes[worker_id])

        @functools.lru_cache(maxsize=1)  # once in each second
        def check_alive(second: int) -> None:
            for worker_id, process in processes.items():
                if (code := process.poll()) is not None:
                    raise RuntimeError(f"worker {worker_id} {describe_exit(code)}; its own log is above")

        def listen(until: float | None) -> None:
            timeout_s = _TICK_S if until is None else min(max(until - time.monotonic(), 0.0), _TICK_S)
            hub.wait(timeout_s)
            check_alive(int(time.monotonic()))
            for worker_id, report in hub.receive():
                if not isinstance(report, Heartbeat):
                    host.receive(worker_id, report, time.monotonic())
                    hub.send_all(host.core.progress())

        while len(host.core.workers) < len(processes):
            listen(None)
        hub.stop_listening()
        host.start(time.monotonic())
        # A batch reports what it moved after its results, so wait for the last ones too.
        while host.clients.unfinished or any(worker.batches for worker in host.core.workers.values()):
            now = time.monotonic()
            hub.send_all(host.commands(now))
            listen(host.wake_at(now))
    records = host.close()
    return summarize(scenario, records, "emulated"), records
