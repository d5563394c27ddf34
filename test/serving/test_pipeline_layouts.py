"""Other models and layouts of a pipeline, each on a server of its own."""

import json
import os
import signal
from functools import partial

import psutil
import pytest

from sglang_nebula.tools.sweep.servers import free_port
from support import sabotage
from support.models import assert_target_chose, chat, small_prompt, smol
from support.server import LAUNCH_SERVER, concurrently, launch, nebula_flags, wait_for
from support.training import train, write_questions

SPEXIS = ("--spec-mode", "spexis", "--pp-size", 2, "--spexis-drop-share", 0)
QUESTIONS = ["Count from 1 to 20.", "List the days of the week.", "What is a prime number?", "Name three rivers."]


def tight(*flags):
    return launch(*flags, "--max-total-tokens", 256, command=LAUNCH_SERVER, SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION="1")


def assert_exact(server, model, prompts, new_tokens):
    """Every other one is seeded, and one more is aborted in their midst. Returns the retractions."""

    def run(index):
        options = {"temperature": 0.8 * (index % 2), "sampling_seed": index, "ignore_eos": True}
        return server.generate(prompts[index], new_tokens, **options)

    doomed = server.stream(prompts[0], 60, {"rid": "doomed"}, ignore_eos=True)
    next(doomed)
    abort = lambda: server.post("/abort_request", {"rid": "doomed"})  # noqa: E731
    replies = concurrently(lambda index: run(index) if index < len(prompts) else abort(), range(len(prompts) + 1))[:-1]
    assert list(doomed)[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    for index, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        assert_target_chose(model, prompt, reply["output_ids"], temperature=0.8 * (index % 2), seed=index)
    return sum(reply["meta_info"]["num_retractions"] for reply in replies)


def test_plain_pipelining_serves_a_model_with_tied_embeddings(models):
    with launch("--model-path", models.deep, "--pp-size", 2) as server:
        replies = server.generate([small_prompt(9, index) for index in range(4)], 20)
    for index, reply in enumerate(replies):
        assert_target_chose(models.deep, small_prompt(9, index), reply["output_ids"])


def test_two_nodes_with_pages_and_sliding_windows_are_exact_and_survive_the_loss_of_the_far_stage(families):
    model, address = families.pair("gpt_oss", is_deep=True)[0], f"127.0.0.1:{free_port()}"
    flags = "--model-path", model, *SPEXIS, "--page-size", 4, "--nnodes", 2, "--dist-init-addr", address
    node = partial(launch, *flags, OMP_NUM_THREADS="1")  # each would otherwise take all cores
    with node("--node-rank", 1, until="") as far, node("--max-total-tokens", 256) as server:
        assert_exact(server, model, [small_prompt(5 + 9 * index, index) for index in range(8)], 60)
        assert server.status()["pipeline"]["accepted"] > 10
        # No round ends between two of SGLang's log lines, since every guess is right.
        assert server.generate(small_prompt(3), 150, logit_bias={"7": 100})["output_ids"] == [7] * 150
        _, pid = server.status()["workers"][0]["rank_pids"]
        assert psutil.Process(pid) in psutil.Process(far.process.pid).children(recursive=True)

        stream = server.stream(small_prompt(9), 150, ignore_eos=True)
        next(stream)
        os.kill(pid, signal.SIGKILL)
        ids = list(stream)[-1]["output_ids"]
        assert (len(ids), server.status()["workers"][0]["restarts"]) == (150, 1)
        assert_target_chose(model, small_prompt(9), ids)
        server.wait_until_idle()

        server.process.kill()
        wait_for(lambda: far.process.poll() is not None)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["deepseek_v3", "qwen3_moe", "gpt_oss"])
def test_latent_attention_experts_and_a_stage_of_windows_alone_are_exact_in_a_pipeline(families, kind):
    model = families.pair(kind)[0]
    with tight("--model-path", model, *SPEXIS, "--nebula-length-aware", "off") as server:
        assert assert_exact(server, model, [small_prompt(5, index) for index in range(8)], 60) > 0
        assert server.status()["pipeline"]["accepted"] > 10
        server.wait_until_idle()


@pytest.mark.long
@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_real_model_is_exact_under_aborts_and_retraction(tmp_path, pytestconfig, has_adapter):
    flags = ["--model-path", smol("135M"), *SPEXIS, "--nebula-length-aware", "off"]
    if has_adapter:
        train("adapter", smol("135M"), pytestconfig.rootpath / "benchmark" / "prompts.jsonl", tmp_path, "--epochs", 1)
        flags += ["--spexis-adapter", tmp_path]
    with tight(*flags) as server:
        assert assert_exact(server, smol("135M"), [chat(each) for each in QUESTIONS * 2], 50) > 0
        assert server.status()["pipeline"]["accepted"] > 30 * has_adapter
        server.wait_until_idle()


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "flags"), [("deep", ("--tp-size", 2)), ("deep", ("--pp-size", 4)), ("qwen3", ("--tp-size", 2))]
)
def test_a_bare_exit_is_exact_with_tensor_parallelism_four_stages_or_qwen3(models, name, flags):
    model = getattr(models, name)
    with tight("--model-path", model, *SPEXIS, "--nebula-length-aware", "off", *flags) as server:
        assert assert_exact(server, model, [small_prompt(5, index) for index in range(8)], 60) > 0
        assert server.status()["pipeline"]["accepted"] > 10
        server.wait_until_idle()


@pytest.mark.long
def test_stages_that_hang_in_a_step_are_restarted_and_the_request_is_answered(models):
    flags = "--forward-hooks", json.dumps(sabotage.PIPELINE_HOOKS), "--watchdog-timeout", 8
    with launch("--model-path", models.deep, *SPEXIS, *flags) as server:
        assert_target_chose(models.deep, sabotage.HANG_ONCE, server.generate(sabotage.HANG_ONCE, 8)["output_ids"])
        (worker,) = server.status()["workers"]
        assert (worker["restarts"], worker["last_failure"]) == (1, "did not finish a batch within 8 s")
        server.wait_until_idle()


@pytest.mark.long
def test_pools_delay_requests_by_a_predictor(models, tmp_path):
    train("length", models.deep, write_questions(tmp_path / "data"), tmp_path / "length")
    flags = *nebula_flags(models.deep, models.deep_tuned, 1, 1), "--nebula-length-predictor", tmp_path / "length"
    with tight(*flags, "--nebula-target-kv-tokens", 256) as server:
        assert_exact(server, models.deep, [small_prompt(5, index) for index in range(8)], 60)
        assert server.status()["scheduler"]["delayed_requests"] > 0
        server.wait_until_idle()
