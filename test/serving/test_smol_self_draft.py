"""2D+2T with SmolLM2-135M drafting for itself. Bad draft KV leaves the text right, and shows only in acceptance."""

import json
import re
import unittest
from itertools import cycle

import openai
import pytest
from sglang.test.kits import basic_scheduler_stress_kit, json_constrained_kit

from support.loads import migrating, serve_load
from support.models import assert_target_chose, chat, smol, tokenizer
from support.server import launch, nebula_flags

STORY = "The lighthouse keeper climbed the stairs each evening and wrote the weather in a worn blue book. "


@pytest.fixture(scope="module")
def server():
    parsers = ("--reasoning-parser", "qwen3", "--tool-call-parser", "qwen25")
    pools = ("--nebula-draft-kv-tokens", 4096, "--nebula-target-kv-tokens", 4096)
    # SGLang's kits expect a larger model. Left alone, this one ends their questions at once and never ends a number.
    defaults = ("--preferred-sampling-params", json.dumps({"min_new_tokens": 8, "frequency_penalty": 0.5}))
    defaults += ("--default-chat-template-kwargs", json.dumps({"enable_thinking": False}))
    leases = ("--nebula-lease-rounds", 2)  # so that requests move all the time
    with launch(*nebula_flags(smol("135M"), smol("135M"), 2, 2), *parsers, *pools, *defaults, *leases) as server:
        yield server


def acceptance(*replies):
    metas = [reply["meta_info"] for reply in replies]
    return sum(meta["spec_num_correct_drafts"] for meta in metas) / sum(
        meta["spec_num_proposed_drafts"] for meta in metas
    )


def test_a_self_draft_is_accepted_across_migrations(server):
    prompts = [chat(f"Tell a story about {count} foxes.") for count in range(2, 11)]
    replies, migrations = [], server.status()["kv"]["migrations"]
    with migrating(server):
        for stagger_s in (0.05, 0.0, 0.02, 0.1, 0.01, 0.2):  # whether a load is uneven depends on the machine's speed
            replies += serve_load(server, prompts, 40, stagger_s=stagger_s)
            if server.status()["kv"]["migrations"] > migrations + 2:
                break
    assert acceptance(*replies) > 0.98
    for prompt, reply in zip(cycle(prompts), replies):
        assert_target_chose(smol("135M"), prompt, reply["output_ids"])


def test_a_self_draft_is_accepted_when_sampling_with_penalties(server):
    options = {"temperature": 1.0, "top_p": 0.9, "frequency_penalty": 0.5, "ignore_eos": True}
    replies = server.generate([STORY] * 4, 21, **options)
    assert len({reply["text"] for reply in replies}) == 4
    assert acceptance(*replies) > 0.95


def test_acceptance_returns_after_a_spell_without_speculation(server):
    tokens = tokenizer().encode(STORY * 3)
    for turn, speculate in enumerate([False, True, False, True]):
        reply = server.generate(tokens, 16, ignore_eos=True, custom_params={"nebula_speculate": speculate})
        if turn:
            assert reply["meta_info"]["cached_tokens"] == len(tokens) - 1
        if speculate:
            assert reply["meta_info"]["spec_accept_rate"] == 1
        tokens += reply["output_ids"]
        server.wait_until_idle()  # a reply can reach its client before its last KV has reached the host


def test_mixed_scripts_and_emoji_stream_as_they_read_whole(server):
    prompt = "你好 hello 世界 🌍 ok 日本語 🎉 " * 5
    whole = server.generate(prompt, 36)["text"]
    texts = [chunk["text"] for chunk in server.stream(prompt, 36)]
    assert "🌍" in whole
    assert texts[-1] == whole
    assert all(whole.startswith(text) for text in texts)


def test_a_schema_binds_after_the_reasoning_block_and_speculation_goes_on(server):
    shots = "".join(f'Q: {n} + 1\n<think>\nadd one\n</think>{{"sum": {n + 1}}}\n' for n in range(1, 5))
    schema = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
    schema["additionalProperties"] = False
    reply = server.generate(
        f"{shots}Q: 5 + 1\n<think>\n", 30, {"require_reasoning": True}, json_schema=json.dumps(schema)
    )
    reasoning, answer = reply["text"].split("</think>")
    assert reasoning.strip() == "add one"
    assert isinstance(json.loads(answer)["sum"], int)
    assert reply["meta_info"]["finish_reason"]["type"] == "stop"
    assert reply["meta_info"]["spec_accept_length"] > 2


def complete(server, **options):
    """The tool calls of a reply, whole and reassembled from its stream."""
    parameters = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    client = openai.Client(base_url=f"{server.url}/v1", api_key="none")
    options |= {
        "model": "default",
        "messages": [{"role": "user", "content": "What is the weather in Paris and in Rome?"}],
        "tools": [
            {
                "type": "function",
                "function": {"name": "weather", "parameters": parameters, "strict": "tool_choice" in options},
            }
        ],
        "temperature": 0,
        "max_tokens": 90,
    }
    calls = client.chat.completions.create(**options).choices[0].message.tool_calls
    streamed = {}
    for chunk in client.chat.completions.create(**options, stream=True):
        for call in chunk.choices[0].delta.tool_calls or ():
            name, arguments = streamed.get(call.index, ("", ""))
            streamed[call.index] = (name + (call.function.name or ""), arguments + (call.function.arguments or ""))
    whole = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
    assert [(name, json.loads(arguments)) for name, arguments in streamed.values()] == whole
    return whole


def test_two_streamed_tool_calls_reassemble_to_the_whole_reply(server):
    # So small a model has to be led to make two calls.
    calls = [json.dumps({"name": "weather", "arguments": {"city": city}}) for city in ("Paris", "Rome")]
    text = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    pattern = re.sub(r"[{}]", r"\\\g<0>", text).replace("\n", r"\n")
    assert complete(server, extra_body={"regex": pattern}) == [
        ("weather", {"city": "Paris"}),
        ("weather", {"city": "Rome"}),
    ]


def test_a_required_tool_call_follows_its_schema(server):
    choice = {"type": "function", "function": {"name": "weather"}}
    ((name, arguments),) = complete(server, tool_choice=choice, parallel_tool_calls=False)
    assert (name, arguments["city"] in ("Paris", "Rome")) == ("weather", True)


class TestSGLangsKits(
    json_constrained_kit.JSONConstrainedMixin, basic_scheduler_stress_kit.BasicSchedulerStressMixin, unittest.TestCase
):
    model = "default"
    test_long_prompt = None  # 8,000 tokens would take this model too long: test_tiny_llama runs it
    test_json_openai = None  # this route ignores the default penalty, so the number never ends: test_smol_pair runs it

    @pytest.fixture(autouse=True)
    def _point_at(self, server):
        self.base_url = server.url
