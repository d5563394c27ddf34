"""Four stages of a tiny Llama with tied embeddings, with an adapter, a length predictor and little memory."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from support import sabotage
from support.leftovers import Holdings
from support.models import assert_target_chose, small_prompt, teacher_forced
from support.server import concurrently, launch, request, wait_for
from support.training import questions, train, write_questions

KV_TOKENS = 400


@pytest.fixture(scope="module")
def trained(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    common = "--pp-size", 4, "--cache", folder / "replies"
    data = write_questions(folder / "questions.jsonl")
    train("length", models.deep, data, folder / "length", *common)
    return folder, train("adapter", models.deep, data, folder / "adapter", *common)["held_out"]


@pytest.fixture(scope="module")
def server(models, trained):
    folder, _ = trained
    flags = [
        *("--model-path", models.deep, "--spec-mode", "spexis", "--pp-size", 4, "--spexis-drop-share", 0.1),
        *("--spexis-adapter", folder / "adapter", "--nebula-length-predictor", folder / "length"),
        *("--max-total-tokens", KV_TOKENS, "--chunked-prefill-size", 32),
        *("--forward-hooks", json.dumps(sabotage.PIPELINE_HOOKS), "--enable-metrics", "--max-running-requests", 12),
    ]
    with launch(*flags) as server:
        yield server


def test_greedy_and_seeded_replies_are_the_targets_while_guesses_are_kept_dropped_and_rejected(models, server):
    def options(index):
        return {"temperature": index % 2, "top_p": 0.95, "frequency_penalty": 0.3 * (index % 3)}

    def run(index):
        prompt = small_prompt(1 + 7 * index, index)
        return prompt, server.generate(prompt, 30, sampling_seed=index, ignore_eos=True, **options(index))

    replies = concurrently(run, range(10), stagger_s=0.02)
    for index, (prompt, reply) in enumerate(replies):
        assert_target_chose(models.deep, prompt, reply["output_ids"], seed=index, **options(index))
    counts = server.status()["pipeline"]
    assert min(counts["accepted"], counts["rejected"], counts["dropped"]) > 10
    assert counts["drop_share"] == 0.1
    server.wait_until_idle()


def test_the_status_and_the_metrics_count_what_the_reply_reports(server):
    def metric():
        lines = server.get("/metrics").text.splitlines()
        return next(float(each.split()[-1]) for each in lines if each.startswith("sglang:nebula_pipeline_accepted_t"))

    before = server.status()["pipeline"]
    meta = server.generate(small_prompt(9), 60, ignore_eos=True)["meta_info"]
    after = server.status()["pipeline"]
    accepted, rejected = (after[name] - before[name] for name in ("accepted", "rejected"))
    assert (meta["spec_num_correct_drafts"], meta["spec_num_proposed_drafts"]) == (accepted, accepted + rejected)
    assert accepted + meta["spec_verify_ct"] == 59
    wait_for(lambda: metric() == after["accepted"])


def test_the_adapter_is_as_accurate_in_the_server_as_in_training(server, trained):
    _, report = trained
    before = server.status()["pipeline"]
    body = {"model": "m", "max_tokens": 48, "temperature": 0}
    concurrently(
        lambda text: server.post("/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}),
        questions(100)[-12:],
    )
    accepted, rejected = (server.status()["pipeline"][name] - before[name] for name in ("accepted", "rejected"))
    assert accepted / (accepted + rejected) > report["accuracy"] - 0.1 > report["bare_accuracy"]


def test_logprobs_and_grammars_hold_across_the_stages(models, server):
    prompt = small_prompt(70)
    reply = server.generate(prompt, 20, {"return_logprob": True, "logprob_start_len": 0}, ignore_eos=True)
    tokens, meta = prompt + reply["output_ids"], reply["meta_info"]
    expected = teacher_forced(models.deep, tokens[:-1]).log_softmax(-1)[torch.arange(89), tokens[1:]]
    scored = [value for value, *_ in meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]]
    assert scored == pytest.approx(expected.tolist(), abs=1e-3)
    assert server.generate(prompt, 16, regex="[0-9]{5}")["text"].isdecimal()


def test_a_request_can_opt_out(models, server):
    before = server.status()["pipeline"]
    reply = server.generate(small_prompt(8), 20, custom_params={"nebula_speculate": False})
    assert_target_chose(models.deep, small_prompt(8), reply["output_ids"])
    assert [server.status()["pipeline"][name] - before[name] for name in ("accepted", "rejected")] == [0, 0]


def test_no_rejected_guess_reaches_the_prefix_cache(models, server):
    prompt = small_prompt(12, 5)
    for _ in range(4):
        reply = server.generate(prompt, 15, ignore_eos=True)
        assert_target_chose(models.deep, prompt, reply["output_ids"])
        prompt = [*prompt, *reply["output_ids"], 77]
    assert reply["meta_info"]["cached_tokens"] == len(prompt) - 18
    wait_for(lambda: server.metric("sglang:kv_evictable_tokens") >= len(prompt) - 2)


def test_requests_that_share_most_of_the_memory_as_a_prefix_are_not_delayed_for_it(models, server):
    prefix, before = small_prompt(KV_TOKENS * 2 // 3, 11), server.status()["scheduler"]["delayed_requests"]
    first = server.stream(prefix, 40, ignore_eos=True)
    next(first)
    replies = server.generate([[*prefix, tail] for tail in (30, 31, 32)], 5)
    assert server.status()["scheduler"]["delayed_requests"] == before
    assert server.status()["requests"]["active"] == 1
    first.close()
    assert_target_chose(models.deep, [*prefix, 32], replies[2]["output_ids"])
    server.wait_until_idle()


def test_requests_are_delayed_and_retracted_when_memory_runs_out_and_all_finish_correctly(models, server):
    def run(seed):
        options = {"temperature": seed % 2, "sampling_seed": seed, "logit_bias": {"2": -100}}
        return server.generate(small_prompt(5, seed), 100 if seed < 10 else 20, **options)

    replies = concurrently(run, range(16), stagger_s=0.02)
    assert sum(reply["meta_info"]["num_retractions"] for reply in replies) > 0
    assert min(server.status()["scheduler"][name] for name in ("delayed_requests", "retracted_tokens")) > 0
    for seed, reply in enumerate(replies):
        options = {"temperature": seed % 2, "seed": seed, "logit_bias": ((2, -100),)}
        assert_target_chose(models.deep, small_prompt(5, seed), reply["output_ids"], **options)
    server.wait_until_idle()


def test_aborts_in_prefill_and_among_guesses_return_all_memory_and_disturb_no_one(models, server):
    with ThreadPoolExecutor(1) as thread:
        for step in range(10):
            prompt = small_prompt(100, step)
            doomed = thread.submit(server.generate, prompt, 250, {"rid": f"r{step}-"}, ignore_eos=True)
            wait_for(lambda: any(server.status()["requests"].values()))
            time.sleep(step * 0.02)
            server.post("/abort_request", {"rid": f"r{step}-"})
            assert_target_chose(models.deep, prompt, server.generate(prompt, 8)["output_ids"])
            assert doomed.result()["meta_info"]["finish_reason"]["type"] == "abort"
    server.wait_until_idle()


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_pause_holds_a_request_and_continue_finishes_it(models, server, mode):
    stream = server.stream(small_prompt(20), 100, ignore_eos=True)
    next(stream)
    server.post("/pause_generation", {"mode": mode})
    try:
        assert server.status()["requests"] == {"active": int(mode == "in_place"), "queued": int(mode == "retract")}
    finally:
        server.post("/continue_generation", {})
    assert_target_chose(models.deep, small_prompt(20), list(stream)[-1]["output_ids"])


def test_what_a_pipeline_cannot_do_is_refused_by_name(server):
    calls = {"update_weights_from_disk": {"model_path": "x"}, "open_session": {"capacity_of_str_len": 9}}
    for route, body in (calls | {"release_memory_occupation": {}, "start_profile": {}}).items():
        reply = server.post(f"/{route}", body)
        assert (reply.status_code, f"{route} is not supported" in reply.text) == (400, True), reply.text
    reply = server.post("/nebula/workers", {"role": "target"})
    assert (reply.status_code, "spexis" in reply.text) == (409, True), reply.text
    assert server.post("/generate", request(small_prompt(KV_TOKENS), 1)).status_code == 400
    reply = server.post("/generate", request(small_prompt(3), 2, {"return_hidden_states": True}))
    assert (reply.status_code, "return_hidden_states" in reply.text) == (400, True)


def test_streams_go_on_unchanged_when_a_stage_is_killed(models, server):
    (before,) = server.status()["workers"]
    streams = [server.stream(small_prompt(9, index), 70, ignore_eos=True) for index in range(4)]
    concurrently(next, streams)
    os.kill(before["rank_pids"][2], signal.SIGKILL)
    for index, stream in enumerate(streams):
        ids = list(stream)[-1]["output_ids"]
        assert len(ids) == 70
        assert_target_chose(models.deep, small_prompt(9, index), ids)
    assert server.status()["workers"][0]["restarts"] == before["restarts"] + 1
    assert not any(map(psutil.pid_exists, before["rank_pids"]))
    server.wait_until_idle()


@pytest.mark.long
def test_a_request_that_crashes_the_stages_fails_alone(models, server):
    stream = server.stream(small_prompt(9), 200, ignore_eos=True)
    next(stream)
    reply = server.post("/generate", request(sabotage.CRASH_TARGETS, 8))
    assert (reply.status_code, "crashes target workers" in reply.text) == (500, True)
    ids = list(stream)[-1]["output_ids"]
    assert len(ids) == 200
    assert_target_chose(models.deep, small_prompt(9), ids)


def test_stages_listen_on_loopback_alone_and_end_with_the_launcher(server):
    """This ends the server, so it comes last."""
    holdings = Holdings(server)
    connections = [each for process in holdings.processes for each in process.net_connections()]
    assert {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    server.process.kill()
    holdings.assert_gone()
