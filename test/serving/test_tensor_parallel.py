"""Two targets of two ranks each, and a drafter of four, which has fewer KV heads than ranks."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest
import torch

from support import colocated
from support.leftovers import Holdings
from support.loads import serve_across_a_handover, serve_load
from support.models import assert_target_chose, chat, small_prompt, smol, teacher_forced
from support.server import concurrently, launch, nebula_flags, wait_for


@pytest.fixture(scope="module")
def server(models):
    flags = [
        *nebula_flags(models.small, models.small_draft, 1, 2),
        *("--tp-size", 2, "--nebula-draft-tp-size", 4, "--nebula-target-batch", 2, "--nebula-heartbeat-timeout", 3),
        *("--nebula-draft-kv-tokens", 256, "--nebula-draft-batch", 4),  # so that it evicts and restores
    ]
    with launch(*flags) as server:
        yield server


def test_concurrent_load_gets_the_targets_tokens(models, server):
    prompts = [small_prompt(10 + 6 * index, index) for index in range(8)]
    before = server.status()["kv"]["restored_bytes"]
    for prompt, reply in zip(prompts, serve_load(server, prompts, 30, stagger_s=0.02), strict=True):
        assert_target_chose(models.small, prompt, reply["output_ids"])
    assert server.status()["kv"]["restored_bytes"] > before


def test_requests_migrate_between_split_targets_and_get_the_targets_tokens(models, server):
    """These fit the drafter's pool, so the KV that is restored is a target's."""
    prompts = [small_prompt(10 + 6 * index, index) for index in range(2)]
    for prompt, tokens in zip(prompts, serve_across_a_handover(server, prompts, 90), strict=True):
        assert_target_chose(models.small, prompt, tokens)


def test_seeds_logprobs_and_grammars_agree_across_ranks(models, server):
    prompt, fields = small_prompt(20), {"return_logprob": True, "logprob_start_len": 0}
    reply = server.generate(prompt, 16, fields, temperature=1, top_p=0.9, sampling_seed=5, ignore_eos=True)
    assert_target_chose(models.small, prompt, reply["output_ids"], temperature=1, top_p=0.9, seed=5)
    expected = teacher_forced(models.small, prompt).log_softmax(-1)[torch.arange(19), prompt[1:]]
    scored = [value for value, *_ in reply["meta_info"]["input_token_logprobs"][1:]]
    assert scored == pytest.approx(expected.tolist(), abs=1e-3)
    assert server.generate(prompt, 16, regex="[0-9]{5}")["text"].isdecimal()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_worker_fails_and_restarts_with_any_of_its_ranks(models, server, number):
    before = server.status()["workers"][1]
    streams = [server.stream(small_prompt(9, index), 40, ignore_eos=True) for index in range(4)]
    concurrently(next, streams)
    os.kill(before["rank_pids"][1], number)
    for index, stream in enumerate(streams):
        assert_target_chose(models.small, small_prompt(9, index), list(stream)[-1]["output_ids"])
    wait_for(lambda: server.status()["workers"][1]["restarts"] > before["restarts"])
    wait_for(lambda: server.status()["workers"][1]["state"] == "ready")
    assert not any(map(psutil.pid_exists, before["rank_pids"]))
    server.wait_until_idle()


def test_no_process_loads_ray_or_nixl_unasked(server):
    libraries = "".join(Path(f"/proc/{each.pid}/maps").read_text() for each in Holdings(server).processes)
    assert [name in libraries for name in ("libtorch", "_raylet", "libnixl")] == [True, False, False]


def test_ranks_listen_on_loopback_alone_and_end_with_the_launcher(server):
    """This ends the server, so it comes last but for those that start their own."""
    holdings = Holdings(server)
    connections = [each for process in holdings.processes for each in process.net_connections()]
    assert {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    server.process.kill()
    holdings.assert_gone()


@pytest.mark.long
def test_a_real_model_gives_its_own_tokens_when_split():
    sizes = ("--nebula-target-kv-tokens", 512, "--nebula-draft-kv-tokens", 512, "--max-total-tokens", 1024)
    prompts = [chat("Count from 1 to 20."), chat("Write a Python function that reverses a list.")]
    with launch(*nebula_flags(smol("1.7B"), smol("135M"), 1, 1), "--tp-size", 2, *sizes) as server:
        replies = server.generate(prompts, 32, ignore_eos=True)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_target_chose(smol("1.7B"), prompt, reply["output_ids"])


@pytest.mark.long
@pytest.mark.parametrize("is_split", [True, False], ids=["split", "whole"])
def test_the_ranks_of_a_target_hold_the_draft_model_too(models, is_split):
    """Bad draft KV after a move would show only in acceptance."""
    draft = models.small_draft if is_split else models.unsplittable_draft
    prompts = [small_prompt(10 + 6 * index, index) for index in range(4)]

    def serve(batch):
        replies = server.generate(batch, 40, ignore_eos=True)
        for prompt, reply in zip(batch, replies, strict=True):
            assert_target_chose(models.small, prompt, reply["output_ids"])
        server.wait_until_idle()
        return [reply["meta_info"]["spec_num_correct_drafts"] for reply in replies]

    def accepted_alone():
        """A request that joins a queued batch takes a plain step, so among others its count depends on timing."""
        return [count for prompt in prompts for count in serve([prompt])]

    flags = *nebula_flags(models.small, draft, None, 2), "--tp-size", 2, "--forward-hooks", json.dumps([colocated.HOOK])
    with launch(*flags, program=colocated.__name__) as server:
        accepted = accepted_alone()
        assert sum(accepted) > 0
        assert server.post("/flush_cache").ok
        serve(prompts)  # which leaves their KV on both targets
        restored = server.status()["kv"]["restored_bytes"]
        with colocated.one_set_aside(server):
            assert accepted_alone() == accepted
            serve(prompts)
        assert server.status()["kv"]["restored_bytes"] > restored
        stream = server.stream(prompts[0], 120, temperature=1, sampling_seed=5, ignore_eos=True)
        next(stream)
        os.kill(
            max(server.status()["workers"], key=lambda each: each["kv_tokens_in_use"])["rank_pids"][1], signal.SIGKILL
        )
        assert_target_chose(models.small, prompts[0], list(stream)[-1]["output_ids"], temperature=1, seed=5)
        wait_for(
            lambda: (
                {(each["state"], each["restarts"]) for each in server.status()["workers"]}
                == {("ready", 0), ("ready", 1)}
            )
        )
        assert accepted_alone() == accepted
