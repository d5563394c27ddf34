"""2D+1T on tiny models. The drafters serve a port of their own, see only a part of a long prompt, and work ahead.

The draft has another name, and a shorter context, than the target.
"""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from sglang_nebula.tools.sweep.servers import free_port
from support import late_results
from support.leftovers import Holdings
from support.models import assert_target_chose, small_prompt
from support.server import Server, concurrently, launch, nebula_flags, request, wait_for

KEPT, DRAFT_CONTEXT, OUTAGE_S, RUNNING = 32, 128, 3, 6
OVERLAPS = len(os.sched_getaffinity(0)) > 1


@pytest.fixture(scope="module")
def ports(models):
    port = free_port()
    flags = [
        *nebula_flags(models.qwen3, models.qwen3_draft, 2, 1),
        *("--nebula-draft-port", port, "--nebula-draft-prompt-tokens", KEPT, "--max-total-tokens", 4000),
        *("--nebula-overlap", "on" if OVERLAPS else "off", "--nebula-outage-timeout", OUTAGE_S),
        *(
            "--max-running-requests",
            RUNNING,
            "--nebula-draft-running-requests",
            RUNNING,
            "--enable-priority-scheduling",
        ),
        *("--forward-hooks", late_results.HOOKS),
    ]
    with launch(*flags, api_key="key") as server:
        wait_for(lambda: server.log().count("fired up") == 2)
        yield server, Server(server.process, port, server.directory, "key")


@pytest.fixture
def server(ports):
    return ports[0]


@pytest.fixture
def draft(ports):
    return ports[1]


def drafters(server):
    return [each for each in server.status()["workers"] if each["role"] == "draft"]


def generate(port, model, index, length=12, new_tokens=40):
    """Greedy or seeded, and checked against `model`."""
    options = {"temperature": index % 2, "frequency_penalty": 0.2}
    reply = port.generate(small_prompt(length, index), new_tokens, sampling_seed=index, ignore_eos=True, **options)
    assert len(reply["output_ids"]) == new_tokens
    assert_target_chose(model, small_prompt(length, index), reply["output_ids"], seed=index, **options)
    return reply["meta_info"]


@pytest.mark.skipif(not OVERLAPS, reason="needs a core for each stage")
def test_drafts_made_during_a_verification_are_reused_or_rolled_back_and_change_no_text(models, server):
    for index in range(4):
        generate(server, models.qwen3, index, new_tokens=90)
    assert min(server.status()["overlap"].values()) > 0


@pytest.mark.skipif(not OVERLAPS, reason="needs a core for each stage")
def test_drafts_that_come_in_time_are_picked_on_the_device_and_change_no_text(models, server):
    patient, picked = server.directory / late_results.PATIENT, server.directory / late_results.PICKED
    patient.touch()
    try:
        concurrently(lambda index: generate(server, models.qwen3, index, new_tokens=70 + 9 * index), range(2))
    finally:
        patient.unlink()
    assert picked.exists()


