"""Heads of every version, with made-up weights. A `heads_v*.json` describes a version, and may never change."""

import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file

from sglang_nebula.heads.copying import CopyingAdapter
from sglang_nebula.heads.format import CONFIG, WEIGHTS
from sglang_nebula.tools.train.adapter import chances_along, inputs_along
from sglang_nebula.tools.train.teacher import Reply

VOCAB = 8
DESCRIBED = {
    name: described
    for path in sorted((Path(__file__).parents[1] / "train").glob("heads_v*.json"))
    for name, described in json.loads(path.read_text()).items()
}


def made_up(shape, seed=0):
    return torch.arange(seed, seed + math.prod(shape), dtype=torch.float64).square().sin().float().view(shape)


# A text with repeats, and the state at each of its tokens.
TOKENS, STATES = torch.tensor([3, 1, 4, 1, 4, 1, 5, 7, 5, 7, 5, 7]), made_up([12, VOCAB])


def store_heads(folder):
    for head, described in DESCRIBED.items():
        (folder / head).mkdir()
        (folder / head / CONFIG).write_text(json.dumps(described["config"]))
        tensors = {name: made_up(shape, len(name)) for name, shape in described["shapes"].items()}
        tensors |= {name: torch.tensor(values) for name, values in described.get("integers", {}).items()}
        save_file(tensors, folder / head / WEIGHTS)
    return folder


def logits_in_training(adapter):
    """At each of those tokens. An adapter of version 1 is taken to have the identity as its head."""
    reply = Reply(STATES, STATES, None, torch.cat((TOKENS, TOKENS[:1])))
    if isinstance(adapter, CopyingAdapter):
        return adapter.logits(*chances_along(adapter, reply), VOCAB)[0]
    return adapter(*inputs_along(adapter, reply))[0]
