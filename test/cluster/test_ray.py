"""A server's fleet on two real Ray nodes, with toy models. One target can reach its KV only through NIXL.

The tests share the cluster, and each leaves it whole for the next.
"""

import contextlib
import os
import random
import signal
import time
from types import SimpleNamespace

import msgspec
import psutil
import pytest
import ray
from prometheus_client.multiprocess import MultiProcessCollector

from sglang_nebula.cluster.on_ray.survey import survey
from sglang_nebula.cluster.remote_metrics import FOLDER_VARIABLE
from sglang_nebula.cluster.sockets import Listener
from sglang_nebula.launch.deployment import Deployment, RayPlan, Service, StagePlan, WorkerPlan
from sglang_nebula.policy.router.admission import QueueLimits
from sglang_nebula.policy.router.records import Request
from sglang_nebula.policy.router.router import Router
from sglang_nebula.policy.router.supervisor import Limits, ResizeError, WorkerState
from sglang_nebula.policy.settings import Policy
from sglang_nebula.policy.streams import Streams
from sglang_nebula.protocol.leases import Progress, Resume
from sglang_nebula.protocol.routes import RELAY, ToRelay
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.protocol.streams import Finished
from sglang_nebula.protocol.tokens import pack
from sglang_nebula.router.fleet import Fleet, local_site
from sglang_nebula.router.status import Gauges, describe
from support import ray_nodes
from support.toy_worker import SLOTS, TOKEN_BYTES, VOCABULARY, plain_text

PAGES, NEW_TOKENS = 2048, 100


def deployment(address):
    sizes = {"weight_bytes": 0, "token_bytes": TOKEN_BYTES, "pool_tokens": SLOTS, "spare_pages": 1, "max_length": SLOTS}
    plan = {"server_args": {"model_path": "toy"}, "max_batch": 2, "batch_limit": 2, "costs": None} | sizes
    plan["function"] = "support.toy_worker:run"
    return Deployment(
        policy=Policy(prefill_chunk=10, lease_rounds=3),
        limits=Limits(silence_s=5),
        stages={DRAFT: StagePlan(ranks=1, **plan), TARGET: StagePlan(ranks=2, **plan)},
        workers=[
            WorkerPlan(stage=stage, devices=(), environment={"OMP_NUM_THREADS": "1"})
            for stage in (DRAFT, TARGET, TARGET)
        ],
        arena_tokens=PAGES,
        max_running_requests=16,
        target_vocab_size=VOCABULARY,
        gpus={},
        services={DRAFT: Service("draft", "", {"api_key": "secret"}, 0)},
        ray=RayPlan(address=address, host="127.0.0.1", resources={DRAFT: {"near": 1}, TARGET: {"info": 1}}),
    )


