"""The README's server: 2D+2T, with SmolLM2-135M drafting for SmolLM2-360M, under the clients that users have."""

import json
import re
import unittest

import openai
import pytest
import sglang as sgl
from sglang.test.kits import json_constrained_kit

from support.models import assert_target_chose, chat, smol
from support.server import concurrently, launch, nebula_flags, run_to_end

POOLS = ("--nebula-draft-kv-tokens", 2048, "--nebula-target-kv-tokens", 2048)
QUESTIONS = [
    "Write a Python function that reverses a list.",
    "List the days of the week.",
    "What is the capital of France, and what is it known for?",
    "Count from 1 to 20.",
    "Write a Python function that adds two numbers.",
    "Explain what a prime number is.",
    "List the months of the year.",
]


@pytest.fixture(scope="module")
def server():
    with launch(
        *nebula_flags(smol("360M"), smol("135M"), 2, 2, depth="adaptive"), "--max-total-tokens", 4096, *POOLS
    ) as server:
        yield server


def test_concurrent_load_gets_the_targets_tokens_at_whatever_depths_are_chosen(server):
    prompts = [chat(question) for question in QUESTIONS]
    replies = concurrently(lambda prompt: server.generate(prompt, 32, ignore_eos=True), prompts, stagger_s=0.4)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_target_chose(smol("360M"), prompt, reply["output_ids"])
    metas = [reply["meta_info"] for reply in replies]
    # A draft of over a third of the target's size never pays at the full depth.
    assert sum(meta["spec_num_proposed_drafts"] for meta in metas) < 3 * sum(meta["spec_verify_ct"] for meta in metas)
    server.wait_until_idle()


def test_bench_serving_completes(server, tmp_path):
    options = "--dataset-name random-ids --num-prompts 4 --random-input-len 32 --random-output-len 8"
    run_to_end("sglang.bench_serving", "--base-url", server.url, *options.split(), "--output-file", tmp_path / "result")
    assert json.loads((tmp_path / "result").read_text())["completed"] == 4


def test_the_openai_client_streams_what_it_would_get_whole(server):
    client = openai.Client(base_url=f"{server.url}/v1", api_key="none")
    question = [{"role": "user", "content": QUESTIONS[1]}]
    options = {
        "model": "default",
        "messages": question,
        "max_tokens": 14,
        "temperature": 0.8,
        "seed": 3,
        "logprobs": True,
    }
    whole = client.chat.completions.create(**options)
    *chunks, last = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    deltas = [chunk.choices[0] for chunk in chunks]
    assert "".join(each.delta.content or "" for each in deltas) == whole.choices[0].message.content
    streamed_tokens = [entry.token for each in deltas if each.logprobs for entry in each.logprobs.content]
    assert streamed_tokens == [entry.token for entry in whole.choices[0].logprobs.content]
    assert last.usage.completion_tokens == whole.usage.completion_tokens == len(streamed_tokens)


def test_the_programs_in_the_docs_run(server, request, capsys):
    page = (request.config.rootpath / "docs" / "requests.md").read_text()
    programs = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "sgl.function" in code]
    assert len(programs) == 2
    for program in programs:
        exec(program.replace("http://127.0.0.1:30000", server.url), {"__name__": "__main__"})
    printed = capsys.readouterr().out
    assert re.search(r"^France: Paris, founded \d{3,4}$", printed, re.MULTILINE)
    assert re.search(r"^Japan: Tokyo, founded \d{3,4}$", printed, re.MULTILINE)
    assert re.search(r"Sleep: Try to \w.*Food: Try to \w.*In short, \w", printed, re.DOTALL)
    sgl.set_default_backend(None)


class TestSGLangsKit(unittest.TestCase):
    model = "default"
    json_schema = json_constrained_kit.JSONConstrainedMixin.json_schema
    test_json_openai = json_constrained_kit.JSONConstrainedMixin.test_json_openai

    @pytest.fixture(autouse=True)
    def _point_at(self, server):
        self.base_url = server.url
