"""SGLang's own drafters inside our targets, with tiny random heads, against float32 `transformers`."""

import re
from collections import Counter

import pytest
import torch
import transformers
from safetensors.torch import load_file

from sglang_nebula.tools.train.eagle3 import draft_along
from sglang_nebula.tools.train.eagle3_head import Eagle3Head
from sglang_nebula.tools.train.teacher import Teacher
from support.heads import LIKELY
from support.models import assert_target_chose, small_prompt, teacher_forced
from support.server import concurrently, launch, stream_through_a_kill
from support.training import questions, train, write_questions


def steps(count, branches=1, nodes=None):
    names = "--speculative-num-steps", "--speculative-eagle-topk", "--speculative-num-draft-tokens"
    return [each for pair in zip(names, (count, branches, nodes or count + 1), strict=True) for each in pair]


# A checkpoint, and the flags with which SGLang's users run it. Those that name no algorithm are recognised.
DRAFTERS = {
    "eagle3": ("eagle3", "--speculative-algorithm", "EAGLE3", *steps(3)),
    "eagle3 tree": ("eagle3", *steps(3, 2, 7)),
    "mtp": ("deepseek_v3_mtp", "--speculative-algorithm", "NEXTN", *steps(2)),
    "recurrent mtp": ("qwen3_next_mtp", "--speculative-algorithm", "NEXTN", *steps(2)),
    "dflash": ("dflash",),
    "dspark": ("dspark", "--speculative-algorithm", "DSPARK"),
    "standalone tree": ("standalone", "--speculative-algorithm", "STANDALONE", *steps(2, 3, 6)),
}
SAMPLINGS = [
    {},
    {"temperature": 1.0, "top_k": 3, "seed": 1},
    {"temperature": 0.7, "top_p": 0.9, "frequency_penalty": 0.1, "seed": 2},
    {"repetition_penalty": 1.3, "presence_penalty": 0.5},
]


def stock_flags(heads, name):
    kind, *flags = DRAFTERS[name]
    target, head = heads.pair(kind)
    return target, [
        "--model-path",
        target,
        *(("--speculative-draft-model-path", head) if head != target else ()),
        *flags,
    ]


def check_batch(server, target, new_tokens=24, lengths=(3, 40, 90, 20)):
    def generate(index):
        params = {"sampling_seed" if name == "seed" else name: each for name, each in SAMPLINGS[index].items()}
        return server.generate(small_prompt(lengths[index], index), new_tokens, ignore_eos=True, **params)

    for index, reply in enumerate(concurrently(generate, range(len(SAMPLINGS)))):
        assert len(reply["output_ids"]) == new_tokens
        assert_target_chose(target, small_prompt(lengths[index], index), reply["output_ids"], **SAMPLINGS[index])


def rounds_of(reply):
    return reply["output_ids"], reply["meta_info"]["spec_correct_drafts_histogram"]


@pytest.mark.parametrize("name", DRAFTERS)
def test_every_token_is_the_targets_through_a_prefix_from_the_arena_and_a_killed_target(heads, forked, name):
    target, flags = stock_flags(heads, name)
    with launch(
        *flags, "--spec-mode", "nebula", "--dp-size", 2, "--chunked-prefill-size", 64, command=forked
    ) as server:
        check_batch(server, target)
        totals, prompt = server.status()["scheduler"], small_prompt(100, 7)
        assert 0 < totals["accepted"] < totals["proposed"]

        cold = server.generate(prompt, 40, ignore_eos=True)
        assert_target_chose(target, prompt, cold["output_ids"])
        server.wait_until_idle()
        restored = server.status()["kv"]["restored_bytes"]
        warm = concurrently(lambda _: server.generate(prompt, 40, ignore_eos=True), range(3))
        # The other target has the head's KV only from the arena. With any other, it would propose other tokens.
        assert [rounds_of(each) for each in warm] == [rounds_of(cold)] * 3
        assert name == "recurrent mtp" or server.status()["kv"]["restored_bytes"] > restored
        assert not any(each["restarts"] for each in server.status()["workers"])

        assert_target_chose(target, prompt, stream_through_a_kill(server, prompt, 200))


@pytest.mark.parametrize("name", ["eagle3 tree", "dflash"])
def test_it_proposes_what_it_does_in_sglangs_own_server(heads, forked, name):
    replies = []
    for ours in ((), ("--spec-mode", "nebula")):
        with launch(*stock_flags(heads, name)[1], *ours, command=forked) as server:
            replies.append([server.generate(small_prompt(30, seed), 200, stop_token_ids=[9]) for seed in range(2)])
    assert list(map(rounds_of, replies[0])) == list(map(rounds_of, replies[1]))


def test_a_trained_head_proposes_in_the_server_what_it_does_in_training(heads, forked, tmp_path):
    """A wrong layer, shift or position in either would leave the text right."""
    target, data = heads.pair("eagle3")[0], write_questions(tmp_path / "questions.jsonl", 140)
    report = train("eagle3", target, data, tmp_path / "head", "--draft-vocab-size", 16, "--learning-rate", 0.01)
    flags = "--model-path", target, "--speculative-draft-model-path", tmp_path / "head", *steps(3)
    teacher = Teacher(target, 2, None, trust_remote_code=False, for_eagle3=True)
    teacher.load()
    config = transformers.AutoConfig.from_pretrained(tmp_path / "head")
    head, weights = Eagle3Head(config), load_file(tmp_path / "head" / "model.safetensors")
    head.load_state_dict(weights, strict=False)
    with launch(*flags, "--spec-mode", "nebula", command=forked) as server:
        for prompt in map(teacher.encode, questions(4)):
            reply = teacher.answer([prompt], 40, lambda count: None)[0]
            output, drafts = (
                reply.tokens[len(prompt) :],
                [each.argmax(-1) for each in draft_along(head, teacher, reply)],
            )
            expected, at = Counter(), 0
            while at + 4 < len(output):
                proposals = torch.stack([each[at] + weights["d2t"][each[at]] for each in drafts])
                accepted = int((proposals == output[at + 1 : at + 4]).cumprod(0).sum())
                expected[accepted], at = expected[accepted] + 1, at + accepted + 1
            served = server.generate(prompt, at + 1)["meta_info"]["spec_correct_drafts_histogram"]
            assert +Counter(dict(enumerate(served))) == expected
    assert 0.4 < report["held_out"]["passed"][0] > report["held_out"]["passed"][2] > 0


@pytest.mark.parametrize("name", ["eagle3", "eagle3 tree"], scope="class")
class TestRequestsThatKeepMoving:
    @pytest.fixture(scope="class")
    def served(self, heads, forked, name):
        target, flags = stock_flags(heads, name)
        moves = "--dp-size", 2, "--nebula-lease-rounds", 4, "--nebula-target-kv-tokens", 256
        with launch(*flags, "--spec-mode", "nebula", *moves, command=forked) as server:
            yield server, target

    def test_sampling_is_exact_while_the_pools_are_full(self, served):
        server, target = served
        check_batch(server, target, 60, (100, 110, 120, 130))
        assert min(server.status()["kv"][each] for each in ("migrations", "restored_bytes")) > 0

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
