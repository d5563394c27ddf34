"""SmolLM2-135M with two n-gram drafters, and no draft model."""

import os
import signal

import pytest

from support.models import assert_target_chose, chat, smol
from support.server import concurrently, launch, wait_for

TEXT = "The old lighthouse keeper counted seven ships, wrote their names in a green book, and went to bed."
COPY = f"{TEXT}\n{TEXT}\nThe old"


@pytest.fixture(scope="module")
def server():
    flags = ["--spec-mode", "nebula", "--model-path", smol("135M"), "--nebula-drafter", "ngram"]
    with launch(*flags, "--nebula-draft-workers", 2, "--max-total-tokens", 2000) as server:
        yield server


def test_text_that_repeats_the_prompt_takes_few_rounds_and_no_text_changes(server):
    assert server.generate(COPY, 20)["meta_info"]["spec_accept_length"] > 2
    cases = [(prompt, temperature) for prompt in (COPY, chat("Name three birds.")) for temperature in (0, 0.7)]
    replies = concurrently(lambda case: server.generate(case[0], 20, temperature=case[1], sampling_seed=3), cases)
    for (prompt, temperature), reply in zip(cases, replies, strict=True):
        assert_target_chose(smol("135M"), prompt, reply["output_ids"], temperature=temperature, seed=3)
    server.wait_until_idle()


def test_the_drafters_have_no_device_and_are_restarted_and_added_like_any_other(server):
    def drafters():
        return [each for each in server.status()["workers"] if each["role"] == "draft"]

    assert [each["device"] for each in drafters()] == ["none"] * 2
    for each in drafters():
        os.kill(each["pid"], signal.SIGKILL)
    assert server.post("/nebula/workers", {"role": "draft"}).status_code == 202
    wait_for(lambda: [(each["state"], each["restarts"]) for each in drafters()] == [("ready", 1)] * 2 + [("ready", 0)])
    assert server.generate(COPY, 20)["meta_info"]["spec_accept_length"] > 2
