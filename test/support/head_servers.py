"""Servers with the tiny heads, in either placement, and what their tests have in common."""

from support.models import assert_target_chose, small_prompt
from support.server import concurrently, launch


def steps(count, branches=1, nodes=None):
    names = "--speculative-num-steps", "--speculative-eagle-topk", "--speculative-num-draft-tokens"
    return [each for pair in zip(names, (count, branches, nodes or count + 1), strict=True) for each in pair]


# A checkpoint, and the flags with which SGLang's users run it. Those that name no algorithm are recognised.
DRAFTERS = {
    "eagle3": ("eagle3", "--speculative-algorithm", "EAGLE3", *steps(3)),
    "eagle3 tree": ("eagle3", *steps(3, 2, 7)),
    "mtp": ("deepseek_v3_mtp", "--speculative-algorithm", "NEXTN", *steps(2)),
    "recurrent mtp": ("qwen3_next_mtp", "--speculative-algorithm", "NEXTN", *steps(2)),
    "dflash": ("dflash", "--speculative-algorithm", "DFLASH"),
    "dspark": ("dspark",),
    "standalone tree": ("standalone", "--speculative-algorithm", "STANDALONE", *steps(2, 3, 6)),
}
SAMPLINGS = [
    {},
    {"temperature": 1.0, "top_k": 3, "seed": 1},
    {"temperature": 0.7, "top_p": 0.9, "frequency_penalty": 0.1, "seed": 2},
    {"repetition_penalty": 1.3, "presence_penalty": 0.5},
]


def head_flags(heads, name):
    """With the target's folder."""
    kind, *flags = DRAFTERS[name]
    target, head = heads.pair(kind)
    own = ("--speculative-draft-model-path", head) if head != target else ()
    return target, ["--model-path", target, *own, *flags]


def check_batch(server, target, new_tokens=24, lengths=(1, 40, 90, 20)):
    def generate(index):
        params = {"sampling_seed" if name == "seed" else name: each for name, each in SAMPLINGS[index].items()}
        return server.generate(small_prompt(lengths[index], index), new_tokens, ignore_eos=True, **params)

    for index, reply in enumerate(concurrently(generate, range(len(SAMPLINGS)))):
        assert len(reply["output_ids"]) == new_tokens
        assert_target_chose(target, small_prompt(lengths[index], index), reply["output_ids"], **SAMPLINGS[index])


def rounds_of(reply):
    """Its tokens, and how many of its rounds passed no proposal, one, and so on."""
    return reply["output_ids"], reply["meta_info"]["spec_correct_drafts_histogram"]


def greedy_rounds(*flags):
    with launch(*flags) as server:
        return [rounds_of(server.generate(small_prompt(30, seed), 100, ignore_eos=True)) for seed in range(2)]
