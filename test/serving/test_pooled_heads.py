"""Heads on the drafters, with tiny random checkpoints, against float32 `transformers` and SGLang's own server."""

import os
import signal

import pytest

from support.draft_log import DraftLog
from support.head_servers import check_batch, head_flags
from support.models import assert_target_chose, small_prompt
from support.server import concurrently, launch, stream_through_a_kill, wait_for

NAMES = ("eagle3", "mtp", "recurrent mtp", "dflash")
POOL = "--spec-mode", "nebula", "--nebula-depth", "fixed", "--chunked-prefill-size", 64
PROMPTS = [small_prompt(length, length) for length in (150, 20, 1)]
NEW_TOKENS = 60


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return DraftLog(tmp_path_factory.mktemp("drafts") / "log")


def chains(log, server, prompt, copies=1):
    def generate(_):
        return server.generate(prompt, NEW_TOKENS, ignore_eos=True)["output_ids"]

    replies = []
    verified = log.of(lambda: replies.extend(concurrently(generate, range(copies))))
    return replies, verified


def assert_same_drafts(found, expected):
    """A request may take a plain step while it changes drafters, and its last drafts are cut to its limit.

    Beside others' drafts, a recurrent target pads a plain step with token 0.
    """
    (replies, ours), ((reply,), theirs) = found, expected
    assert replies == [reply] * len(replies)
    theirs = dict(theirs[:-3])
    pairs = [(chain, theirs[at][: len(chain)]) for at, chain in ours if at in theirs and any(chain[1:])]
    assert [own for own, _ in pairs] == [other for _, other in pairs]
    assert len(pairs) > 0.7 * len(theirs) * len(replies)


def drafters(server):
    return [each for each in server.status()["workers"] if each["role"] == "draft"]


@pytest.mark.parametrize("name", NAMES, scope="class")
class TestEachKind:
    @pytest.fixture(scope="class")
    def served(self, heads, log, name):
        """With what SGLang's own server makes of the prompts. Leases end often, and each restores its KV."""
        target, flags = head_flags(heads, name)
        flags += log.flags
        with launch(*flags) as server:
            stock = [chains(log, server, each) for each in PROMPTS]
        workers = "--nebula-draft-workers", 2, "--nebula-target-workers", 2, "--nebula-lease-rounds", 9
        with launch(*flags, *POOL, *workers, "--nebula-kv-restore", "full", "--nebula-overlap", "off") as server:
            yield server, target, stock

    def test_it_proposes_what_sglang_does_on_cold_and_warm_prompts_and_after_moves(self, served, log):
        server, target, stock = served
        for prompt, expected in zip(PROMPTS, stock, strict=True):
            assert_target_chose(target, prompt, expected[0][0])
            assert_same_drafts(chains(log, server, prompt), expected)
            assert_same_drafts(chains(log, server, prompt, copies=3), expected)
        status = server.status()
        assert min(status["kv"]["restored_bytes"], status["features"]["read_bytes"]) > 0

    def test_sampled_text_is_that_of_plain_steps(self, served):
        server, target, _ = served
        check_batch(server, target)
        seeded = {"temperature": 1.0, "sampling_seed": 5, "ignore_eos": True}
        plain = server.generate(PROMPTS[1], 60, custom_params={"nebula_speculate": False}, **seeded)
        assert server.generate(PROMPTS[1], 60, **seeded)["output_ids"] == plain["output_ids"]

    def test_a_request_outlives_its_drafter_and_its_target_and_goes_on_speculating(self, served):
        server, target, _ = served
        prompt, before = PROMPTS[1], None
        for chunk in server.stream(prompt, 300, ignore_eos=True):
            if before is None and len(chunk["output_ids"]) > 20:
                server.post("/pause_generation", {"mode": "in_place"})
                victim = max(drafters(server), key=lambda each: each["kv_tokens_in_use"])
                os.kill(victim["pid"], signal.SIGKILL)
                before = server.status()["scheduler"]
                server.post("/continue_generation", {})
        assert_target_chose(target, prompt, chunk["output_ids"])
        after = server.status()["scheduler"]
        rounds, plain, accepted = (after[each] - before[each] for each in ("rounds", "plain_steps", "accepted"))
        assert accepted > before["accepted"] / before["rounds"] * rounds / 3
        assert plain < rounds / 2
        wait_for(lambda: all(each["state"] == "ready" for each in drafters(server)), 200)
        assert_target_chose(target, prompt, stream_through_a_kill(server, prompt, 300))


def test_a_target_splits_the_features_over_its_ranks_and_keeps_them_through_plain_steps(heads, log):
    target, flags = head_flags(heads, "eagle3")
    flags += log.flags
    with launch(*flags) as server:
        stock = chains(log, server, PROMPTS[0])
    sizes = "--nebula-draft-workers", 1, "--tp-size", 2, "--page-size", 4
    with launch(*flags, *POOL, *sizes, "--nebula-overlap", "off") as server:
        server.generate(PROMPTS[0], 100, ignore_eos=True, custom_params={"nebula_speculate": False})
        assert_same_drafts(chains(log, server, PROMPTS[0]), stock)
        check_batch(server, target)


def test_a_head_drafts_ahead_and_a_lookup_fills_in(heads):
    target, flags = head_flags(heads, "eagle3")
    ours = "--nebula-overlap", "on", "--nebula-drafter", "model+ngram", "--nebula-target-workers", 1
    with launch(*flags, *POOL, *ours) as server:
        for prompt in PROMPTS:
            assert_target_chose(target, prompt, server.generate(prompt, 100, ignore_eos=True)["output_ids"])
        check_batch(server, target)
        status = server.status()
        assert min(*status["overlap"].values(), status["scheduler"]["looked_up_rounds"]) > 0
        assert not any(each["restarts"] for each in status["workers"])
