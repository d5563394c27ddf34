"""Three targets that hold drafters, on a tiny Llama with a good draft, against `transformers` and plain SGLang."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import unittest
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from sglang.test.kits import basic_scheduler_stress_kit, spec_server_kits

from sglang_nebula.profiles.format import load_profile
from sglang_nebula.router.status import by_role
from sglang_nebula.tools.cli.main import main
from sglang_nebula.tools.sweep.errors import SweepError
from sglang_nebula.tools.sweep.points import Level, Traffic
from sglang_nebula.worker.heartbeat import HEARTBEAT_S
from support import colocated, late_results
from support.cases import CONTEXT, DEPTH, EOS, LOGPROBS, PROMPT, approximately, cases, essence, filler, replay
from support.loads import migrating, serve_load
from support.models import assert_target_chose, teacher_forced, tokenizer
from support.released import assert_released_interface
from support.server import TIMEOUT_S, concurrently, launch, nebula_flags, request, user_environment, wait_for

# With larger batches, one target would keep up with the load and leave nothing to the others.
SMALL_BATCHES = ("--nebula-target-batch", 3)
ROLES = ("target", "draft")
SIZES = ("--max-total-tokens", 12_000, "--chunked-prefill-size", 256)
POOLS = ("--nebula-target-kv-tokens", CONTEXT + 64, "--nebula-draft-kv-tokens", CONTEXT + 64)


@pytest.fixture(scope="module")
def plain(models):
    """Plain SGLang's replies, gathered before our server starts. It needs no flag to run on a CPU."""
    with launch("--model-path", models.llama) as server:
        assert server.get("/nebula/status").status_code == 404
        ids = server.generate(PROMPT, 128)["output_ids"]
        assert_target_chose(models.llama, PROMPT, ids)
        replies = {
            name: [(body, essence(server.post("/generate", body))) for body in bodies]
            for name, bodies in cases(ids).items()
        }
        assert server.post("/update_weights_from_disk", {"model_path": models.llama_always_wrong}).json()["success"]
        assert_target_chose(models.llama_always_wrong, PROMPT, server.generate(PROMPT, 8)["output_ids"])
        return replies


@pytest.fixture(scope="module")
def pipelined(models, plain):
    """The same from two stages that follow every guess of the bare exit."""
    flags = "--spec-mode", "spexis", "--pp-size", 2, "--spexis-drop-share", 0, *SIZES
    with launch("--model-path", models.llama, *flags) as server:
        replies = {name: replay(server, each) for name, each in plain.items()}
        counts = server.status()["pipeline"]
        assert min(counts["accepted"], counts["rejected"]) > 100
        return replies


@pytest.fixture(scope="module")
def moved(models, plain):
    """The same from a server that returns every request to its pool after each round, behind two HTTP processes."""
    flags = *nebula_flags(models.llama, models.llama_draft, 2, 2), "--nebula-lease-rounds", 1, *SIZES, *SMALL_BATCHES
    with launch(*flags, "--tokenizer-worker-num", 2, "--detokenizer-worker-num", 2) as server:
        wait_for(lambda: server.log().count("Application startup complete") == 2, TIMEOUT_S)
        with migrating(server, at_least=100):
            replies = {name: replay(server, each) for name, each in plain.items()}
        # Each HTTP process must have our routes and our checks.
        assert concurrently(lambda _: server.post("/generate", request([10**6])).status_code, range(16)) == [400] * 16
        assert concurrently(lambda _: len(server.status()["workers"]), range(16)) == [4] * 16
        server.wait_until_idle()
        # And each must end its streams with an error when the router dies.
        streams = [server.stream(PROMPT, 4000, ignore_eos=True) for _ in range(6)]
        concurrently(next, streams)
        os.kill(server.status()["router"]["pid"], signal.SIGKILL)
        assert [list(each)[-1]["meta_info"]["finish_reason"]["status_code"] for each in streams] == [503] * 6
        assert server.process.wait(30) != 0
        return replies


@pytest.fixture(scope="module")
def server(models, plain, pipelined, moved):
    hooks = json.dumps([colocated.HOOK, *json.loads(late_results.HOOKS)])
    flags = *nebula_flags(models.llama, models.llama_draft, None, 3), "--forward-hooks", hooks
    with launch(*flags, *SIZES, *SMALL_BATCHES, *POOLS, "--enable-metrics", program=colocated.__name__) as server:
        yield server


