"""The whole server on one GPU, with CUDA graphs, on each attention backend."""

import subprocess
import sys

import pytest
import torch

from support.loads import migrating, serve_load
from support.models import chat, smol, teacher_forced, tokenizer
from support.server import launch, nebula_flags, user_environment
from support.training import train

# The server computes in 16 bits, and the reference in 32.
NEAR_TIE = 0.25


@pytest.fixture(params=["flashinfer", "fa3", "triton"])
def backend(request):
    if request.param == "fa3" and torch.cuda.get_device_capability()[0] not in (8, 9):
        pytest.skip("FA3 needs Ampere, Ada or Hopper")
    return request.param


@pytest.mark.gpu
def test_a_self_draft_is_accepted_and_the_tokens_are_the_targets(backend):
    flags = [*nebula_flags(smol("360M"), smol("360M"), 2, 2), "--attention-backend", backend, "--dtype", "float16"]
    flags += ["--nebula-lease-rounds", 4]  # so that requests move
    for stage in ("draft", "target"):
        flags += [f"--nebula-{stage}-devices", "0,0", f"--nebula-{stage}-kv-tokens", 8192]
    prompts = [chat(f"Tell a story about {count} foxes.") for count in range(2, 26)]
    with launch(*flags) as server:
        assert server.log().count("Capture target verify CUDA graph end") == 2
        assert server.log().count("Capture target decode CUDA graph end") == 4  # in drafters and targets alike
        with migrating(server):
            replies = serve_load(server, prompts, 128, stagger_s=0.02)
    assert sum(reply["meta_info"]["spec_accept_rate"] for reply in replies) / len(replies) > 0.9
    assert_nearly_greedy(prompts, replies)


@pytest.mark.gpu
def test_a_self_draft_inside_the_target_has_graphs_and_is_accepted(backend):
    flags = [*nebula_flags(smol("360M"), smol("360M"), None, 1), "--attention-backend", backend, "--dtype", "float16"]
    prompts = [chat(f"Tell a story about {count} foxes.") for count in range(2, 26)]
    with launch(*flags) as server:
        assert server.log().count("Capture target decode CUDA graph end") == 2  # for plain steps, and for the draft
        replies = serve_load(server, prompts, 128, stagger_s=0.02)
    assert sum(reply["meta_info"]["spec_accept_rate"] for reply in replies) / len(replies) > 0.9
    assert_nearly_greedy(prompts, replies)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_stages_with_an_adapter_give_the_targets_tokens(backend, tmp_path, pytestconfig):
    train("adapter", smol("360M"), pytestconfig.rootpath / "benchmark" / "prompts.jsonl", tmp_path)
    flags = ["--model-path", smol("360M"), "--spec-mode", "spexis", "--pp-size", 2, "--spexis-adapter", tmp_path]
    prompts = [chat(f"Tell a story about {count} foxes.") for count in range(2, 26)]
    with launch(*flags, "--spexis-drop-share", 0.1, "--attention-backend", backend, "--dtype", "float16") as server:
        replies = server.generate(prompts, 128, ignore_eos=True)
        assert server.status()["pipeline"]["accepted"] > 100
    assert_nearly_greedy(prompts, replies)


def assert_nearly_greedy(prompts, replies):
    for prompt, ids in zip(prompts, (reply["output_ids"] for reply in replies), strict=True):
        logits = teacher_forced(smol("360M"), tokenizer().encode(prompt) + ids[:-1], last=len(ids))
        assert (logits.amax(-1) - logits[range(len(ids)), ids]).max() < NEAR_TIE


DRAFT_WITHOUT_WAITING = """
import sys, torch
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.compat.loading import load_runner
from sglang_nebula.compat.model import SrtModel
from sglang_nebula.draft.model_proposer import ModelProposer
from sglang_nebula.policy.worker.slots import Row

sizes = {"max_total_tokens": 1024, "cuda_graph_max_bs_decode": 8, "mem_fraction_static": 0.9}
runner = load_runner({"model_path": sys.argv[1], "attention_backend": sys.argv[2], "device": "cuda", **sizes})
proposer = ModelProposer(SrtModel(runner, 4), 4, runner.model_config.vocab_size)
proposer._read = lambda *results: None  # the one wait, at the end
rows = [Row(index, list(range(10 * index, 10 * index + 10))) for index in (1, 2)]
sampling = Sampling(temperature=1.0, top_p=0.9, frequency_penalty=1.0)
with torch.no_grad():
    proposer.rehearse_round(rows, 2, 4, sampling)
    runner.eager_runner = None  # every pass has to replay a graph
    torch.cuda.set_sync_debug_mode("error")
    proposer.rehearse_round(rows, 2, 4, sampling)
    runner.decode_cuda_graph_runner = None  # without penalties, the whole round is one graph
    proposer.rehearse_round(rows, 2, 4, Sampling(temperature=1.0, top_p=0.9))
"""


@pytest.mark.gpu
def test_a_draft_replays_graphs_and_never_waits_between_steps(request, backend):
    environment = user_environment(PYTHONPATH=str(request.config.rootpath / "test"))
    command = [sys.executable, "-c", DRAFT_WITHOUT_WAITING, smol("135M"), backend]
    assert subprocess.run(command, env=environment, check=False).returncode == 0
