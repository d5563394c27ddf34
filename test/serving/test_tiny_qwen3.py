"""1D+1T on a tiny Qwen3 with little memory, started by `sglang serve --config`.

The draft has a shorter context, a vocabulary without the target's padding, and its own dtype.
"""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import requests
import yaml

from sglang_nebula.compat import api
from support import late_results
from support.leftovers import Holdings
from support.loads import serve_load
from support.models import SMALL_VOCAB, assert_target_chose, small_prompt
from support.released import assert_released_interface
from support.server import concurrently, launch, request, wait_for

DRAFT_CONTEXT, ARENA, POOL, RUNNING = 128, 448, 496, 8
NEVER_STOP = {"logit_bias": {"2": -100}}


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "server.yaml"
    settings = {
        "spec-mode": "nebula",
        "speculative-draft-model-path": models.qwen3_draft,
        "nebula-draft-workers": 1,
        "nebula-depth": "fixed",
        "nebula-draft-dtype": "bfloat16",
        "nebula-draft-kv-tokens": 256,
        "nebula-target-kv-tokens": POOL,
        "nebula-target-batch": 4,
        "max-total-tokens": ARENA,
        "max-running-requests": RUNNING,
        "chunked-prefill-size": 32,
        "page-size": 4,
        "schedule-conservativeness": 0.01,
        "enable-priority-scheduling": True,
        "enable-metrics": True,
        "decode-log-interval": 5,
        "forward-hooks": late_results.HOOKS,
    }
    config.write_text(yaml.safe_dump(settings))
    sglang = Path(sys.executable).with_name("sglang")
    with launch("serve", "--model-path", models.qwen3, "--config", config, program=sglang, api_key="key") as server:
        yield server


def test_concurrent_load_gets_the_targets_tokens(models, server):
    prompts = [small_prompt(3 + 5 * index, index) for index in range(12)]
    for prompt, reply in zip(prompts, serve_load(server, prompts, 40, stagger_s=0.02), strict=True):
        assert_target_chose(models.qwen3, prompt, reply["output_ids"])
    assert (server.directory / late_results.OVERLAPPED).exists(), "SGLang's overlap loop never ran two verifications"


def test_status_describes_the_workers_and_needs_the_api_key(server):
    workers = server.status()["workers"]
    assert [(each["id"], each["role"], each["state"], each["kv_tokens"]) for each in workers] == [
        ("draft-0", "draft", "ready", 256),
        ("target-0", "target", "ready", POOL),
    ]
    assert {each["pid"] for each in workers} < {each.pid for each in psutil.Process(server.process.pid).children(True)}
    assert requests.get(f"{server.url}/nebula/status", timeout=30).status_code == 401


def test_sglangs_own_routes_and_metrics_work(server):
    server.generate(small_prompt(5), 60, **NEVER_STOP)
    for path in ("/health", "/health_generate", "/server_info", "/v1/loads", "/v1/models"):
        assert server.get(path).status_code == 200, path
    lines = server.get("/metrics").text.splitlines()
    (accept_length,) = [line for line in lines if line.startswith("sglang:spec_accept_length")]
    assert float(accept_length.split()[-1]) > 1


def test_the_released_routes_fields_and_metrics_are_kept(server):
    assert_released_interface(server)


def test_a_new_weight_version_labels_later_replies(server):
    assert server.post("/update_weight_version", {"new_version": "second"}).status_code == 200
    meta = server.generate(small_prompt(5), 3)["meta_info"]
    assert (meta["weight_version"], [each["version"] for each in meta["weight_versions"]]) == ("second", ["second"])


def relabel(server, version):
    body = {"new_version": version, "abort_all_requests": False}
    assert server.post("/update_weight_version", body).status_code == 200


@pytest.mark.parametrize("event", ["a move", "a failover"])
def test_a_reply_keeps_its_weight_versions_on_another_lease(server, event):
    relabel(server, "old")
    stream = server.stream(small_prompt(20), 400, ignore_eos=True)
    num_old = len(next(stream)["output_ids"])
    server.post("/pause_generation", {"mode": "in_place"})
    try:
        relabel(server, "new")
        if event == "a move":
            server.post("/pause_generation", {"mode": "retract"})
            wait_for(lambda: server.status()["requests"] == {"active": 0, "queued": 1}, 10)
        else:
            os.kill(server.status()["workers"][1]["pid"], signal.SIGKILL)
    finally:
        server.post("/continue_generation", {})
    old, new = list(stream)[-1]["meta_info"]["weight_versions"]
    assert (old["version"], old["start"], new["version"], new["end"]) == ("old", 0, "new", 400)
    assert num_old <= old["end"] == new["start"]


