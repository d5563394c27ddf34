"""No request changes another's tokens, or stops the server. `benchmark/isolation.py` measures the pauses."""

import json
import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from hypothesis import HealthCheck, Phase, given, settings

from support import odd_requests
from support.bystander import Bystander
from support.models import assert_target_chose, small_prompt, teacher_forced
from support.server import launch, nebula_flags, request, wait_for

KEY, ADMIN_KEY = "ordinary-secret", "admin-secret"
ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}


@pytest.fixture(scope="module")
def server(models):
    flags = [
        *nebula_flags(models.llama, models.llama_draft, 1, 1),
        *("--enable-priority-scheduling", "--nebula-target-kv-tokens", 1500, "--enable-metrics"),
        *("--admin-api-key", ADMIN_KEY, "--log-requests", "--log-requests-level", 0, "--crash-dump-folder", "dumps"),
    ]
    with launch(*flags, api_key=KEY, OMP_NUM_THREADS="1") as server:
        yield server


@pytest.fixture(scope="module")
def bystander(server):
    return Bystander(server)


def test_sglangs_own_gauges_describe_this_server(models, server):
    """This comes first, as they must be right from the start."""
    assert [server.metric(f"sglang:spec_num_{name}") for name in ("steps", "draft_tokens")] == [4, 5]
    stored = os.path.getsize(f"{models.llama}/model.safetensors") / 2**30
    assert server.metric("sglang:weight_memory_usage_gb") == pytest.approx(stored, rel=0.1)


def assert_refused(server, body, named):
    reply = server.post("/generate", body)
    assert (reply.status_code, named in reply.text) == (400, True), reply.text[:500]