@pytest.mark.parametrize("name", cases(tokenizer().encode(" word" * 20)))
def test_replies_equal_plain_sglangs(server, plain, pipelined, moved, name):
    for replies in (replay(server, plain[name]), pipelined[name], moved[name]):
        assert replies == [approximately(expected) for _, expected in plain[name]]


def test_verifications_are_launched_behind_drafts_that_the_host_has_not_read(server):
    (mark := server.directory / late_results.PROMISED).unlink(missing_ok=True)
    # After the long prompts above, drafts may be late for a while, and then a request takes plain steps.
    wait_for(lambda: server.generate(PROMPT, 64) and mark.exists())


def test_a_sweep_measures_this_server_and_keeps_that_when_another_fails(server, tmp_path, pytestconfig):
    servers = ["--server", f"ours={server.url}", "--server", "broken=PYTHONHOME=/nowhere --model-path none"]
    options = ["--rates", "20", "--requests", "5", "--new-tokens", "6", "--output", str(tmp_path)]
    command = [Path(sys.executable).with_name("sglang-nebula"), "sweep", *servers, *options]
    prompts = pytestconfig.rootpath / "benchmark" / "prompts.jsonl"
    result = subprocess.run([*command, "--dataset", prompts], capture_output=True, text=True, env=user_environment())
    assert (result.returncode, "broken: the server exited" in result.stderr) == (1, True), result.stderr
    (point,) = json.loads((tmp_path / "results.json").read_text())["points"]
    assert (point["server"], point["rate"], point["requests"]) == ("ours", 20, 5)
    assert point["tokens_per_s"] == pytest.approx(6 * point["requests_per_s"])
    assert f"{point['tokens_per_s']:,.1f}" in (tmp_path / "table.txt").read_text()
    assert 0 < point["acceptance"] < 1 < point["tokens_per_round"]
    assert (tmp_path / "latency.png").read_bytes().startswith(b"\x89PNG")


def test_a_profile_takes_its_acceptance_from_this_server(models, server, tmp_path):
    server.generate(PROMPT, 32, ignore_eos=True)
    pair = ["--model-path", models.llama, "--speculative-draft-model-path", models.llama_draft]
    main(["profile", *pair, "--estimate", "h100", "--server", server.url, "--output", str(tmp_path / "pair.json")])
    counts = server.status()["scheduler"]
    expected = counts["accepted"] / (counts["accepted"] + counts["rejected"])
    assert 0 < load_profile(str(tmp_path / "pair.json")).acceptance == pytest.approx(expected, abs=0.01)


def test_requests_wait_for_a_shared_prefix_that_is_being_prefilled(server):
    shared = filler(7000, seed=77)
    with ThreadPoolExecutor() as threads:
        leader = threads.submit(server.generate, [*shared, 1], 1)
        wait_for(lambda: server.status()["requests"]["active"] or leader.done())
        replies = concurrently(lambda token: server.generate([*shared, token], 1), [2, 3])
    assert [reply["meta_info"]["cached_tokens"] for reply in replies] == [7000, 7000]


def test_a_sweep_does_not_count_refused_requests(server, tmp_path):
    with pytest.raises(SweepError, match="2 of 2 requests failed"):
        Traffic(prompt_tokens=CONTEXT + 1).measure("ours", server.url, Level(2, clients=1), tmp_path / "log")


def test_the_cases_reach_what_they_are_meant_to(plain):
    def outputs(name):
        return [reply[0]["ids"] for _, reply in plain[name]]

    assert len({tuple(ids) for ids in outputs("penalties")}) == 4
    assert [len(ids) for ids in outputs("eos at each position")] == list(range(1, 2 * DEPTH + 4))
    assert all(reply[0]["finish_reason"]["type"] == "stop" for _, reply in plain["competing stop strings"])
    assert {type(reply) for _, reply in plain["context limit"]} == {list, tuple}