def test_each_port_answers_the_same_prompts_with_its_own_model(models, server, draft):
    sides = [(server, models.qwen3), (draft, models.qwen3_draft)]
    for _ in range(2):  # cold, and then from the prefix cache
        before = server.status()
        metas = concurrently(lambda index: generate(*sides[index // 6], index % 6), range(12))
        assert server.status()["sharing"]["own_tokens"] - before["sharing"]["own_tokens"] == 6 * 40
    assert [meta["cached_tokens"] for meta in metas] == [11] * 12
    assert ["spec_verify_ct" in meta for meta in metas] == [True] * 6 + [False] * 6
    server.wait_until_idle()


def test_the_draft_port_has_sglangs_api_and_the_drafts_own_limits(models, draft):
    client = openai.OpenAI(base_url=f"{draft.url}/v1", api_key="key")
    assert [each.id for each in client.models.list()] == [models.qwen3_draft]
    chat = {"model": "default", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "temperature": 0}
    chat["messages"].insert(0, {"role": "system", "content": "."})
    chat["extra_body"] = {"regex": "[a-z]{8}"}
    whole = client.chat.completions.create(**chat, logprobs=True, top_logprobs=2).choices[0]
    chunks = client.chat.completions.create(**chat, stream=True)
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == whole.message.content
    assert (len(whole.message.content), len(whole.logprobs.content[0].top_logprobs)) == (8, 2)

    assert [draft.get(path).status_code for path in ("/health", "/server_info", "/v1/loads")] == [200] * 3
    assert Server(None, draft.port, None, None).get("/v1/models").status_code == 401
    assert draft.post("/generate", request(small_prompt(DRAFT_CONTEXT))).status_code == 400
    assert draft.post("/pause_generation", {}).status_code == 400
    assert draft.post("/generate", request([330])).status_code == 400, "a token that only the target has"
    assert len(draft.generate(small_prompt(100), None, ignore_eos=True)["output_ids"]) == DRAFT_CONTEXT - 100


@pytest.mark.parametrize("flooded", [0, 1])
def test_a_backlog_on_one_port_does_not_hold_up_the_other(ports, flooded):
    prompts = [small_prompt(4, index) for index in range(40 * RUNNING)]
    with ThreadPoolExecutor(1) as thread:
        backlog = thread.submit(ports[flooded].generate, prompts, 120, ignore_eos=True)
        wait_for(lambda: ports[0].status()["requests"]["queued"] > 30 * RUNNING)
        assert len(ports[1 - flooded].generate(small_prompt(4), 4, regex=f"[a-c]{{{4 + flooded}}}")["text"]) > 1
        requests = ports[0].status()["requests"]
        assert (requests["active"] <= RUNNING, requests["queued"] > RUNNING) == (True, True)
        ports[flooded].post("/abort_request", {"abort_all": True})
    assert len(backlog.result()) == len(prompts)
    ports[0].wait_until_idle()


def test_a_priority_preempts_only_on_its_own_port(server, draft):
    def send(port, count, length, priority):
        replies = port.generate([small_prompt(4)] * count, length, {"priority": priority}, ignore_eos=True)
        return sum(reply["meta_info"]["num_retractions"] for reply in replies)

    with ThreadPoolExecutor(2) as threads:
        lowest, low = threads.submit(send, server, 2, 400, 0), threads.submit(send, draft, RUNNING, 120, 20)
        wait_for(lambda: server.status()["requests"]["active"] == 2 + RUNNING)
        send(draft, 1, 4, 100)
    assert (lowest.result(), low.result()) == (0, 1)


@pytest.mark.parametrize("aborted", [0, 1])
def test_an_abort_stays_on_its_port(ports, aborted):
    server, lengths = ports[0], (500, 120)
    streams = [
        port.stream(small_prompt(4), length, {"rid": f"same{aborted}"}, ignore_eos=True)
        for port, length in zip(ports, lengths, strict=True)
    ]
    for stream in streams:
        next(stream)
    server.post("/pause_generation", {"mode": "in_place"})
    try:
        assert server.status()["requests"]["active"] == 2
        ports[aborted].post("/abort_request", {"rid": f"same{aborted}"})
        wait_for(lambda: server.status()["requests"]["active"] < 2)
    finally:
        server.post("/continue_generation", {})
    reasons = [list(stream)[-1]["meta_info"]["finish_reason"]["type"] for stream in streams]
    assert (reasons[aborted], reasons[1 - aborted]) == ("abort", "length")
    server.wait_until_idle()


def test_a_prompt_past_the_drafts_context_is_compressed_and_the_target_sees_all_of_it(models, server):
    def run(index):
        return generate(server, models.qwen3, index, length=300)

    assert all(meta["spec_num_proposed_drafts"] > 0 for meta in concurrently(run, range(4)))
    assert run(0)["cached_tokens"] == 299
    server.wait_until_idle()


def test_compressed_kv_does_not_reach_a_request_that_shares_its_prompts_start(server):
    """The drafter sees all of the shorter prompt, most of whose pages the longer one has filled."""

    def accepted():
        meta = server.generate(small_prompt(KEPT + 2)[:KEPT], 40, ignore_eos=True)["meta_info"]
        return meta["spec_num_correct_drafts"] / meta["spec_num_proposed_drafts"], meta["cached_tokens"]

    server.post("/flush_cache")
    cold, _ = accepted()
    server.post("/flush_cache")
    server.generate(small_prompt(KEPT + 2), 8, ignore_eos=True)
    warm, cached = accepted()
    assert (cached, cold > 0.5, warm > cold - 0.15) == (KEPT - 1, True, True)


def test_targets_go_on_without_late_drafts_and_ask_again_later(models, server):
    pids, before = [each["pid"] for each in drafters(server)], server.status()["sharing"]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        began = time.monotonic()
        assert generate(server, models.qwen3, 0, new_tokens=100)["spec_num_proposed_drafts"] == 0
        assert time.monotonic() - began < 8, "before the drafters are fenced"
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
    after = server.status()["sharing"]
    assert after["breaker_trips"] > before["breaker_trips"]
    assert 3 <= after["late_drafts"] - before["late_drafts"] < 50
    wait_for(lambda: generate(server, models.qwen3, 0)["spec_accept_length"] > 1.5)


def test_own_requests_outlive_a_drafter_and_get_a_503_when_none_comes_back(models, server, draft):
    streams = [draft.stream(small_prompt(4, index), 120, ignore_eos=True) for index in range(4)]
    pids = [each["pid"] for each in drafters(server)]
    concurrently(next, streams)
    os.kill(pids[0], signal.SIGKILL)
    for index, stream in enumerate(streams):
        assert_target_chose(models.qwen3_draft, small_prompt(4, index), list(stream)[-1]["output_ids"])

    wait_for(lambda: [each["state"] for each in drafters(server)] == ["ready"] * 2)
    for each in drafters(server):
        os.kill(each["pid"], signal.SIGKILL)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(draft.post, "/generate", request(small_prompt(4)))
        wait_for(lambda: server.signal_loading("draft", signal.SIGSTOP) or waiting.done())
    assert (waiting.result().status_code, "No draft worker" in waiting.result().text) == (503, True)
    assert (draft.get("/health").status_code, server.get("/health").status_code) == (503, 200)
    generate(server, models.qwen3, 1)
    for each in drafters(server):
        os.kill(each["pid"], signal.SIGCONT)
    wait_for(lambda: draft.get("/health").status_code == 200)


def test_sigterm_finishes_the_draft_ports_requests_too(server, draft):
    """This ends the server, so it comes last. The frozen drafters hold the request until the main port has drained."""
    wait_for(lambda: [each["state"] for each in drafters(server)] == ["ready"] * 2)
    holdings, pids = Holdings(server), [each["pid"] for each in drafters(server)]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(draft.generate, small_prompt(4), 20, ignore_eos=True)
        wait_for(lambda: server.status()["requests"]["active"])
        server.process.terminate()
        wait_for(lambda: "Remaining number of requests 1" in server.log(), 8)
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
    assert len(reply.result()["output_ids"]) == 20
    assert server.process.wait(60) in (0, -signal.SIGTERM)
    holdings.assert_gone()
