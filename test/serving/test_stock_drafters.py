"""SGLang's own drafters inside our targets, with tiny random heads, against float32 `transformers`."""

import re

import pytest
import torch

from support.families import with_adapter
from support.head_servers import DRAFTERS, SAMPLINGS, check_batch, greedy_rounds, head_flags, rounds_of, steps
from support.heads import LIKELY
from support.models import assert_target_chose, small_prompt, teacher_forced
from support.server import concurrently, launch, stream_through_a_kill


@pytest.mark.parametrize("name", DRAFTERS)
def test_every_token_is_the_targets_through_a_prefix_from_the_arena_and_a_killed_target(heads, name):
    target, flags = head_flags(heads, name)
    with launch(*flags, "--spec-mode", "nebula", "--dp-size", 2, "--chunked-prefill-size", 64) as server:
        check_batch(server, target)
        totals, prompt = server.status()["scheduler"], small_prompt(100, 7)
        assert 0 < totals["accepted"] < totals["proposed"]

        cold = server.generate(prompt, 40, ignore_eos=True)
        assert_target_chose(target, prompt, cold["output_ids"])
        server.wait_until_idle()
        restored = server.status()["kv"]["restored_bytes"]
        for count in (3, 16):  # a target that has timed itself as much the faster takes all of a few
            warm = concurrently(lambda _: server.generate(prompt, 40, ignore_eos=True), range(count))
            # The other target has the head's KV only from the arena. With any other, it would propose other tokens.
            assert [rounds_of(each) for each in warm] == [rounds_of(cold)] * count
            if is_done := name == "recurrent mtp" or server.status()["kv"]["restored_bytes"] > restored:
                break
        assert is_done
        assert not any(each["restarts"] for each in server.status()["workers"])

        assert_target_chose(target, prompt, stream_through_a_kill(server, prompt, 200))


@pytest.mark.parametrize(
    ("name", "flags"),
    [("eagle3 tree", ("--tp-size", 2)), ("dflash", ("--tp-size", 2)), (None, ("--speculative-algorithm", "NGRAM"))],
)
def test_sampling_is_exact_on_two_ranks_and_with_sglangs_lookup(heads, name, flags):
    target, own = head_flags(heads, name or "eagle3")
    with launch(*(own if name else own[:2]), *flags, "--spec-mode", "nebula") as server:
        check_batch(server, target, 40)
        assert server.status()["scheduler"]["accepted"] > 0


@pytest.mark.parametrize(
    "shape",
    [("--speculative-num-draft-tokens", 3), pytest.param(steps(2, 3, 4), marks=pytest.mark.long)],
    ids=["chain", "tree"],
)
def test_sampling_is_exact_when_the_target_drafts_for_itself_with_uno(heads, tmp_path, shape):
    target = heads.pair("eagle3")[0]
    with_adapter(target, tmp_path / "adapter", 0)
    flags = "--speculative-algorithm", "UNO", "--uno-lora-path", tmp_path / "adapter", *shape
    with launch("--model-path", target, *flags, "--spec-mode", "nebula") as server:
        check_batch(server, target, 40)
        totals = server.status()["scheduler"]
        assert totals["rounds"] < totals["accepted"] < totals["proposed"]
        reply = server.generate(small_prompt(20), 30, {"return_logprob": True}, regex="[a-c]{9}!")
        assert re.fullmatch("[a-c]{9}!", reply["text"])
        assert len(reply["meta_info"]["output_token_logprobs"]) == len(reply["output_ids"])


def test_a_tree_is_the_one_that_sglangs_own_server_drafts(heads):
    flags = *head_flags(heads, "eagle3 tree")[1], "--speculative-algorithm", "EAGLE3"
    assert greedy_rounds(*flags) == greedy_rounds(*flags, "--spec-mode", "nebula")


@pytest.mark.parametrize("name", ["eagle3", "eagle3 tree"], scope="class")
class TestRequestsThatKeepLeavingForTheArena:
    @pytest.fixture(scope="class")
    def served(self, heads, name):
        target, flags = head_flags(heads, name)
        moves = "--dp-size", 2, "--nebula-lease-rounds", 4, "--nebula-target-kv-tokens", 256
        with launch(*flags, "--spec-mode", "nebula", *moves) as server:
            yield server, target

    def test_sampling_is_exact_while_the_pools_are_full(self, served):
        server, target = served
        check_batch(server, target, 60, (100, 110, 120, 130))
        assert server.status()["kv"]["residency_misses"] > len(SAMPLINGS), "each was restored, on average, repeatedly"

    def test_a_stop_inside_a_run_ends_the_reply_there_and_logprobs_are_the_targets(self, served):
        (server, target), prompt = served, small_prompt(20)
        whole = server.generate(prompt, 30, ignore_eos=True)["output_ids"]
        for token in set(whole):
            reply = server.generate(prompt, 30, {"return_logprob": True}, stop_token_ids=[token])
            output = reply["output_ids"]
            assert output == whole[: whole.index(token) + 1]
            expected = teacher_forced(target, prompt + output[:-1], len(output)).log_softmax(1)[
                range(len(output)), output
            ]
            values = [each[0] for each in reply["meta_info"]["output_token_logprobs"]]
            torch.testing.assert_close(torch.tensor(values), expected, atol=1e-3, rtol=0)

    def test_a_minimum_length_and_a_grammar_hold_at_every_position(self, served):
        (server, _), prompt, stops = served, small_prompt(20), list(range(LIKELY.start, LIKELY.stop - 1))

        def ask(options):
            return server.generate(prompt, 60, **options)

        requests = {"min_new_tokens": 11, "stop_token_ids": stops}, {"regex": "[a-c]{25}!"}, {"ignore_eos": True}
        long, matched, _ = concurrently(ask, requests)
        assert (long["output_ids"][-1] in stops, 11 < len(long["output_ids"]) < 20) == (True, True)
        assert re.fullmatch("[a-c]{25}!", matched["text"])
        server.wait_until_idle()
        assert not any(each["restarts"] for each in server.status()["workers"])