def test_concurrent_load_gets_the_targets_tokens(models, server):
    prompts = [filler(5 + 37 * index, seed=index) for index in range(20)]
    # Targets that share a core rightly stand idle while another keeps up. With plain requests too, none can.
    plain_prompts = [filler(9, seed=100 + index) for index in range(12)]
    with ThreadPoolExecutor(1) as threads:
        options = {"ignore_eos": True, "custom_params": {"nebula_speculate": False}}
        plain_replies = threads.submit(server.generate, plain_prompts, 64, **options)
        replies = serve_load(server, prompts, 64, stagger_s=0.02)
    for prompt, reply in zip(prompts + plain_prompts, replies + plain_replies.result(), strict=True):
        assert_target_chose(models.llama, prompt, reply["output_ids"])


def test_min_new_tokens_holds_back_a_biased_eos(server):
    ids = server.generate(PROMPT, 40, min_new_tokens=20, logit_bias={str(EOS): 100})["output_ids"]
    assert (len(ids), ids.index(EOS)) == (21, 20)


def test_a_large_bias_and_a_full_min_p_leave_nothing_to_chance(server):
    assert server.generate(PROMPT, 12, temperature=1, logit_bias={"77": 100})["output_ids"] == [77] * 12
    assert server.generate(PROMPT, temperature=1, min_p=1)["text"] == server.generate(PROMPT)["text"]


SAMPLED = [
    {"temperature": 1.0},
    {"temperature": 0.6, "top_p": 0.9},
    {"temperature": 1.4, "top_k": 20, "presence_penalty": 0.5},
    {"temperature": 1.0, "min_p": 0.05},
]


def test_a_seed_gives_one_text_alone_in_a_crowd_and_without_speculation(models, server):
    def text(seed, **extra):
        options = SAMPLED[seed % len(SAMPLED)] | extra
        return server.generate(PROMPT, 24, sampling_seed=seed, ignore_eos=True, **options)["output_ids"]

    crowd = concurrently(text, range(17))
    assert len(set(map(tuple, crowd))) == 17
    for seed, options in enumerate(SAMPLED):
        assert text(seed) == text(seed, custom_params={"nebula_speculate": False}) == crowd[seed]
        assert_target_chose(models.llama, PROMPT, crowd[seed], seed=seed, **options)


def test_choices_are_independent_and_a_seed_repeats_them(server):
    def choices(**seed):
        body = {"model": "m", "prompt": PROMPT, "n": 3, "max_tokens": 10, "temperature": 1, "ignore_eos": True}
        reply = server.post("/v1/completions", body | seed).json()
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (4, 30)
        return [choice["text"] for choice in reply["choices"]]

    assert len({*choices(), *choices(), *choices(seed=1), *choices(seed=2)}) == 12
    assert choices(seed=1) == choices(seed=1)


def test_logprobs_equal_a_rescore_at_the_temperature(models, server):
    prompt = filler(300)
    reply = server.generate(prompt, 20, LOGPROBS | {"logprob_start_len": 0}, temperature=0.5, top_k=5)
    tokens, meta = prompt + reply["output_ids"], reply["meta_info"]
    logits = teacher_forced(models.llama, tokens[:-1])
    expected = torch.cat([logits[:299], logits[299:] / 0.5]).log_softmax(-1)
    chosen = meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]
    top = meta["input_top_logprobs"][1:] + meta["output_top_logprobs"]
    for row, token, (value, token_id, _), best in zip(expected, tokens[1:], chosen, top, strict=True):
        assert (token_id, value) == (token, pytest.approx(float(row[token]), abs=2e-3))
        assert [each[0] for each in best] == pytest.approx(row.topk(5).values.tolist(), abs=2e-3)


def test_score_gives_the_models_label_probabilities(models, server):
    body = {"model": "m", "query": [5, 6], "items": [[7], [8, 9]], "label_token_ids": [10, 11], "apply_softmax": True}
    for item, scores in zip(body["items"], server.post("/v1/score", body).json()["scores"], strict=True):
        expected = teacher_forced(models.llama, [5, 6, *item])[-1, [10, 11]].softmax(0)
        assert scores == pytest.approx(expected.tolist(), abs=1e-3)


