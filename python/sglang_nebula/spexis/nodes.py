"""A pipeline on several machines, each with its own `launch_server`, as in SGLang.

The first node has the router, which starts and stops the ranks on all of them. Each further node reports several
times a second, and is told which generation of the pipeline should be running.
"""

import logging
import os
import socket
import time
from dataclasses import replace
from multiprocessing.connection import Connection as Pipe
from typing import Any
from uuid import uuid4

import msgspec
import setproctitle
import zmq
from msgspec import Struct

from sglang_nebula.cluster.hub import Address, Hub
from sglang_nebula.cluster.network import interface_with, own_address_towards
from sglang_nebula.cluster.sites import Call, LocalSite, LocalWorker, RankInfo
from sglang_nebula.cluster.sockets import Connection, Listener
from sglang_nebula.compat import process
from sglang_nebula.errors import LaunchError
from sglang_nebula.launch.deployment import Assignment, Deployment, Nodes
from sglang_nebula.protocol.stage import TARGET
from sglang_nebula.protocol.workers import Endpoint
from sglang_nebula.router.fleet import local_site

logger = logging.getLogger(__name__)

_REPORT_S = 0.25
_VACANT_AFTER_S = 3.0  # of silence, after which another process may take a node's place


class Generation(Struct, frozen=True):
    """All that a node's ranks take from the first node."""

    address: Address
    meeting_place: str  # of their collectives
    sizes: dict[str, int]  # SGLang's flags
    max_length: int
    max_batch: int


class Report(Struct):
    node_rank: int
    settings: dict[str, str]
    generation: int = 0  # that it has started last
    pids: list[int] = []
    fate: str | None = None


class Order(Struct):
    generation: Generation | None = None
    refusal: str | None = None


class SpreadWorker:
    """One generation. It has ended once this node's ranks have, since the others can reach nothing of the next."""

    def __init__(self, generation: Generation, local: LocalWorker) -> None:
        self.generation: Generation | None = generation
        self.reports: dict[int, Report] = {}
        self.info, self.wait, self._local = local.info, local.wait, local
        self._fate: str | None = None

    @property
    def pids(self) -> list[int]:
        return [*self._local.pids, *(pid for rank in sorted(self.reports) for pid in self.reports[rank].pids)]

    def has_reached(self, node_rank: int) -> bool:
        return node_rank in self.reports

    def fate(self) -> str | None:
        if self.generation and (ended := next((each for each in self.reports.values() if each.fate), None)):
            self._fate = f"{ended.fate} on node {ended.node_rank}"
            self.kill()
        if fate := self._local.fate():
            self.generation = None
        return fate and (self._fate or fate)

    def kill(self) -> None:
        self.generation = None
        self._local.kill()


class FirstNode:
    def __init__(self, deployment: Deployment, site: LocalSite) -> None:
        assert deployment.nodes
        self._nodes, self._site = deployment.nodes, site
        self._listener: Listener[Report] = Listener(Report)
        try:
            self._listener.socket.bind(f"tcp://{self._nodes.address}")
        except zmq.ZMQError as error:
            self.close()
            raise LaunchError(f"cannot listen on --dist-init-addr {self._nodes.address}: {error.strerror}") from None
        self._heard: dict[int, tuple[str, float]] = {}  # by node: from whom, and when
        self._worker: SpreadWorker | None = None
        logger.info("Waiting at %s for the other nodes", self._nodes.address)

    def start(self, hub: Hub[Any], worker_id: str, assignment: Assignment) -> SpreadWorker:
        plan, (public_key, secret_key) = assignment.deployment.stages[TARGET], zmq.curve_keypair()
        address = msgspec.structs.replace(hub.invite(worker_id, plan.ranks, over_network=True), secret_key=secret_key)
        hub.admit(worker_id, public_key)
        with socket.create_server((self._nodes.host, 0)) as probe:
            meeting_place = f"{self._nodes.host}:{probe.getsockname()[1]}"
        sizes = {name: plan.server_args[name] for name in Nodes.SIZES}
        generation = Generation(address, meeting_place, sizes, plan.max_length, plan.max_batch)
        self._worker = SpreadWorker(generation, _start_ranks(self._site, assignment, generation, self._nodes.host))
        return self._worker

    def answer(self) -> None:
        for name, report in self._listener.receive_from():
            if refusal := self._refusal(name, report):
                logger.error("Refused a node: %s", refusal)
                self._listener.send_to(name, Order(refusal=refusal))
                continue
            if (
                self._worker
                and self._heard.get(report.node_rank, [name])[0] != name
                and self._worker.has_reached(report.node_rank)
            ):
                self._worker.kill()  # the ranks of a node's next server cannot join a meeting that has passed
            self._heard[report.node_rank] = name, time.monotonic()
            generation = self._worker.generation if self._worker else None
            if self._worker and generation and generation.address.generation == report.generation:
                self._worker.reports[report.node_rank] = report
            self._listener.send_to(name, Order(generation))

    def close(self) -> None:
        self._listener.close()

    def _refusal(self, name: str, report: Report) -> str | None:
        """Ranks with other settings would make other decisions."""
        ours, theirs = self._nodes.settings, report.settings
        if differences := [
            f"{each} is {theirs.get(each, 'unset')} on node {report.node_rank} but {ours.get(each, 'unset')} on node 0"
            for each in sorted({*ours, *theirs})
            if ours.get(each) != theirs.get(each)
        ]:
            return "; ".join(differences)
        holder, heard_at = self._heard.get(report.node_rank, (name, 0.0))
        if holder != name and time.monotonic() - heard_at < _VACANT_AFTER_S:
            return f"another server has --node-rank {report.node_rank}"
        return None