def test_a_request_that_stays_on_its_target_gets_the_new_weight_version_from_there_on(server):
    stream = server.stream(small_prompt(20), 400, ignore_eos=True)
    next(stream)
    server.post("/pause_generation", {"mode": "in_place"})
    relabel(server, "last")
    server.post("/continue_generation", {})
    assert [each["version"] for each in list(stream)[-1]["meta_info"]["weight_versions"]][1:] == ["last"]


@pytest.mark.parametrize("kv", ["restored", "recomputed"])
def test_a_stream_with_logprobs_goes_on_under_another_lease(server, kv):
    stream = server.stream(small_prompt(20), 400, {"return_logprob": True, "logprob_start_len": 0}, ignore_eos=True)
    next(stream), next(stream)
    before = server.status()["workers"][1]["pid"]
    server.post("/pause_generation", {"mode": "retract"})
    try:
        wait_for(lambda: server.status()["requests"] == {"active": 0, "queued": 1}, 10)
        assert kv == "restored" or server.post("/flush_cache").status_code == 200
    finally:
        server.post("/continue_generation", {})
    *_, last = stream
    scored = last["meta_info"]["input_token_logprobs"] + last["meta_info"]["output_token_logprobs"]
    assert [token for _, token, _ in scored] == small_prompt(20) + last["output_ids"]
    assert (len(last["output_ids"]), server.status()["workers"][1]["pid"]) == (400, before)


def queues(server):
    return server.get("/v1/loads").json()["loads"][0]["queues"]


def test_the_gauges_show_priorities_a_pause_and_a_grammar_that_waits(server):
    """The target is frozen until it has been told of the pause too, so the grammar cannot leave its queue."""
    target, fields = server.status()["workers"][1]["pid"], {"priority": 7, "routing_key": "k"}
    with ThreadPoolExecutor(RUNNING + 2) as threads:
        os.kill(target, signal.SIGSTOP)
        try:
            replies = [threads.submit(server.generate, small_prompt(2), 8, fields, regex="[a-c]{2}[x-z]")]
            replies += [threads.submit(server.generate, small_prompt(2), 2, fields) for _ in range(RUNNING - 1)]
            wait_for(lambda: server.status()["requests"]["active"] == RUNNING, 5)
            replies += [threads.submit(server.generate, small_prompt(4), 2, each) for each in ({"priority": -3}, {})]
            wait_for(lambda: server.status()["requests"]["queued"] == 2, 5)
            server.post("/pause_generation", {"mode": "in_place"})
            wait_for(lambda: queues(server)["paused"], 5)
            os.kill(target, signal.SIGCONT)
            wait_for(lambda: server.metric("sglang:num_grammar_queue_reqs") == 1, 10)
            wait_for(lambda: [queues(server)[name] for name in ("waiting", "grammar", "paused")] == [2, 1, RUNNING], 10)
            assert server.metric("sglang:num_paused_reqs") == RUNNING
            for name, expected in [("running", [RUNNING, RUNNING, 0, 0]), ("queue", [2, 0, 1, 1])]:
                priorities = "", "7", "-3", str(-sys.maxsize - 1)
                assert [server.metric(f"sglang:num_{name}_reqs", priority=each) for each in priorities] == expected
            assert server.metric("sglang:decode_sum_seq_lens") == 2 * RUNNING
            assert server.metric("sglang:num_unique_running_routing_keys") == 1
            assert server.metric("sglang:new_token_ratio") > 0
            assert server.metric("sglang:kv_evictable_tokens") > 0
        finally:
            os.kill(target, signal.SIGCONT)
            server.post("/continue_generation", {})
    assert all(each.result()["output_ids"] for each in replies)
    names = "num_running_reqs", "num_queue_reqs", "num_grammar_queue_reqs", "num_paused_reqs"
    wait_for(lambda: not any(server.metric(f"sglang:{name}") for name in names), 10)
    assert server.get("/v1/loads").json()["loads"][0]["disaggregation"]["mode"] == "null"


def test_a_flush_that_waits_holds_up_no_other_call(server):
    stream = server.stream(small_prompt(20), 300, ignore_eos=True)
    next(stream)
    server.post("/pause_generation", {"mode": "in_place"})
    with ThreadPoolExecutor(1) as thread:
        flush = thread.submit(server.post, "/flush_cache?timeout=300")
        time.sleep(0.5)
        try:
            assert (server.status()["requests"]["active"], flush.done()) == (1, False)
        finally:
            server.post("/continue_generation", {})
        assert len(list(stream)[-1]["output_ids"]) == 300
    assert flush.result().status_code == 200