def test_more_logprobs_than_the_limit_are_refused(server):
    fields = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 49_000}
    reply = server.post("/generate", request(filler(300), 1, fields | {"token_ids_logprob": list(range(20_000))}))
    assert (reply.status_code, "69000 logprobs at each of 301 tokens" in reply.text) == (400, True), reply.text


def test_an_absurd_temperature_still_obeys_the_grammar(server):
    assert server.generate(PROMPT, 8, temperature=1e39, regex="(yes|no)")["text"] in ("yes", "no")


def test_an_opted_out_request_never_reaches_a_drafter(server):
    server.wait_until_idle()
    before = [each["drafter"] for each in server.status()["workers"]]
    reply = server.generate(filler(50, seed=99), custom_params={"nebula_speculate": False})
    assert [each["drafter"] for each in server.status()["workers"]] == before
    assert "spec_verify_ct" not in reply["meta_info"]


def test_a_long_prompt_keeps_its_text_and_acceptance_cold_warm_and_evicted(server):
    def run():
        reply = server.generate(filler(1000, seed=7), 48)
        meta = reply["meta_info"]
        return meta["cached_tokens"], (reply["output_ids"], meta["spec_num_correct_drafts"], meta["spec_verify_ct"])

    server.generate(PROMPT)
    assert server.post("/flush_cache").status_code == 200
    (cold_hit, cold), (warm_hit, warm) = run(), run()
    for seed in range(5):  # more than the host holds, and than each target does
        server.generate([filler(2000, seed=100 + 3 * seed + index) for index in range(3)], 1)
    evicted_hit, evicted = run()
    assert (cold_hit, warm_hit, evicted_hit) == (0, 999, 0)
    assert cold == warm == evicted


def test_a_prompt_is_shared_while_its_first_request_still_runs(models, server):
    prompt = filler(700, seed=8)
    first = server.stream(prompt, 1000, ignore_eos=True)
    next(first)
    replies = concurrently(lambda tail: server.generate([*prompt, tail], 16), range(10, 16))
    first.close()
    for tail, reply in enumerate(replies, start=10):
        assert reply["meta_info"]["cached_tokens"] == 700
        assert_target_chose(models.llama, [*prompt, tail], reply["output_ids"])


def test_equal_prompts_that_prefill_at_once_survive_losing_their_duplicate_pages(models, server):
    prompt = filler(90, seed=9)
    for reply in server.generate([prompt] * 8, 40):
        assert_target_chose(models.llama, prompt, reply["output_ids"])
    server.wait_until_idle()


def workers(server):
    return {each["id"]: each for each in server.status()["workers"]}


def work_done(server, serve):
    """The batches that each worker has run as a target meanwhile, and as a drafter."""

    def count():
        rows = by_role(server.status())
        return [Counter({each["id"]: each["batches"] for each in rows if each["role"] == role}) for role in ROLES]

    server.wait_until_idle()
    before = count()
    serve()
    server.wait_until_idle()
    return [new - old for new, old in zip(count(), before, strict=True)]


def stream_all(server, disturb=lambda: None):
    """Four streams, half of them seeded, with `disturb` in their midst. Returns their tokens."""
    options = [{"temperature": index % 2, "sampling_seed": index, "ignore_eos": True} for index in range(4)]
    streams = [server.stream(filler(40, 200 + index), 120, **each) for index, each in enumerate(options)]
    concurrently(next, streams)
    disturb()
    replies = [list(stream)[-1] for stream in streams]
    assert all(reply["meta_info"]["spec_accept_length"] > 2 for reply in replies)
    return [reply["output_ids"] for reply in replies]


@pytest.fixture(scope="module")
def undisturbed(models, server):
    texts = stream_all(server)
    for index, ids in enumerate(texts):
        assert len(ids) == 120
        assert_target_chose(models.llama, filler(40, 200 + index), ids, temperature=index % 2, seed=index)
    return texts


def test_each_worker_holds_both_models_and_says_so(server):
    info, status = server.get("/server_info").json(), server.status()
    assert info["nebula_draft_placement"] == "auto"
    memory = info["internal_states"][0]["memory_usage"]
    assert memory["draft_kvcache"] > 0
    assert memory["draft_weight"] == pytest.approx(memory["weight"], rel=0.1)  # the two models have one shape
    for each in status["workers"]:
        assert (each["role"], each["drafter"]["kv_tokens"]) == ("target", CONTEXT + 64)
        assert len(list(server.directory.glob(f"hooked-{each['pid']}-*"))) == 2
    assert_released_interface(server)
    assert re.search(r'nebula_worker_batches_total\{.*role="draft",worker="target-0"', server.get("/metrics").text)


