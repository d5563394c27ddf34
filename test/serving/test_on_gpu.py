"""The whole server on one GPU, with CUDA graphs, on each attention backend."""

import pytest
import torch

from support.models import chat, smol, teacher_forced, tokenizer
from support.server import launch, nebula_flags, serve_load

# The server computes in 16 bits, and the reference in 32.
NEAR_TIE = 0.25


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["flashinfer", "fa3", "triton"])
def test_a_self_draft_is_accepted_and_the_tokens_are_the_targets(backend):
    if backend == "fa3" and torch.cuda.get_device_capability()[0] not in (8, 9):
        pytest.skip("FA3 needs Ampere, Ada or Hopper")
    flags = [*nebula_flags(smol("360M"), smol("360M"), 2, 2), "--attention-backend", backend, "--dtype", "float16"]
    for stage in ("draft", "target"):
        flags += [f"--nebula-{stage}-devices", "0,0", f"--nebula-{stage}-kv-tokens", 8192]
    prompts = [chat(f"Tell a story about {count} foxes.") for count in range(2, 26)]
    with launch(*flags) as server:
        assert server.log().count("Capture target verify CUDA graph end") == 2
        assert server.log().count("Capture target decode CUDA graph end") == 2  # SGLang's name for any plain model
        replies = serve_load(server, prompts, 128, stagger_s=0.02)
    assert sum(reply["meta_info"]["spec_accept_rate"] for reply in replies) / len(replies) > 0.9
    for prompt, ids in zip(prompts, (reply["output_ids"] for reply in replies), strict=True):
        logits = teacher_forced(smol("360M"), tokenizer().encode(prompt) + ids[:-1], last=len(ids))
        assert (logits.amax(-1) - logits[range(len(ids)), ids]).max() < NEAR_TIE
