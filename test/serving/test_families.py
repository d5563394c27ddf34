"""A tiny checkpoint of each kind of model, as the target and as its draft, against float32 `transformers`."""

import pytest

from support.families import IMAGE, WINDOW, assert_target_saw, picture
from support.models import assert_target_chose, small_prompt
from support.server import concurrently, launch, nebula_flags, stream_through_a_kill

KINDS = ("deepseek_v3", "gemma3_text", "gpt_oss", "qwen3_moe", "qwen3_next", "qwen2_vl")
# A recurrent model's prefix is only on the target that prefilled it. Of two targets, both have it after one miss.
TRIES = dict.fromkeys(KINDS, 1) | {"qwen3_next": 2}
# Shorter and longer than a window, than a block of the arena, and than a chunk of a prefill.
LENGTHS = (5, WINDOW, 70, 150, 300)
SMALL_CHUNKS = ("--chunked-prefill-size", 128)
SAMPLED = {"temperature": 0.8, "top_k": 20}


def text_prompt(length, seed=0):
    return small_prompt(length, length + seed)


def check_replies(server, target, prompts, new_tokens=48):
    """Every other one is sampled. Returns the replies."""

    def generate(index):
        params = SAMPLED | {"sampling_seed": index} if index % 2 else {}
        return server.generate(prompts[index], new_tokens, ignore_eos=True, **params)

    replies = concurrently(generate, range(len(prompts)))
    for index, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        assert len(reply["output_ids"]) == new_tokens
        assert_target_chose(target, prompt, reply["output_ids"], **SAMPLED | {"seed": index} if index % 2 else {})
    return replies


def check_two_turns(server, target, tries=1):
    """The second goes on from the first, and so from its cached prefix. Both have proposals passed and rejected."""
    prompts = list(map(text_prompt, LENGTHS))
    first = check_replies(server, target, prompts)
    longer = [prompt + reply["output_ids"] + [33] for prompt, reply in zip(prompts, first, strict=True)]
    check_replies(server, target, longer)
    server.wait_until_idle()
    again = [check_replies(server, target, [longer[-1] + [34]])[0] for _ in range(tries)]
    assert max(each["meta_info"]["cached_tokens"] for each in again) >= LENGTHS[-1] // 2
    totals = server.status()["scheduler"]
    assert totals["proposed"] / 2 < totals["accepted"] < totals["proposed"]
    server.wait_until_idle()
    assert not any(each["restarts"] for each in server.status()["workers"])


def decoded_tokens(server):
    totals = server.status()["scheduler"]
    return totals["rounds"] + totals["accepted"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_token_is_the_targets_with_leases_of_one_round(families, kind):
    target, draft = families.pair(kind)
    with launch(*nebula_flags(target, draft, 2, 2), "--nebula-lease-rounds", 1, *SMALL_CHUNKS) as server:
        before = decoded_tokens(server)
        check_two_turns(server, target, TRIES[kind])
        status = server.status()
        assert min(status["kv"]["migrations"], status["kv"]["restored_bytes"]) > 0
        # Requests went on from what the arenas had. A lease that had to compute its KV again would end with a prefill.
        assert decoded_tokens(server) - before == (2 * len(LENGTHS) + TRIES[kind]) * 47


@pytest.mark.parametrize("kind", KINDS)
def test_every_token_is_the_targets_with_drafters_inside_and_a_killed_target(families, kind):
    target, draft = families.pair(kind)
    with launch(*nebula_flags(target, draft, None, 2), *SMALL_CHUNKS) as server:
        check_two_turns(server, target, TRIES[kind])
        before, prompt = server.status()["kv"]["restored_bytes"], text_prompt(200)
        assert_target_chose(target, prompt, stream_through_a_kill(server, prompt, 300))
        assert kind == "qwen3_next" or server.status()["kv"]["restored_bytes"] > before


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("gpt_oss", ("--page-size", 8, "--swa-full-tokens-ratio", 0.3, "--nebula-lease-rounds", 2)),
        ("gpt_oss", ("--swa-full-tokens-ratio", 0.25, "--nebula-overlap", "on")),
        ("qwen3_next", ("--page-size", 16, "--max-mamba-cache-size", 10, "--nebula-kv-restore", "full")),
    ],
)
def test_pools_that_are_too_small_for_all_requests_change_no_token(families, kind, flags):
    """The longest request does not fit into the pool of the sliding-window layers, and few have a recurrent state."""
    target, draft = families.pair(kind)
    sizes = "--nebula-target-kv-tokens", 1024, "--max-total-tokens", 8192, *SMALL_CHUNKS
    with launch(*nebula_flags(target, draft, 1, 2), *sizes, *flags) as server:
        prompts = [text_prompt(length, seed) for length in (40, 600) for seed in range(3)]
        check_replies(server, target, prompts, 60 if kind == "qwen3_next" else 200)  # a state does not grow
        server.wait_until_idle()
        assert not any(each["restarts"] for each in server.status()["workers"])