@pytest.mark.parametrize(
    ("params", "fields"),
    [
        ({"custom_params": [1]}, {}),
        *(({"n": value}, {}) for value in (0, -1, None, 10**7)),
        *(({"stop_token_ids": [value]}, {}) for value in (10**9, -3)),
        *(({"stop_regex": value}, {}) for value in ("(", ["a", "a{99999999999}"])),
        ({"stop": "x" * 2000}, {}),
        ({"stop": list(map(str, range(5000)))}, {}),
        ({"logit_bias": {"five": 1}}, {}),
        ({"stream_interval": 0}, {}),
        ({"top_p": "most"}, {}),
        ({"choice": ["a"]}, {}),
        ({}, {"logprob_start_len": -5}),
        ({}, {"top_logprobs_num": [1, 2]}),
        ({}, {"top_logprobs_num": [], "return_logprob": True}),
        ({}, {"sampling_params": []}),
        ({}, {"rid": ["a"]}),
        ({"stop_regex": [f"(?i){each}" + "[ -\uffff]" * 30 for each in range(32)]}, {}),
        ({}, {"text": []}),
        ({}, {"text": "ab cd " * 350_000}),
    ],
    ids=lambda value: next(iter(value), ""),
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_malformed_field_gets_a_400_that_names_it(server, params, fields, stream):
    assert_refused(server, request([5], 4, fields | {"stream": stream}, **params), next(iter(params | fields)))


@pytest.mark.parametrize(
    "params",
    [
        {"ebnf": "root ::= root"},
        {"json_schema": '{"$ref": "#"}'},
        {"regex": "("},
        {"stop_regex": r"(.*.*.*)*\x00\x01", "ignore_eos": True},
    ],
)
def test_a_pattern_that_cannot_be_followed_fails_only_its_request(server, bystander, params):
    with bystander.streaming():
        assert_refused(server, request([5], 300, **params), next(iter(params)))


def test_a_grammar_that_has_ended_wins_over_the_minimum_length_but_one_that_can_go_on_does_not(server):
    reply = server.generate([5], 30, regex="(yes|no)", min_new_tokens=10)
    assert (reply["text"] in ("yes", "no"), reply["meta_info"]["finish_reason"]["type"]) == (True, "stop")
    assert len(server.generate([5], 30, regex="[0-9]+", min_new_tokens=10, logit_bias={"2": 100})["output_ids"]) == 11


def test_a_slow_grammar_sits_steps_out_and_is_answered_as_a_quick_one_is(server, bystander):
    with bystander.streaming():
        slow = server.generate([5], 14, ebnf="root ::= root root | [a-z ]", logit_bias={"2": -100})
    assert slow["output_ids"] == server.generate([5], 14, regex="[a-z ]+", logit_bias={"2": -100})["output_ids"]


def test_very_many_logprobs_of_a_prompt_are_the_targets(models, server, bystander):
    prompt, fields = small_prompt(300), {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2000}
    with bystander.streaming():
        first, *rows = server.generate(prompt, 1, fields)["meta_info"]["input_top_logprobs"]
    expected = teacher_forced(models.llama, prompt[:-1]).log_softmax(-1)
    assert (first, len(rows), {len(row) for row in rows}) == (None, 299, {2000})
    for row, own in list(zip(rows, expected, strict=True))[::30]:
        values, ids, _ = zip(*row, strict=True)
        assert values == pytest.approx(own.topk(2000).values.tolist(), abs=1e-3)
        assert values == pytest.approx(own[list(ids)].tolist(), abs=1e-3)


def test_a_long_text_is_tokenized_as_a_short_one_is(server):
    assert_refused(server, request("ab cd " * 40_000), "80001 tokens")
    assert server.post("/v1/tokenize", {"model": "m", "prompt": "ab cd " * 40_000}).json()["count"] == 80_001
    chat = {"model": "m", "messages": [{"role": "user", "content": "ab cd " * 40_000}]}
    assert server.post("/v1/messages/count_tokens", chat).json()["input_tokens"] > 80_001


@pytest.mark.parametrize("route", ["/api/chat", "/api/generate"])
def test_ollamas_routes_stream_the_whole_text_and_name_what_is_wrong(server, route):
    def ask(stream, prompt="Hi", **options):
        body = {"model": "m", "prompt": prompt, "messages": [{"role": "user", "content": prompt}], "stream": stream}
        reply = server.post(route, body | {"options": {"num_predict": 9, "seed": 1} | options})
        return reply.status_code, [json.loads(line) for line in reply.content.splitlines()]

    def text(stream):
        return "".join(each.get("response") or each.get("message", {}).get("content", "") for each in ask(stream)[1])

    assert text(True) == text(False) != ""
    for stream in (False, True):
        status, (line,) = ask(stream, top_p=7)
        assert (status, "top_p" in line["error"]) == (400, True)
        assert "context length" in ask(stream, "ab cd " * 40_000)[1][-1]["error"]
        assert "maximum allowed length" in ask(stream, "ab cd " * 1000)[1][-1]["error"]  # of the KV pool


def test_very_many_choices_take_turns_beside_a_stream(server, bystander):
    with bystander.streaming(), ThreadPoolExecutor(1) as thread:
        replies = thread.submit(server.generate, [5], 3, n=600)
        assert wait_for(lambda: (now := server.status()["requests"])["queued"] > 200 and now)["active"] < 300
        texts = [each["output_ids"] for each in replies.result()]
    assert texts == [server.generate([5], 3)["output_ids"]] * 600


def test_an_id_can_be_used_again_at_once_and_an_abort_takes_only_the_id_that_it_names(server):
    list(server.stream([5], 2, {"rid": "r1"}))
    again, longer, doomed = (server.stream([5], 400, {"rid": rid}, ignore_eos=True) for rid in ("r1", "r10", "r"))
    for stream in (again, longer, doomed):
        next(stream)
    server.post("/pause_generation", {"mode": "in_place"}, headers=ADMIN)
    server.post("/abort_request", {"rid": "r"}, headers=ADMIN)
    time.sleep(2.2)  # after which SGLang aborts whichever request has the id of a stream that has ended
    server.post("/continue_generation", {}, headers=ADMIN)
    endings = [list(each)[-1]["meta_info"]["finish_reason"]["type"] for each in (again, longer, doomed)]
    assert endings == ["length", "length", "abort"]


def test_a_high_priority_takes_the_memory_of_low_ones_which_keep_their_text(models, server):
    def send(seed, new_tokens, priority):
        return server.generate(small_prompt(300, seed), new_tokens, {"priority": priority}, ignore_eos=True)

    server.wait_until_idle()
    with ThreadPoolExecutor(3) as threads:
        low = [threads.submit(send, seed, 190, 0) for seed in range(3)]
        wait_for(lambda: server.status()["workers"][-1]["kv_tokens_in_use"] > 900)
        urgent = server.generate(small_prompt(1000, 9), 4, {"priority": 100}, ignore_eos=True)
    assert urgent["meta_info"]["num_retractions"] == 0
    assert sum(each.result()["meta_info"]["num_retractions"] for each in low) >= 2
    for seed, each in enumerate(low):
        assert_target_chose(models.llama, small_prompt(300, seed), each.result()["output_ids"])
    server.wait_until_idle()


def test_odd_requests_get_an_answer_or_a_400(server, bystander):
    @given(odd_requests.batches())
    @settings(max_examples=60, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    def send(batch):
        for (route, body), reply in zip(batch, threads.map(lambda each: server.post(*each), batch), strict=True):
            assert reply.status_code in (200, 400), (route, body, reply.text[:300])
            assert '"status_code":500' not in reply.text, (route, body, reply.text[-300:])
            statuses.append(reply.status_code)

    statuses = []
    with ThreadPoolExecutor(8) as threads, bystander.streaming():
        send()
    assert min(statuses.count(200), statuses.count(400)) > 40
    assert [each["restarts"] for each in server.status()["workers"]] == [0, 0]
    server.wait_until_idle()


def test_no_route_or_log_line_shows_a_key(server):
    routes = "/server_info", "/get_server_info", "/model_info", "/v1/loads", "/v1/models", "/nebula/status", "/metrics"
    replies = [*map(server.get, routes), requests.get(f"{server.url}/nebula/trace", headers=ADMIN, timeout=60)]
    assert {each.status_code for each in replies} == {200}
    assert replies[0].json()["admin_api_key"] == "<redacted>"
    for text in (server.log(), *(each.text for each in replies)):
        assert "-secret" not in text
    assert server.delete("/nebula/workers/draft-0").status_code in (401, 403)


def test_a_regex_whose_mask_takes_minutes_is_refused(server, bystander):
    """Its thread goes on computing, so this comes late."""
    with bystander.streaming():
        assert_refused(server, request([5], 30, regex="([a-z ]{0,60}){0,60}X"), "The regex of this request")
    assert server.generate([5], 8, regex="[0-9]{3}")["text"].isdecimal()


def test_open_streams_end_with_an_error_when_the_router_dies(server):
    """This ends the server, so it comes last."""
    chat = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 600, "ignore_eos": True}
    router = server.status()["router"]["pid"]
    lines = server.post("/v1/chat/completions", chat | {"stream": True}, stream=True).iter_lines()
    stream = server.stream([5], 600, ignore_eos=True)
    next(lines), next(stream)
    os.kill(router, signal.SIGKILL)
    assert list(stream)[-1]["meta_info"]["finish_reason"]["status_code"] == 503
    events = [json.loads(each.removeprefix(b"data: ")) for each in lines if each.startswith(b"data: {")]
    assert events[-1]["error"]["code"] == 503
    assert server.process.wait(30) != 0
    (dump,) = (each.read_bytes() for each in server.directory.glob("dumps/**/*.pkl"))
    assert b"-secret" not in dump
    assert 600 in [each[0].sampling_params["max_new_tokens"] for each in pickle.loads(dump)["requests"]]