class Cluster:
    """This process plays both the router and the relay."""

    def __init__(self, stack, directory):
        self._stack = stack
        self.address = stack.enter_context(ray_nodes.head(near=1, info=1))
        self.add_far_node()
        plan, environment = deployment(self.address), {"SGLANG_MARK": "1", "SECRET": "1"}
        self._relay, self._streams, self._texts = Listener(ToRelay), Streams(), {}
        stack.callback(self._relay.close)
        self.router = Router(plan.policy, PAGES, {TARGET: QueueLimits()}, self._relay.listen_on(plan.ray.host))
        self.fleet = Fleet(plan, local_site(plan, environment), self.router, environment, directory)
        stack.callback(self.fleet.stop)
        self.run_until(self.fleet.is_loaded)

    def add_far_node(self):
        self.far_node = self._stack.enter_context(ray_nodes.far_node(self.address, info=1))

    def workers(self):
        gauges = Gauges(active=0, queued=0, host_tokens_in_use=0, pool_depths={}, counters=self.router.counters)
        return [SimpleNamespace(**each) for each in describe(self.fleet, gauges)["workers"]]

    def far_target(self):
        [worker] = [each for each in self.workers() if each.kv_through_nixl]
        return worker

    def proxies(self):
        return [each for each in psutil.Process().children() if each.name().startswith("proxy ")]

    def run_until(self, condition):
        fleet, router, deadline = self.fleet, self.router, time.monotonic() + 180
        while not condition():
            assert time.monotonic() < deadline
            for address, message in router.plan(time.monotonic()):
                if address == RELAY:
                    router.receive(self._streams.fence(message), time.monotonic())
                else:
                    fleet.hub.send(address, message)
            fleet.hub.wait(0.002)
            for _, message in fleet.receive():
                router.receive(message, time.monotonic())
            self._pass_on()
            fleet.supervise()
            assert list(router.take_aborted()) == []

    def serve(self, in_mid_stream=lambda: None):
        """Every answer must be the model's own, and all memory must come back."""
        rng, router, first = random.Random(len(self._texts)), self.router, len(self._texts)
        prompts = {first + at: [rng.randrange(VOCABULARY) for _ in range(rng.randint(1, 25))] for at in range(8)}
        for number, prompt in prompts.items():
            self._texts[number] = list(prompt)
            request = Request(number, pack(prompt), len(prompt) + NEW_TOKENS, Sampling(prompt_length=len(prompt)))
            router.submit(request, time.monotonic())
        far = [each.id for each in self.workers() if each.kv_through_nixl and each.state == "ready"]
        self.run_until(lambda: len(self._texts[first]) > len(prompts[first]) + 10 and all(map(router.has_work, far)))
        in_mid_stream()
        self.run_until(lambda: not (router.models[TARGET].requests or router.has_leases))
        for number, prompt in prompts.items():
            assert self._texts[number] == plain_text(prompt, len(prompt) + NEW_TOKENS)
        self.run_until(lambda: WorkerState.STOPPING not in [each.state for each in self.workers()])
        assert [len(self._streams), *(cache.num_used_tokens for cache in router.caches.values())] == [0, 0, 0]

    def wait_until_whole(self):
        self.run_until(lambda: [each.state for each in self.workers()] == ["ready"] * 3)

    def _pass_on(self):
        for sender, message in self._relay.receive_from():
            worker, generation = sender.split("/")
            if not self._streams.hears(worker, int(generation)):
                continue
            if isinstance(message, Progress):
                self.router.receive(message, time.monotonic())
                continue
            [request], (tokens, ends) = message.requests, msgspec.msgpack.decode(message.body)
            self._texts[request] += tokens
            self._streams.record(request, pack(tokens), Resume())
            if ends:
                self._streams.finish(request)
                self.router.receive(Finished([request]), time.monotonic())


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv(FOLDER_VARIABLE, str(tmp_path_factory.mktemp("metrics")))  # Ray's nodes inherit it
        yield Cluster(stack, str(tmp_path_factory.mktemp("hub")))


def test_kv_goes_through_nixl_to_the_node_that_cannot_map_it(cluster):
    cluster.serve()
    cluster.fleet.probe()
    cluster.run_until(lambda: cluster.fleet.reports.is_fresh)
    counters, far = cluster.fleet.reports.counters, cluster.far_target()
    assert (far.role, len(far.rank_pids), len(cluster.proxies())) == ("target", 2, 1)
    assert {copy.kind for copy in cluster.fleet.reports.timeline.copies if copy.worker == far.id} == {
        "restore",
        "write-back",
    }
    assert counters.accepted == counters.proposed > 0, "the draft is the target"


def test_a_worker_of_more_ranks_is_placed_first(cluster):
    near = [each for each in cluster.workers() if not each.kv_through_nixl]
    born = {each.role: psutil.Process(each.pid).parent().create_time() for each in near}
    assert born["draft"] - born["target"] > 0.2, "which is less than an actor takes to start"


def test_workers_get_sglangs_variables_and_no_others(cluster):
    environment = psutil.Process(cluster.workers()[0].pid).environ()
    assert (environment["SGLANG_MARK"], environment.get("SECRET")) == ("1", None)


def test_the_metrics_of_every_rank_on_either_node_are_counted_once(cluster):
    def starts():
        samples = [each for family in MultiProcessCollector(None).collect() for each in family.samples]
        return {(each.labels["worker"], each.labels["rank"]): each.value for each in samples}

    ranks = [(each.id, str(rank)) for each in cluster.workers() for rank in range(len(each.rank_pids))]
    cluster.run_until(lambda: len(starts()) == len(ranks) == 5)
    assert starts() == dict.fromkeys(ranks, 1)