def run_node(
    server_args: Any, port_args: Any, environment: dict[str, str], directory: str, keeper: Pipe, ready: Pipe
) -> None:
    """In place of the router, on a further node. It ends when the first node's router does."""
    deployment: Deployment = server_args._deployment
    site, nodes = local_site(deployment, environment), deployment.nodes
    assert nodes
    setproctitle.setproctitle("sglang::nebula_node")
    process.enter(server_args, f" node {nodes.rank}")
    logger.info("Waiting for node 0 at %s", nodes.address)
    connection: Connection[Order] = Connection(Endpoint(f"tcp://{nodes.address}"), uuid4().hex, Order)
    hang_ups = connection.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    report, worker = Report(nodes.rank, nodes.settings), None
    try:
        while not (hang_ups.poll(0) and hang_ups.recv_multipart() and _is_gone(nodes)):
            report.fate = report.fate or (worker.fate() if worker else None)
            connection.send(report)
            time.sleep(_REPORT_S)
            for order in list(connection.receive())[-1:]:
                if order.refusal:
                    raise LaunchError(order.refusal)
                wanted = order.generation.address.generation if order.generation else 0
                if worker and wanted != report.generation:
                    worker.kill()
                    worker.wait()
                if order.generation and wanted != report.generation:
                    if worker is None:
                        ready.send({"status": "ready"})
                    assignment = Assignment(deployment, deployment.workers[0], None)
                    own = own_address_towards(nodes.host, int(order.generation.address.endpoint.rpartition(":")[2]))
                    worker = _start_ranks(site, assignment, order.generation, own)
                    report = Report(nodes.rank, nodes.settings, wanted, worker.pids)
        logger.info("Node 0 has stopped")
    except LaunchError as error:
        logger.error("Node 0 has refused this node: %s", error)
        os._exit(1)
    finally:
        site.close()
        keeper.close()


def _is_gone(nodes: Nodes) -> bool:
    """A connection may also have been reset on the way, and ZeroMQ then makes another."""
    time.sleep(_REPORT_S)
    try:
        own_address_towards(nodes.host, nodes.port)
    except OSError:
        return True
    return False


def _start_ranks(site: LocalSite, assignment: Assignment, generation: Generation, own_address: str) -> LocalWorker:
    """This node's. They meet the others on the network by which the first node is reached."""
    deployment, worker = assignment.deployment, assignment.worker
    plan, nodes = deployment.stages[TARGET], deployment.nodes
    assert nodes
    flags = plan.server_args | generation.sizes | {"dist_init_addr": generation.meeting_place}
    plan = replace(plan, server_args=flags, pool_tokens=generation.sizes["max_total_tokens"])
    plan = replace(plan, max_length=generation.max_length, max_batch=generation.max_batch)
    interface = interface_with(own_address) or "lo"
    interfaces = {name: os.environ.get(name, interface) for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}
    worker = replace(worker, environment=worker.environment | interfaces)
    assignment = replace(assignment, deployment=replace(deployment, stages={TARGET: plan}), worker=worker)
    count = plan.ranks // nodes.count
    infos = [RankInfo(generation.address, nodes.rank * count + each, worker.devices) for each in range(count)]
    return site.start_ranks(Call(plan.function, assignment, worker.environment), infos, [[]] * count)