def test_a_call_for_a_part_that_the_server_lacks_is_answered(server):
    assert server.post("/hicache/storage-backend/clear").status_code == 400


@pytest.mark.parametrize("prompt_length", [DRAFT_CONTEXT - 30, DRAFT_CONTEXT - 3, DRAFT_CONTEXT + 30])
def test_the_target_finishes_alone_past_the_drafts_context(models, server, prompt_length):
    reply = server.generate(small_prompt(prompt_length), 60, ignore_eos=True)
    assert len(reply["output_ids"]) == 60
    assert (reply["meta_info"]["spec_num_proposed_drafts"] > 0) == (prompt_length == DRAFT_CONTEXT - 30)
    assert_target_chose(models.qwen3, small_prompt(prompt_length), reply["output_ids"])


def test_tokens_that_only_the_target_has_pass_through(models, server):
    padding, prompt = SMALL_VOCAB + 5, [10, SMALL_VOCAB + 9, 11]
    reply = server.generate(prompt, 20, logit_bias={str(padding): 100}, frequency_penalty=0.1)
    assert reply["output_ids"] == [padding] * 20
    assert_target_chose(models.qwen3, prompt, server.generate(prompt, 20)["output_ids"])


def test_a_pool_smaller_than_the_context_lowers_the_request_limit(models, server):
    refused = server.post("/generate", request(small_prompt(POOL), 1))
    assert (refused.status_code, "exceeds the maximum allowed length" in refused.text) == (400, True)
    reply = server.generate(small_prompt(POOL - 40), 50, ignore_eos=True)
    assert 20 < len(reply["output_ids"]) < 40
    assert_target_chose(models.qwen3, small_prompt(POOL - 40), reply["output_ids"])


def test_requests_are_retracted_when_memory_runs_out_and_all_finish_correctly(models, server):
    def run(seed):
        fields = {"return_logprob": True, "logprob_start_len": 0}
        options = {"temperature": seed % 2, "sampling_seed": seed, "presence_penalty": 0.5}
        return server.generate(small_prompt(10, seed), 1 if seed % 3 == 0 else 70, fields, **options, **NEVER_STOP)

    with ThreadPoolExecutor(1) as thread:
        load = thread.submit(concurrently, run, range(64))
        wait_for(lambda: queues(server)["retracted"] and server.metric("sglang:num_retracted_reqs"))
    replies = load.result()
    assert sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0
    for seed, reply in enumerate(replies):
        ids, meta = reply["output_ids"], reply["meta_info"]
        assert len(ids) == (1 if seed % 3 == 0 else 70)
        assert [token for _, token, _ in meta["input_token_logprobs"] + meta["output_token_logprobs"]] == [
            *small_prompt(10, seed),
            *ids,
        ]
        options = {"temperature": seed % 2, "seed": seed, "presence_penalty": 0.5, "logit_bias": ((2, -100),)}
        assert_target_chose(models.qwen3, small_prompt(10, seed), ids, **options)
    server.wait_until_idle()
    wait_for(lambda: queues(server)["retracted"] == 0, 10)