@pytest.mark.parametrize(
    ("kind", "drafters", "flags"),
    [
        ("qwen3_moe", 1, ("--ep-size", 2)),
        ("deepseek_v3", 1, ("--nebula-lease-rounds", 3, "--nebula-kv-restore", "full")),
        ("deepseek_v3", 1, ("--enable-dp-attention", "--dp-size", 2, "--nebula-kv-restore", "full")),
        ("qwen3_moe", None, ("--attn-dp-size", 2, "--ep-size", 2)),
    ],
)
def test_a_target_splits_its_experts_and_its_requests_over_ranks(families, kind, drafters, flags):
    target, draft = families.pair(kind)
    with launch(*nebula_flags(target, draft, drafters, 1), "--tp-size", 2, *flags, *SMALL_CHUNKS) as server:
        check_two_turns(server, target)
        # Alone, a request leaves one replica with nothing to do. The second takes plain steps.
        for params in ({}, {"custom_params": {"nebula_speculate": False}}):
            assert_target_chose(target, [40, 41], server.generate([40, 41], 20, **params)["output_ids"])
        assert server.post("/update_weights_from_disk", {"model_path": draft}).json()["success"]
        check_replies(server, draft, [text_prompt(70), text_prompt(71)])


def test_the_hierarchical_cache_keeps_what_no_longer_fits_a_target(families):
    target, draft = families.pair("qwen3_moe")
    sizes = "--nebula-target-kv-tokens", 1024, "--max-total-tokens", 1024, "--hicache-ratio", 8
    flags = *nebula_flags(target, draft, 1, 1), "--enable-hierarchical-cache", "--enable-mixed-chunk"
    with launch(*flags, *sizes, "--nebula-lease-rounds", 5) as server:
        prompts = [text_prompt(400, seed) for seed in range(5)]
        for _ in range(2):
            replies = [check_replies(server, target, [each])[0] for each in prompts]
        # The target's pool and the arena each have room for two of the five.
        assert [each["meta_info"]["cached_tokens"] for each in replies] == [399] * 5
        check_replies(server, target, prompts)
        assert server.post("/update_weights_from_disk", {"model_path": draft}).json()["success"]
        check_replies(server, draft, prompts)


def test_a_request_with_an_image_is_answered_exactly_beside_text_and_through_moves(families):
    target, draft = families.pair("qwen2_vl")
    text, pictures = f"look at {IMAGE} and tell", [picture(0), picture(1)]
    flags = *nebula_flags(target, draft, 1, 2), "--nebula-lease-rounds", 4, "--nebula-kv-restore", "full"
    with launch(*flags) as server:

        def ask(seen):
            if seen is None:
                return check_replies(server, target, [text_prompt(70)])[0]
            return server.generate(text, 40, {"image_data": seen[1]}, ignore_eos=True)

        for _ in range(2):  # the same tokens with another image must not find the first one's KV
            *replies, beside = concurrently(ask, [*pictures, None])
            assert beside["meta_info"]["spec_num_correct_drafts"] > 0
            assert replies[0]["output_ids"] != replies[1]["output_ids"]
            for reply, (image, _) in zip(replies, pictures, strict=True):
                assert_target_saw(target, text, image, reply["output_ids"])
        assert server.status()["kv"]["restored_bytes"] > 0
        image, url = picture(2)
        output = stream_through_a_kill(server, text, 300, {"image_data": url})
        assert_target_saw(target, text, image, output)