def test_nothing_listens_beyond_loopback(cluster):
    addresses = set()
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            addresses |= {each.laddr.ip for each in process.net_connections() if each.status == psutil.CONN_LISTEN}
    assert {each.removeprefix("::ffff:") for each in addresses} == {"127.0.0.1"}


def test_a_survey_finds_each_nodes_resources_and_missing_files(cluster):
    machines = survey(cluster.address, ["/", "/no/such/model"])
    found = sorted((each.is_here, "near" in each.resources, each.missing_paths, each.problem) for each in machines)
    assert found == [(False, False, ("/no/such/model",), None), (True, True, ("/no/such/model",), None)]


def test_a_frozen_worker_beside_the_arena_is_dead_before_it_counts_as_gone(cluster):
    drafter = psutil.Process(cluster.workers()[0].pid)
    actor = drafter.parent()
    for each in (actor, drafter):
        each.send_signal(signal.SIGSTOP)
    cluster.run_until(lambda: cluster.fleet.supervisor.workers["draft-0"].state is WorkerState.WAITING)
    assert drafter.status() == psutil.STATUS_ZOMBIE
    with contextlib.suppress(psutil.NoSuchProcess):
        actor.resume()
    cluster.wait_until_whole()


def test_a_worker_fails_with_its_proxy_and_comes_back_with_another(cluster):
    [proxy] = cluster.proxies()
    cluster.serve(lambda: os.kill(proxy.pid, signal.SIGKILL))
    cluster.wait_until_whole()
    assert cluster.far_target().restarts == 1
    assert [each != proxy for each in cluster.proxies()] == [True]


def test_a_silent_worker_on_another_node_has_lost_its_proxy_by_the_time_it_wakes(cluster):
    family = psutil.Process(cluster.far_node.pid).children(recursive=True)
    [actor] = [each for each in family if each.name().startswith("ray::NebulaWork")]
    record, frozen = cluster.fleet.supervisor.workers[cluster.far_target().id], [actor, *actor.children()]

    def freeze_until_given_up():
        for each in frozen:
            each.suspend()
        cluster.run_until(lambda: record.state is WorkerState.WAITING)
        assert cluster.proxies() == []
        for each in frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.resume()

    cluster.serve(freeze_until_given_up)
    assert "silent" in record.last_failure
    cluster.wait_until_whole()
    cluster.serve()


def test_a_node_that_dies_in_mid_stream_loses_no_request_and_can_be_replaced(cluster):
    lost = cluster.far_target().id
    cluster.serve(cluster.far_node.kill)
    assert cluster.fleet.supervisor.workers[lost].state is not WorkerState.READY
    assert cluster.proxies() == []
    cluster.add_far_node()
    cluster.wait_until_whole()
    assert cluster.far_target().id == lost
    cluster.serve()


def test_a_new_worker_waits_for_the_resources_that_a_drained_one_frees(cluster):
    fleet, drained = cluster.fleet, cluster.far_target().id
    with pytest.raises(ResizeError, match="Ray chooses"):
        fleet.add(TARGET, 0)
    added = fleet.add(TARGET, None)
    cluster.serve(lambda: fleet.supervisor.drain(drained, time.monotonic()))
    cluster.wait_until_whole()
    assert cluster.far_target().id == added
    cluster.serve()


def test_a_new_worker_that_ray_sends_to_a_dead_node_is_placed_again(cluster):
    """Ray takes several seconds to miss a node, and this one has the only free info."""
    fleet, drained = cluster.fleet, cluster.far_target().id
    with ray_nodes.far_node(cluster.address, info=1):
        survey(cluster.address, [])  # so that Ray has reached it
    added = fleet.add(TARGET, None)
    cluster.run_until(lambda: sum(node["Alive"] for node in ray.nodes()) == 2)
    fleet.supervisor.drain(drained, time.monotonic())
    cluster.run_until(lambda: fleet.supervisor.workers[added].state is not WorkerState.STARTING)
    assert fleet.supervisor.workers[added].state is WorkerState.READY
    cluster.serve()
