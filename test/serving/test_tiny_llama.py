"""1D+3T on a tiny Llama whose draft is mostly right: answers against `transformers` and against plain SGLang."""

import json
import re
import subprocess
import sys
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import ANY

import pytest
import torch
from sglang.test.kits import basic_scheduler_stress_kit, spec_server_kits

from sglang_nebula.tools.sweep.errors import SweepError
from sglang_nebula.tools.sweep.points import Level, Traffic
from support.loads import migrating, serve_load
from support.models import assert_target_chose, teacher_forced, tokenizer
from support.server import TIMEOUT_S, concurrently, launch, nebula_flags, request, user_environment, wait_for

DEPTH, CONTEXT, EOS = 4, 8192, 2
PROMPT = "Once upon a time"
# With larger batches, one target would keep up with the drafter and leave nothing to the others.
SMALL_BATCHES = ("--nebula-target-batch", 3)
SIZES = ("--max-total-tokens", 12_000, "--chunked-prefill-size", 256)
POOLS = ("--nebula-target-kv-tokens", CONTEXT + 64, "--nebula-draft-kv-tokens", CONTEXT + 64)
# A bias toward three tokens makes a random model repeat itself, so that penalties have something to act on.
REPETITIVE = {"logit_bias": {"500": 11, "600": 11, "700": 11}}
LOGPROBS = {"return_logprob": True, "top_logprobs_num": 5, "token_ids_logprob": [7, 11]}

TAG = {
    "type": "structural_tag",
    "format": {"type": "tag", "begin": "<a>", "content": {"type": "regex", "pattern": "[0-9]{2}"}, "end": "</a>"},
}