def test_prompts_that_evict_each_other_wait_for_the_copies_of_the_last(server):
    replies = server.generate([small_prompt(2 * ARENA // 3, seed) for seed in range(24)], 1)
    assert [len(reply["output_ids"]) for reply in replies] == [1] * 24
    server.wait_until_idle()


def test_a_higher_priority_preempts_and_the_lower_one_still_finishes(models, server):
    # These fill every place, but not the target's pool, so only the priority can retract one.
    prompts, slow = [small_prompt(2, seed) for seed in range(RUNNING)], {"nebula_speculate": False}
    with ThreadPoolExecutor(1) as thread:
        low = thread.submit(server.generate, prompts, 50, {"priority": 0}, custom_params=slow, **NEVER_STOP)
        wait_for(lambda: server.status()["requests"]["active"] == RUNNING)
        high = server.generate(small_prompt(3), 8, {"priority": 100})
    assert sum(reply["meta_info"]["num_retractions"] for reply in low.result()) == 1
    assert_target_chose(models.qwen3, small_prompt(3), high["output_ids"])
    for prompt, reply in zip(prompts, low.result(), strict=True):
        assert_target_chose(models.qwen3, prompt, reply["output_ids"], logit_bias=((2, -100),))


def test_aborts_at_every_stage_return_all_memory_and_disturb_no_one(models, server):
    with ThreadPoolExecutor(1) as thread:
        for step in range(16):
            doomed = thread.submit(
                server.generate,
                small_prompt(100, step),
                250,
                {"rid": f"r{step}-", "return_logprob": step % 2 == 1},
                ignore_eos=True,
            )
            wait_for(lambda: any(server.status()["requests"].values()))
            time.sleep(step * 0.004)
            server.post("/abort_request", {"rid": f"r{step}-"})
            # The same prompt, so it would also inherit any bad KV that the abort left in the prefix cache.
            assert_target_chose(
                models.qwen3, small_prompt(100, step), server.generate(small_prompt(100, step), 8)["output_ids"]
            )
            assert doomed.result()["meta_info"]["finish_reason"]["type"] == "abort"
    server.wait_until_idle()


def test_a_disconnect_stops_the_request(server):
    """The pause keeps it from ending of its own accord."""
    stream = server.stream(small_prompt(DRAFT_CONTEXT), 240, ignore_eos=True)
    next(stream)
    server.post("/pause_generation", {"mode": "in_place"})
    stream.close()
    try:
        server.wait_until_idle()
    finally:
        server.post("/continue_generation", {})
    assert server.generate(small_prompt(3), 2)["output_ids"]


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_pause_holds_a_request_and_continue_finishes_it(models, server, mode):
    stream = server.stream(small_prompt(20), 300, ignore_eos=True)
    next(stream)
    assert server.post("/pause_generation", {"mode": mode}).status_code == 200
    try:
        time.sleep(1)
        paused = server.status()
        assert paused["requests"] == {"active": int(mode == "in_place"), "queued": int(mode == "retract")}
        assert (server.post("/flush_cache").status_code == 200) == (mode == "retract")
        time.sleep(0.5)
        assert server.status() == paused
    finally:
        server.post("/continue_generation", {})
    *_, last = stream
    assert len(last["output_ids"]) == 300
    assert_target_chose(models.qwen3, small_prompt(20), last["output_ids"])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"image_data": "data:image/png;base64,AAAA"}, "image_data"),
        ({"return_hidden_states": True}, "return_hidden_states"),
        ({"return_routed_experts": True}, "return_routed_experts"),
        ({"session_params": {"id": "s"}}, "no open session"),
        ({"custom_logit_processor": "{}"}, "custom_logit_processor"),
        ({"lora_path": "adapter"}, "LoRA"),
        ({"input_ids": None, "input_embeds": [[0.0] * 64]}, "input_embeds"),
        ({"sampling_params": {"beam_width": 2}}, "beam_width"),
        ({"sampling_params": {"custom_params": {"nebula_speculate": "no"}}}, "nebula_speculate"),
        ({"input_ids": [1, 10**6]}, "input_ids"),
        ({"input_ids": [-1]}, "input_ids"),
        ({"input_ids": [[1], []]}, "empty"),
        ({"input_ids": None, "text": ""}, "empty"),
        ({"sampling_params": {"max_new_tokens": 4.0}}, "max_new_tokens: invalid type: floating point `4.0`"),
        ({"sampling_params": {"logit_bias": {"5": None}}}, "logit_bias: invalid type: null"),
        ({"return_logprob": True, "top_logprobs_num": 10**6}, "top_logprobs_num"),
        ({"return_logprob": True, "token_ids_logprob": [10**6]}, "token_ids_logprob"),
    ],
)
def test_a_request_that_cannot_be_honoured_gets_a_400_that_names_it(server, fields, named):
    reply = server.post("/generate", request(small_prompt(3), 2, fields))
    assert (reply.status_code, named in reply.text) == (400, True), reply.text
    assert server.generate(small_prompt(3), 2)["output_ids"]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("slow_down", {"forward_sleep_time": 1.0}),
        ("set_internal_state", {"server_args": {}}),
    ],
)
def test_a_route_for_the_one_scheduler_gets_a_400(server, route, body):
    reply = server.post(f"/{route}", body)
    assert (reply.status_code, f"{route} is not supported" in reply.text) == (400, True), reply.text
    assert server.generate(small_prompt(3), 2)["output_ids"]


def test_the_docs_name_all_that_is_refused(request):
    page = (request.config.rootpath / "docs" / "requests.md").read_text()
    assert [name for name in (*api._REFUSED_FIELDS, *api._REFUSED_CALLS) if f"`{name}`" not in page] == []


def test_killing_the_launcher_leaves_nothing_behind_not_even_a_frozen_worker(server):
    """This ends the server, so it comes last."""
    holdings = Holdings(server)
    assert holdings.in_dev_shm
    os.kill(server.status()["workers"][0]["pid"], signal.SIGSTOP)
    server.process.kill()
    holdings.assert_gone()