def test_a_request_is_drafted_where_it_is_verified_with_one_batch_of_each_a_round(server):
    replies = []
    verified, drafted = work_done(server, lambda: replies.append(server.generate(filler(9, 98), 60, ignore_eos=True)))
    ((name, batches),), rounds = verified.items(), replies[0]["meta_info"]["spec_verify_ct"]
    assert (batches, list(drafted)) == (1 + rounds, [name])
    assert abs(drafted[name] - rounds) <= 1  # the last token needs no draft, but one may be queued before that is known


def test_a_worker_that_is_set_aside_drafts_for_the_others_and_then_serves_again(server, plain, undisturbed):
    def serve():
        assert stream_all(server) == undisturbed
        for name in ("penalties", "grammars"):
            assert replay(server, plain[name]) == [approximately(expected) for _, expected in plain[name]]

    with colocated.one_set_aside(server):
        server.generate(PROMPT, 8)  # by the end of which the router has changed the roles
        verified, drafted = work_done(server, serve)
    assert (len(drafted), drafted.keys() & verified.keys()) == (1, set())
    server.generate(PROMPT, 8)
    verified, _ = work_done(server, lambda: server.generate([filler(9, seed) for seed in range(24)], 12))
    assert drafted.keys() < verified.keys()


def test_streams_go_on_unchanged_when_roles_change_under_them(server, undisturbed):
    with contextlib.ExitStack() as roles:
        assert stream_all(server, lambda: roles.enter_context(colocated.one_set_aside(server))) == undisturbed
        assert stream_all(server, roles.close) == undisturbed
    server.wait_until_idle()


def test_streams_outlive_a_killed_worker_which_comes_back_with_both_models(server, undisturbed):
    def kill():
        server.post("/pause_generation", {"mode": "in_place"})
        victims.append(max(workers(server).values(), key=lambda each: each["kv_tokens_in_use"]))
        os.kill(victims[0]["pid"], signal.SIGKILL)
        server.post("/continue_generation", {})

    victims = []
    assert stream_all(server, kill) == undisturbed
    name = victims[0]["id"]
    assert min(victims[0]["kv_tokens_in_use"], victims[0]["drafter"]["kv_tokens_in_use"]) > 0
    wait_for(lambda: (workers(server)[name]["restarts"], workers(server)[name]["state"]) == (1, "ready"))

    def serve():
        server.generate([filler(9, seed) for seed in range(24)], 12)
        time.sleep(2 * HEARTBEAT_S)  # a status does not wait for a worker that has missed a probe while it connected

    verified, drafted = work_done(server, serve)
    assert name in verified.keys() & drafted.keys()


def test_an_added_target_holds_a_drafter_and_an_added_drafter_feeds_all_targets(server, undisturbed):
    added = [server.post("/nebula/workers", {"role": role}).json()["id"] for role in ROLES]
    wait_for(lambda: all(each["state"] == "ready" for each in workers(server).values()))
    assert [(name, bool(workers(server)[name]["drafter"])) for name in added] == [
        ("target-3", True),
        ("draft-0", False),
    ]
    assert list(work_done(server, lambda: stream_all(server))[1]) == ["draft-0"]
    assert stream_all(server, lambda: [server.delete(f"/nebula/workers/{name}") for name in added]) == undisturbed
    wait_for(lambda: len(workers(server)) == 3)


class TestSGLangsKits(spec_server_kits.SpecLogprobKit, unittest.TestCase):
    logprob_match_delta = 0.01

    def test_long_prompt(self):
        kit = basic_scheduler_stress_kit.BasicSchedulerStressMixin()
        kit.base_url, kit.assertEqual, kit.assertGreater = self.base_url, self.assertEqual, self.assertGreater
        kit.test_long_prompt()

    @pytest.fixture(autouse=True)
    def _point_at(self, server):
        self.base_url = server.url
