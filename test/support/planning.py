"""Plans a launch without starting it, for this machine or for GPUs that it does not have."""

import functools
from types import SimpleNamespace

import torch
from sglang.srt import platforms
from sglang.srt.plugins import load_plugins

from sglang_nebula.compat import configs, machine
from sglang_nebula.compat.flags import NebulaServerArgs
from sglang_nebula.launch import planning

NGRAM = {"nebula_drafter": "ngram", "speculative_draft_model_path": None}

# Each plan compares two tokenizers, and loading them is most of its time.
configs.get_tokenizer = functools.cache(configs.get_tokenizer)


def resolver(models):
    load_plugins()

    def resolve(**flags):
        pair = {"model_path": models.llama, "speculative_draft_model_path": models.llama_draft}
        server_args = NebulaServerArgs(**{"spec_mode": "nebula"} | pair | flags)
        server_args.resolve_once()
        return server_args

    return resolve


def pretend_gpus(monkeypatch, server_args, count, backend):
    server_args._resolved_overrides.append(("test", {"device": "cuda", "attention_backend": backend}))
    monkeypatch.setattr(machine, "platforms", SimpleNamespace(current_platform=platforms.CudaSRTPlatform()))
    monkeypatch.setattr(planning, "gpu_room", lambda gpu, fraction: 1 << 30)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
