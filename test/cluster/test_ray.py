"""A server's fleet on two real Ray nodes, with toy models. One target can reach its KV only through NIXL.

The tests share the cluster, and each leaves it whole for the next.
"""

import contextlib
import os
import random
import signal
import time
from types import SimpleNamespace

import psutil
import pytest
import ray

from sglang_nebula.cluster.on_ray.survey import survey
from sglang_nebula.policy.router.supervisor import Limits, ResizeError, State
from sglang_nebula.launch.deployment import Deployment, DraftService, RayPlan, StagePlan, WorkerPlan
from sglang_nebula.policy.settings import Policy
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.srt.coordinator import fleet as fleet_module
from sglang_nebula.router.status import describe
from support import ray_nodes
from support.frontend import Frontend
from support.toy import logits_after
from support.toy_worker import SLOTS, TABLE

PAGES = 2048


def deployment(address):
    sizes = {"weight_bytes": 0, "token_bytes": 32, "pool_tokens": SLOTS, "spare_pages": 0, "max_length": SLOTS}
    plan = {"server_args": {"model_path": "toy"}, "max_batch": 2, "batch_limit": 2, "costs": None} | sizes
    return Deployment(
        policy=Policy(prefill_chunk=10),
        limits=Limits(silence_s=5),
        stages={DRAFT: StagePlan(ranks=1, **plan), TARGET: StagePlan(ranks=2, **plan)},
        workers=[
            WorkerPlan(stage=stage, devices=(), environment={"OMP_NUM_THREADS": "1"})
            for stage in (DRAFT, TARGET, TARGET)
        ],
        arena_tokens=PAGES,
        max_running_requests=16,
        target_vocab_size=40,
        gpus={},
        draft_service=DraftService({"api_key": "secret"}, 40, None, SLOTS, 0),
        ray=RayPlan(address=address, host="127.0.0.1", resources={DRAFT: {"near": 1}, TARGET: {"info": 1}}),
    )


class Cluster:
    def __init__(self, stack, directory):
        self._stack = stack
        self.address = stack.enter_context(ray_nodes.head(near=1, info=1))
        self.add_far_node()
        self.fleet = fleet_module.Fleet(deployment(self.address), {"SGLANG_MARK": "1", "SECRET": "1"}, directory)
        stack.callback(self.fleet.stop)
        self.frontend = Frontend(self.fleet.core.policy, PAGES)
        self.frontend.core = self.fleet.core
        self.run_until(self.fleet.is_loaded)

    def add_far_node(self):
        self.far_node = self._stack.enter_context(ray_nodes.far_node(self.address, info=1))

    def workers(self):
        return [SimpleNamespace(**each) for each in describe(self.fleet, queued=0, host_tokens_in_use=0)["workers"]]

    def far_target(self):
        [worker] = [each for each in self.workers() if each.kv_through_nixl]
        return worker

    def gates(self):
        return [each for each in psutil.Process().children() if each.name().startswith("gate ")]

    def run_until(self, condition):
        fleet, deadline = self.fleet, time.monotonic() + 180
        while not condition():
            assert time.monotonic() < deadline
            fleet.hub.send_all(fleet.core.plan(time.monotonic()))
            fleet.hub.wait(0.005)
            for verdicts in fleet.receive():
                self.frontend.commit(verdicts)
            assert fleet.supervise() == []
            self.frontend.collect()

    def serve(self, in_mid_stream=lambda: None):
        """Every answer must be the model's own, and all memory must come back."""
        rng, core = random.Random(0), self.fleet.core
        prompts = [[rng.randrange(40) for _ in range(rng.randint(1, 25))] for _ in range(8)]
        requests = [self.frontend.admit(prompt, 60, time.monotonic()) for prompt in prompts]
        far = core.workers.get(next((each.id for each in self.workers() if each.kv_through_nixl), None))
        self.run_until(lambda: len(requests[0].tokens) > len(prompts[0]) + 10 and (not far or far.batches))
        in_mid_stream()
        self.run_until(lambda: not core.requests and not core.has_batches)
        for prompt, request in zip(prompts, requests, strict=True):
            assert len(request.tokens) >= len(prompt) + 60
            expected = [logits_after(TABLE, request.tokens[:at]).argmax() for at in range(len(request.tokens))]
            assert request.tokens[len(prompt) :] == expected[len(prompt) :]
        self.frontend.assert_idle()

    def wait_until_whole(self):
        self.run_until(lambda: [each.state for each in self.workers()] == ["ready"] * 3)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setattr(fleet_module, "_RUNNER", "support.toy_worker")
        yield Cluster(stack, str(tmp_path_factory.mktemp("hub")))


def test_kv_goes_through_nixl_to_the_node_that_cannot_map_it(cluster):
    cluster.serve()
    far = cluster.far_target()
    assert (far.role, len(far.rank_pids), len(cluster.gates())) == ("target", 2, 1)
    assert {copy.kind for copy in cluster.fleet.timeline.copies if copy.worker == far.id} == {"restore", "write-back"}
    assert cluster.frontend.accepted == cluster.frontend.proposed > 0, "the draft is the target"


def test_a_worker_of_more_ranks_is_placed_first(cluster):
    near = [each for each in cluster.workers() if not each.kv_through_nixl]
    born = {each.role: psutil.Process(each.pid).parent().create_time() for each in near}
    assert born["draft"] - born["target"] > 0.2, "which is less than an actor takes to start"


def test_workers_get_sglangs_variables_and_no_others(cluster):
    environment = psutil.Process(cluster.workers()[0].pid).environ()
    assert (environment["SGLANG_MARK"], environment.get("SECRET")) == ("1", None)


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
    cluster.run_until(lambda: cluster.fleet.supervisor.posts["draft-0"].state is State.WAITING)
    assert drafter.status() == psutil.STATUS_ZOMBIE
    with contextlib.suppress(psutil.NoSuchProcess):
        actor.resume()
    cluster.wait_until_whole()


def test_a_worker_fails_with_its_gate_and_comes_back_with_another(cluster):
    [gate] = cluster.gates()
    cluster.serve(lambda: os.kill(gate.pid, signal.SIGKILL))
    cluster.wait_until_whole()
    assert cluster.far_target().restarts == 1
    assert [each != gate for each in cluster.gates()] == [True]


def test_a_silent_worker_on_another_node_has_lost_its_gate_by_the_time_it_wakes(cluster):
    family = psutil.Process(cluster.far_node.pid).children(recursive=True)
    [actor] = [each for each in family if each.name().startswith("ray::NebulaWork")]
    post, frozen = cluster.fleet.supervisor.posts[cluster.far_target().id], [actor, *actor.children()]

    def freeze_until_buried():
        for each in frozen:
            each.suspend()
        cluster.run_until(lambda: post.state is State.WAITING)
        assert cluster.gates() == []
        for each in frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.resume()

    cluster.serve(freeze_until_buried)
    assert "silent" in post.last_failure
    cluster.wait_until_whole()
    cluster.serve()


def test_a_node_that_dies_in_mid_stream_loses_no_request_and_can_be_replaced(cluster):
    lost = cluster.far_target().id
    cluster.serve(cluster.far_node.kill)
    assert cluster.fleet.supervisor.posts[lost].state is not State.READY
    assert cluster.gates() == []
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
    cluster.run_until(lambda: fleet.supervisor.posts[added].state is not State.STARTING)
    assert fleet.supervisor.posts[added].state is State.READY
    cluster.serve()
