"""Real servers with `--use-ray`. Each of their workers imports SGLang for itself, which takes minutes."""

import functools
import os
import signal

import psutil
import pytest

from support import ray_nodes
from support.head_servers import check_batch, head_flags
from support.leftovers import Holdings
from support.loads import migrating, serve_across_a_handover, serve_load
from support.models import assert_target_chose, small_prompt
from support.server import LAUNCH_SERVER, concurrently, launch, nebula_flags, wait_for

pytestmark = pytest.mark.long
PROMPTS = [small_prompt(10 + 6 * index, index) for index in range(8)]
# Ray reads its settings as it is imported, which a forked server would have behind it.
launch_afresh = functools.partial(launch, command=LAUNCH_SERVER)


def assert_exact_under_load(models, server):
    for prompt, reply in zip(PROMPTS, serve_load(server, PROMPTS, 30, stagger_s=0.02), strict=True):
        assert_target_chose(models.small, prompt, reply["output_ids"])


def assert_sglangs_metrics_count_each_token_once(server):
    """A reply's length may cut its last verdict short."""
    tokens = server.status()["scheduler"]["rounds"] + server.status()["scheduler"]["accepted"]
    wait_for(lambda: 0.9 * tokens < server.metric("sglang:realtime_tokens_total", mode="decode") <= tokens)
    assert server.metric("sglang:queue_time_seconds_count", tp_rank="0") >= len(PROMPTS)


def assert_streams_survive(models, server, fault):
    streams = [server.stream(prompt, 120, ignore_eos=True) for prompt in PROMPTS]
    concurrently(next, streams)
    fault()
    assert server.status()["requests"]["active"] > 0
    for prompt, stream in zip(PROMPTS, streams, strict=True):
        tokens = list(stream)[-1]["output_ids"]
        assert len(tokens) == 120
        assert_target_chose(models.small, prompt, tokens)
    server.wait_until_idle()


def test_two_nodes_give_the_targets_tokens_and_survive_the_loss_of_one(models):
    flags = [
        *nebula_flags(models.small, models.small_draft, 2, 2),
        *("--use-ray", "--tp-size", 2, "--nebula-target-batch", 2, "--nebula-kv-restore", "full", "--enable-metrics"),
        *("--nebula-draft-resources", '{"drafts": 1}', "--nebula-target-resources", '{"verifies": 1}'),
    ]
    with (
        ray_nodes.head(drafts=1, verifies=1) as address,
        ray_nodes.far_node(address, drafts=1, verifies=1) as far_node,
        launch_afresh(*flags, RAY_ADDRESS=address, **ray_nodes.credentials()) as server,
    ):
        far = [each for each in server.status()["workers"] if each["kv_through_nixl"]]
        assert [(each["role"], len(each["rank_pids"])) for each in far] == [("draft", 1), ("target", 2)]
        with migrating(server):
            assert_exact_under_load(models, server)
        assert_sglangs_metrics_count_each_token_once(server)
        events = server.get("/nebula/trace?seconds=600").json()["traceEvents"]
        names = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
        assert {names[each["pid"]] for each in events if each["name"] == "restore"} >= {each["id"] for each in far}

        assert_streams_survive(models, server, far_node.kill)
        states = {each["id"]: each["state"] for each in server.status()["workers"]}
        assert sorted(name for name in states if states[name] != "ready") == [each["id"] for each in far]
        assert server.get("/health").status_code == 200


def test_a_ray_that_the_server_starts_is_private_and_ends_with_it(models):
    flags = "--use-ray", "--nebula-target-batch", 2, "--enable-metrics"
    with launch_afresh(*nebula_flags(models.small, models.small_draft, 1, 1), *flags) as server:
        assert_exact_under_load(models, server)
        assert_sglangs_metrics_count_each_token_once(server)
        target = server.status()["workers"][1]
        assert (target["node"], target["kv_through_nixl"]) == ("127.0.0.1", False)
        assert_streams_survive(models, server, lambda: os.kill(target["pid"], signal.SIGKILL))
        assert "signal 9" in server.status()["workers"][1]["last_failure"]

        assert server.post("/nebula/workers", {"role": "target"}).json() == {"id": "target-1"}
        wait_for(lambda: [each["state"] for each in server.status()["workers"]] == ["ready"] * 3, 200)
        assert_exact_under_load(models, server)
        for prompt, tokens in zip(PROMPTS[:2], serve_across_a_handover(server, PROMPTS[:2], 120), strict=True):
            assert_target_chose(models.small, prompt, tokens)

        holdings = Holdings(server)
        connections = [each for process in holdings.processes for each in process.net_connections()]
        listening = {each.laddr.ip.removeprefix("::ffff:") for each in connections if each.status == psutil.CONN_LISTEN}
        assert listening == {"127.0.0.1"}
        server.process.kill()
        holdings.assert_gone()


def test_a_head_reads_the_hidden_states_of_a_target_on_another_node(heads):
    target, flags = head_flags(heads, "eagle3")
    flags += ["--spec-mode", "nebula", "--use-ray", "--nebula-depth", "fixed"]
    flags += ["--nebula-draft-resources", '{"drafts": 1}', "--nebula-target-resources", '{"verifies": 1}']
    with (
        ray_nodes.head(drafts=1) as address,
        ray_nodes.far_node(address, verifies=1),
        launch_afresh(*flags, RAY_ADDRESS=address, **ray_nodes.credentials()) as server,
    ):
        check_batch(server, target, 60)
        status = server.status()
        assert [each["kv_through_nixl"] for each in status["workers"]] == [False, True]
        assert min(status["features"]["read_bytes"], status["scheduler"]["accepted"]) > 0
        assert "Cannot reach" not in server.log()
