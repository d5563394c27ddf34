"""A tiny random head of each kind that SGLang drafts with, in the published layout, and a target for it.

A few of the target's tokens are far likelier than the rest. A head shares those rows, so it is often right by chance.
"""

import functools
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from support.families import random_model
from support.models import SMALL_VOCAB, add_tokenizer, cut_tokenizer, disturbed

LIKELY = slice(100, 104)
HIDDEN, LAYERS = 64, 8  # EAGLE-3 reads the inputs of layers 2, 4 and 5


class Heads:
    def __init__(self, directory):
        self._directory = Path(directory)
        self.pair = functools.cache(self._pair)
        self._target = functools.cache(self._save_target)

    def _pair(self, kind):
        """The folders of a target and of its head. An MTP head lies in the target's."""
        target, model = self._target(kind.removesuffix("_mtp") if kind.endswith("_mtp") else "llama")
        torch.manual_seed(1)
        folder = self._directory / kind
        if kind == "standalone":
            disturbed(model).save_pretrained(folder)
            return str(target), cut_tokenizer(add_tokenizer(folder))
        if kind.endswith("_mtp"):
            shutil.copytree(target, folder)
            own = load_file(target / "model.safetensors")
            _save(
                folder,
                json.loads((target / "config.json").read_text()) | {"num_nextn_predict_layers": 1},
                own | _MTP[kind](own),
            )
            return str(folder), str(folder)
        folder.mkdir()
        config, weights = _SEPARATE[kind](model)
        _save(folder, model.config.to_dict() | config, weights)
        return str(target), str(folder)

    def _save_target(self, kind):
        model = random_model(kind, **{"num_hidden_layers": LAYERS} if kind == "llama" else {})
        model.lm_head.weight.data *= 0.1
        model.lm_head.weight.data[LIKELY] *= 10
        model.save_pretrained(folder := self._directory / f"{kind}-target")
        cut_tokenizer(add_tokenizer(folder))
        return folder, model


def _save(folder, config, weights):
    save_file({name: each.clone().contiguous() for name, each in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, default=str))


def _random(*shape):
    return torch.randn(shape) * 0.2


def _norms(*names):
    return {f"{name}.weight": torch.ones(HIDDEN) for name in names}


def _eagle3(target):
    """With a reduced vocabulary, and the target's embeddings."""
    kept, layer = torch.arange(90, 122), target.model.layers[0].state_dict()
    weights = {f"midlayer.{name}": each for name, each in layer.items()} | _norms("norm", "midlayer.hidden_norm")
    weights |= {
        f"midlayer.self_attn.{each}_proj.weight": _random(rows, 2 * HIDDEN)
        for each, rows in zip("qkv", (64, 32, 32), strict=True)
    }
    weights |= {"fc.weight": _random(HIDDEN, 3 * HIDDEN) / 20, "lm_head.weight": target.lm_head.weight.data[kept]}
    weights |= {"d2t": kept - torch.arange(len(kept)), "t2d": torch.isin(torch.arange(SMALL_VOCAB), kept)}
    return {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "draft_vocab_size": len(kept)}, weights


def _dflash(target):
    """It has neither embeddings nor an output layer of its own."""
    layer = random_model("qwen3").model.layers[0].state_dict()
    weights = {f"layers.0.{name}": each for name, each in layer.items()} | _norms("norm", "hidden_norm")
    config = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "num_hidden_layers": 1, "block_size": 4}
    config |= {"num_target_layers": LAYERS, "dflash_config": {"mask_token_id": 7, "target_layer_ids": [1, 5]}}
    return config, weights | {"fc.weight": _random(HIDDEN, 2 * HIDDEN)}


def _dspark(target):
    config, weights = _dflash(target)
    weights |= {f"markov_head.markov_w{each}.weight": _random(SMALL_VOCAB, 8) for each in (1, 2)}
    return config | {
        "architectures": ["Qwen3DSparkModel"],
        "markov_rank": 8,
        "markov_head_type": "vanilla",
        "mask_token_id": 7,
        "target_layer_ids": [1, 5],
    }, weights


def _like_layer(weights, number, prefix):
    own = f"model.layers.{number}."
    return {prefix + name.removeprefix(own): each for name, each in weights.items() if name.startswith(own)}


def _deepseek_mtp(weights):
    norms = _norms(*(f"model.layers.2.{each}" for each in ("enorm", "hnorm", "shared_head.norm")))
    return (
        _like_layer(weights, 1, "model.layers.2.")
        | norms
        | {"model.layers.2.eh_proj.weight": _random(HIDDEN, 2 * HIDDEN)}
    )


def _qwen3_next_mtp(weights):
    norms = _norms("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")
    return _like_layer(weights, 1, "mtp.layers.0.") | norms | {"mtp.fc.weight": _random(HIDDEN, 2 * HIDDEN)}


_SEPARATE = {"eagle3": _eagle3, "dflash": _dflash, "dspark": _dspark}
_MTP = {"deepseek_v3_mtp": _deepseek_mtp, "qwen3_next_mtp": _qwen3_next_mtp}
