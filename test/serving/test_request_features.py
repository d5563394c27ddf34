"""Sessions, hidden states, logit processors, embeddings as input, and the profiler, on requests that keep moving."""

import os
import signal

import pytest
import torch
from sglang.srt.sampling.custom_logit_processor import DisallowedTokensLogitsProcessor

from support.models import assert_target_chose, load_reference, small_prompt
from support.processors import CountsOn
from support.server import concurrently, launch, nebula_flags, request, wait_for

PROMPT = small_prompt(50)


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    flags = [
        *nebula_flags(models.small, models.small_draft, 1, 2),
        *("--nebula-lease-rounds", 5, "--disable-radix-cache", "--enable-streaming-session"),
        *("--enable-custom-logit-processor", "--enable-return-hidden-states"),
    ]
    (long := tmp_path_factory.mktemp("deep") / ("x" * 100)).mkdir()
    with launch(*flags, TMPDIR=str(long)) as server:
        yield server


def beside_speculation(server, models, call):
    """Its requests share batches with others that have proposals."""

    def bystander():
        reply = server.generate(small_prompt(30, 1), 200, ignore_eos=True)
        assert reply["meta_info"]["spec_num_correct_drafts"] > 0
        assert_target_chose(models.small, small_prompt(30, 1), reply["output_ids"])

    return concurrently(lambda each: each(), [call, bystander, bystander, bystander])[0]


@torch.no_grad()
def hidden_states(models, tokens):
    return load_reference(models.small).model(torch.tensor([tokens])).last_hidden_state[0]


def test_hidden_states_are_the_targets_for_the_prompt_and_for_each_token(server, models):
    fields = {"return_hidden_states": True}
    reply = beside_speculation(server, models, lambda: server.generate(PROMPT, 40, fields, ignore_eos=True))
    expected = hidden_states(models, PROMPT + reply["output_ids"][:-1])
    of_prompt, *of_output = reply["meta_info"]["hidden_states"]
    torch.testing.assert_close(torch.tensor(of_prompt + of_output), expected, atol=1e-3, rtol=0)


def test_hidden_states_outlive_their_target(server, models):
    victims = [each["pid"] for each in server.status()["workers"] if each["role"] == "target"]
    for chunk in server.stream(PROMPT, 300, {"return_hidden_states": True}, ignore_eos=True):
        if victims and len(chunk["output_ids"]) > 3:
            while victims:
                os.kill(victims.pop(), signal.SIGKILL)
            assert any(server.status()["requests"].values())
    of_prompt, *of_output = chunk["meta_info"]["hidden_states"]
    expected = hidden_states(models, PROMPT + chunk["output_ids"][:-1])
    torch.testing.assert_close(torch.tensor(of_prompt + of_output), expected, atol=1e-3, rtol=0)
    wait_for(lambda: all(each["state"] == "ready" for each in server.status()["workers"]))


def test_a_logit_processor_sees_every_token_and_one_that_fails_ends_only_its_request(server, models):
    def ask(processor, **params):
        fields = {"custom_logit_processor": processor.to_str()}
        return server.post("/generate", request(PROMPT, 30, fields, ignore_eos=True, custom_params=params))

    assert beside_speculation(server, models, lambda: ask(CountsOn)).json()["output_ids"] == list(range(100, 130))
    banned = list(range(0, 320, 2))
    output = ask(DisallowedTokensLogitsProcessor, token_ids=banned).json()["output_ids"]
    assert_target_chose(models.small, PROMPT, output, logit_bias=tuple((each, -1e4) for each in banned))
    failure = beside_speculation(server, models, lambda: ask(DisallowedTokensLogitsProcessor, token_ids=[10**6]))
    assert (failure.status_code, "custom_logit_processor failed" in failure.text) == (400, True)


def test_embeddings_stand_in_for_the_prompt(server, models):
    def ask(embeds):
        return server.post(
            "/generate", request(PROMPT, 30, {"input_ids": None, "input_embeds": embeds}, ignore_eos=True)
        )

    embeds = load_reference(models.small).get_input_embeddings().weight[PROMPT].tolist()
    assert_target_chose(
        models.small, PROMPT, beside_speculation(server, models, lambda: ask(embeds)).json()["output_ids"]
    )
    assert "must have 64 numbers" in ask([[0.5] * 3]).text


def test_a_session_goes_on_from_any_of_its_turns_on_any_target(server, models):
    session = server.post("/open_session", {"capacity_of_str_len": 1000}).json()

    def turn(tokens, whole, **link):
        reply = server.generate(tokens, 12, {"session_params": {"id": session, **link}}, ignore_eos=True)
        assert reply["meta_info"]["prompt_tokens"] == len(whole)
        assert_target_chose(models.small, whole, reply["output_ids"])
        return reply["meta_info"]["id"], whole + reply["output_ids"]

    def refusal(**link):
        reply = server.post("/generate", request([30], 2, {"session_params": {"id": session, **link}}))
        assert reply.status_code == 400
        return reply.text

    first, history = turn(PROMPT, PROMPT)
    second, longer = turn([1, 30, 31], [*history, 30, 31], rid=first)  # without the token that begins a text
    turn([32], [*longer, 32], rid=second)
    turn([33], [*PROMPT, 33], rid=first, drop_previous_output=True)
    turn([34], [*history[:7], 34], rid=first, offset=7, replace=True)
    assert "has no request" in refusal(rid=second)
    server.post("/close_session", {"session_id": session})
    assert "no open session" in refusal(rid=first)

    session = server.post("/open_session", {"capacity_of_str_len": 1000, "streaming": True}).json()
    _, history = turn(PROMPT, PROMPT)
    turn([35], [*history, 35])
    assert "takes no offset" in refusal(offset=3)


def test_each_target_writes_a_profile_of_its_own(server, tmp_path):
    assert server.post("/start_profile", {"output_dir": str(tmp_path), "activities": ["CPU"]}).status_code == 200
    concurrently(lambda seed: server.generate(small_prompt(20, seed), 10), range(4))
    assert server.post("/stop_profile").status_code == 200
    assert [len(list(tmp_path.glob(f"*target-{number}*.trace.json.gz"))) for number in range(2)] == [1, 1]


def test_ping_asks_whether_a_target_is_ready(server):
    assert server.get("/ping").status_code == 200
    for each in server.status()["workers"]:
        os.kill(each["pid"], signal.SIGKILL)
    wait_for(lambda: server.get("/ping").status_code == 503)
    wait_for(lambda: server.get("/ping").status_code == 200)