def filler(length, seed=0):
    return torch.randint(100, 40_000, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def cases(ids):
    """Requests whose replies must equal plain SGLang's. `ids` is the greedy output for PROMPT."""
    words = [tokenizer().decode([token]) for token in ids]
    usable = [at for at, word in enumerate(words) if re.fullmatch(" ?[A-Za-z]{3,}", word)]
    pairs = [at for at in usable if at + 1 in usable][:6]
    assert len(pairs) == 6
    return {
        "greedy": [request(PROMPT, 128)],
        "competing stop strings": [request(PROMPT, 40, LOGPROBS, stop=[words[at + 1], words[at]]) for at in pairs],
        "stop string across tokens": [request(PROMPT, 40, stop=words[at][-2:] + words[at + 1][:2]) for at in pairs],
        "stop token before a stop string": [
            request(PROMPT, 40, stop=words[at + 1], stop_token_ids=[ids[at]]) for at in pairs
        ],
        "stop regex": [request(PROMPT, 40, stop_regex=[words[at + 1], f"{words[at]}$"]) for at in pairs],
        "stop token at each position": [request(PROMPT, 40, stop_token_ids=[token]) for token in ids[: 2 * DEPTH + 3]],
        "eos at each position": [
            request(PROMPT, 40, min_new_tokens=least, logit_bias={str(EOS): 100}) for least in range(2 * DEPTH + 3)
        ],
        "ignored eos": [request(PROMPT, 9, ignore_eos=True, logit_bias={str(EOS): 100})],
        "stop against length": [request(PROMPT, cap, stop_token_ids=[ids[2]]) for cap in range(1, DEPTH + 4)],
        "penalties": [
            request(PROMPT, 40, LOGPROBS, **REPETITIVE, **penalty)
            for penalty in ({}, {"frequency_penalty": 0.4}, {"presence_penalty": 2.0}, {"repetition_penalty": 1.3})
        ],
        # The bias and the penalty decide each token, so even a poor draft is right, if it counts those before it.
        "penalties within accepted runs": [
            request(PROMPT, 120, logit_bias={"500": 100, "600": 99, "700": 98}, frequency_penalty=1.5)
        ],
        "prompt logprobs": [
            request(filler(600), 3, LOGPROBS | {"logprob_start_len": start}) for start in (0, 255, 256, 300, 599, 600)
        ],
        "one-token prompt": [request([9], 6, LOGPROBS | {"logprob_start_len": 0})],
        "no new tokens": [request(PROMPT, 0), request(PROMPT, 0, LOGPROBS | {"logprob_start_len": 1}, temperature=0.5)],
        "fields that only label a request": [request(PROMPT, 4, {"session_id": "s", "routing_key": "k"})],
        "batch": [request([PROMPT, "Another", "A third prompt"], 12)],
        "grammars": [
            request(PROMPT, 40, LOGPROBS, regex=r"[a-z]{5} [0-9]{4}(yes|no)"),
            request(PROMPT, 40, ebnf='root ::= "(" [a-m]{3,9} ")"'),
            request(PROMPT, 40, json_schema=json.dumps({"type": "array", "items": {"enum": ["a", 1]}, "maxItems": 3})),
            request(PROMPT, 12, regex="(yes|no)", ignore_eos=True),
            request(PROMPT, 8, regex="("),
            request(PROMPT, 20, structural_tag=json.dumps(TAG)),
        ],
        "context limit": [
            request(filler(CONTEXT - short), new_tokens, ignore_eos=True)
            for short in range(1, DEPTH + 7)
            for new_tokens in (short, None)
        ],
    }


def essence(reply):
    """What a client could notice, with floats made comparable."""
    if reply.status_code != 200:
        # xgrammar puts the time of day in its errors.
        return reply.status_code, json.loads(re.sub(r"\[\d\d:\d\d:\d\d\]", "", reply.text))
    bodies = reply.json() if isinstance(reply.json(), list) else [reply.json()]
    kept = re.compile("finish_reason|prompt_tokens|completion_tokens|.*logprobs")
    return [
        {"text": body["text"], "ids": body["output_ids"]}
        | {name: value for name, value in body["meta_info"].items() if kept.fullmatch(name)}
        for body in bodies
    ]


def approximately(value):
    if isinstance(value, dict):
        return {name: approximately(each) for name, each in value.items()}
    if isinstance(value, list) and len(value) == 3 and value[0] == torch.finfo(torch.float32).min:
        # Masked tokens all tie, so which of them fill a top 5 is arbitrary.
        return [value[0], ANY, value[2]]
    if isinstance(value, list):
        return [approximately(each) for each in value]
    return pytest.approx(value, abs=2e-3) if isinstance(value, float) else value


def replay(server, exchanges):
    return concurrently(lambda exchange: essence(server.post("/generate", exchange[0])), exchanges)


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
        return replies


@pytest.fixture(scope="module")
def server(models, plain, pipelined, moved):
    with launch(*nebula_flags(models.llama, models.llama_draft, 1, 3), *SIZES, *SMALL_BATCHES, *POOLS) as server:
        yield server


@pytest.mark.parametrize("name", cases(tokenizer().encode(" word" * 20)))
def test_replies_equal_plain_sglangs(server, plain, pipelined, moved, name):
    for replies in (replay(server, plain[name]), pipelined[name], moved[name]):
        assert replies == [approximately(expected) for _, expected in plain[name]]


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
    assert (tmp_path / "latency.png").read_bytes().startswith(b"\x89PNG")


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
    # Targets on the drafter's core rightly stand idle while another keeps up. With plain requests too, none can.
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


def test_more_prompt_logprobs_than_a_frame_could_hold_are_refused(server):
    fields = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 49_000}
    reply = server.post("/generate", request(filler(300), 1, fields | {"token_ids_logprob": list(range(20_000))}))
    assert (reply.status_code, "logprobs from one chunk" in reply.text) == (400, True), reply.text


def test_an_absurd_temperature_still_obeys_the_grammar(server):
    assert server.generate(PROMPT, 8, temperature=1e39, regex="(yes|no)")["text"] in ("yes", "no")


def test_an_opted_out_request_never_reaches_a_drafter(server):
    server.wait_until_idle()
    before = server.status()["workers"][0]
    reply = server.generate(filler(50, seed=99), custom_params={"nebula_speculate": False})
    assert server.status()["workers"][0] == before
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


class TestSGLangsKits(spec_server_kits.SpecLogprobKit, unittest.TestCase):
    logprob_match_delta = 0.01

    def test_long_prompt(self):
        kit = basic_scheduler_stress_kit.BasicSchedulerStressMixin()
        kit.base_url, kit.assertEqual, kit.assertGreater = self.base_url, self.assertEqual, self.assertGreater
        kit.test_long_prompt()

    @pytest.fixture(autouse=True)
    def _point_at(self, server):
        self.base_url = server.url
