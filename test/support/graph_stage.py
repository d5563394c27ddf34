"""`python -m support.graph_stage MODEL RANK MEETING_PLACE`: one of two stages, on each GPU backend's graphs."""

import os
import pkgutil
import sys

import pytest
import torch
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner

from sglang_nebula.compat.loading import load_runner
from sglang_nebula.policy.worker.slots import Row
from sglang_nebula.spexis.compat.shard import SrtShard
from sglang_nebula.worker.model import Segments
from support import gpu_stand_ins
from support.models import small_prompt, teacher_forced

PREFIXES, STEPS = [7, 20, 1], 3  # three requests, which a graph pads to four


def decode(runner, path, is_last, backend, patch):
    rows, texts = [1, 2, 3], [small_prompt(32, row + len(backend)) for row in (1, 2, 3)]
    shard = SrtShard(runner, 2)
    shard.map_slots([Row(row, list(range(row, 100, 3))) for row in rows])
    prompts = [token for text, end in zip(texts, PREFIXES, strict=True) for token in text[:end]]
    shard.pass_on(Segments(rows, [0] * 3, PREFIXES, torch.tensor(prompts)), is_prefill=True)
    assert any(runner.model.model.forward._passes.values()), "the prefill did not run as one program"

    patch.setattr(runner, "attn_backend", pkgutil.resolve_name(backend)(runner))
    patch.setattr(ForwardMode, "is_cpu_graph", ForwardMode.is_cuda_graph)
    patch.setattr(runner, "decode_cuda_graph_runner", DecodeCudaGraphRunner(runner))
    for step in range(STEPS):
        seen = [text[: end + step + 1] for text, end in zip(texts, PREFIXES, strict=True)]
        segments = Segments(rows, [len(each) - 1 for each in seen], [1] * 3, torch.tensor([each[-1] for each in seen]))
        values = shard.pass_on(segments, is_prefill=False).values
        assert len(values) == len(rows)
        if is_last:
            expected = torch.stack([teacher_forced(path, each)[-1] for each in seen])
            torch.testing.assert_close(values, expected, atol=1e-3, rtol=0)
    assert runner.decode_cuda_graph_runner.backend.replays == STEPS
    torch.distributed.barrier()


if __name__ == "__main__":
    path, rank, place = sys.argv[1], int(sys.argv[2]), os.open(sys.argv[3], os.O_RDWR)
    sizes = {"max_total_tokens": 512, "max_running_requests": 4, "context_length": 64, "cuda_graph_bs_decode": [4]}
    flags = {"model_path": path, "device": "cpu", "mem_fraction_static": 0.99, "pp_size": 2, **sizes}
    flags["disable_overlap_schedule"] = True
    runner = load_runner(flags, rank=rank, meeting_place=place)
    for backend in gpu_stand_ins.BACKENDS.values():
        with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
            gpu_stand_ins.install(patch)
            decode(runner, path, rank == 1, backend, patch)
