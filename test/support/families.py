"""A tiny random checkpoint of each kind of model, and a draft for it that is the same model with a little noise."""

import base64
import copy
import functools
import io
import json
import re
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from support.models import NEAR_TIE, SMALL_VOCAB, add_tokenizer, cut_tokenizer, disturbed, load_reference

WINDOW = 24
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
# In place of four of SmolLM2's special tokens, from 3 on.
_VISION_TOKENS = {
    "<repo_name>": "<|vision_start|>",
    "<reponame>": "<|vision_end|>",
    "<file_sep>": "<|image_pad|>",
    "<filename>": "<|video_pad|>",
}

_COMMON = {
    **{"vocab_size": SMALL_VOCAB, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 1024},
    **{"tie_word_embeddings": False, "initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0},
}
_ADAPTED = ("q_proj", "k_proj", "v_proj", "o_proj", "down_proj")
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
_WINDOWED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_SETTINGS = {
    "deepseek_v3": {
        **_EXPERTS,
        **{"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4},
        **{"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
        **{"head_dim": 8, "topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
    },
    "gemma3_text": {**_WINDOWED, "query_pre_attn_scalar": 16, "tie_word_embeddings": True, "initializer_range": 0.1},
    "gpt_oss": {**_WINDOWED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {**_EXPERTS, "num_experts": 4},
    "qwen3_next": {
        **_EXPERTS,
        **{"num_experts": 4, "shared_expert_intermediate_size": 32},
        **{"full_attention_interval": 2, "layer_types": ["linear_attention", "full_attention"]},
        **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    },
}


class Families:
    def __init__(self, directory):
        self.pair = functools.cache(functools.partial(_pair, directory))


def random_model(kind, **settings):
    torch.manual_seed(0)
    if kind == "qwen2_vl":
        model = _vision_language_model()
    else:
        config = transformers.AutoConfig.for_model(kind, **_COMMON | _SETTINGS.get(kind, {}) | settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        model.lm_head.weight *= 2
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.uniform_(-4, -2)  # so that the state remembers dozens of tokens
            elif name.endswith(("sinks", "bias")):
                weight.normal_(std=1.0 if name.endswith("sinks") else 0.1)
    return model


def _pair(directory, kind, is_deep=False):
    """The folders of a target and of its draft. A deep one has each kind of windowed layer twice."""
    model = random_model(
        kind, **{"num_hidden_layers": 4, "layer_types": _WINDOWED["layer_types"] * 2} if is_deep else {}
    )
    folders = [Path(directory, name + "-deep" * is_deep) for name in (kind, f"{kind}-draft")]
    for folder, each in zip(folders, (model, disturbed(model)), strict=True):
        each.save_pretrained(folder)
        cut_tokenizer(add_tokenizer(folder))
        if kind == "qwen2_vl":
            _add_processor(folder)
    return list(map(str, folders))


def _vision_language_model():
    text = _COMMON | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    config = transformers.Qwen2VLConfig(
        text_config=text,
        vision_config={
            "depth": 1,
            "in_chans": 3,
            "embed_dim": 32,
            "hidden_size": 64,
            "num_heads": 2,
            "initializer_range": 0.2,
        },
        **{"vision_start_token_id": 3, "vision_end_token_id": 4, "image_token_id": 5, "video_token_id": 6},
    )
    model = transformers.Qwen2VLForConditionalGeneration(config)
    model.lm_head.weight.data[3:7] = 0  # `transformers` takes an image's token in the output for a missing image
    return model


def _add_processor(folder):
    for path in (*folder.glob("tokenizer*.json"), folder / "special_tokens_map.json"):
        path.write_text(re.sub("|".join(_VISION_TOKENS), lambda found: _VISION_TOKENS[found[0]], path.read_text()))
    images, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen2VLVideoProcessor()
    transformers.Qwen2VLProcessor(images, transformers.AutoTokenizer.from_pretrained(folder), videos).save_pretrained(
        folder
    )


def picture(seed):
    """Noise, as an image and as the text that a request sends."""
    image = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (112, 168, 3), np.uint8))
    image.save(file := io.BytesIO(), "PNG")
    return image, f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


@torch.no_grad()
def assert_target_saw(path, text, image, output):
    """Each token is the model's greedy choice after this text and its image, or is in a near-tie with that."""
    inputs = transformers.AutoProcessor.from_pretrained(path)(text=[text], images=[image], return_tensors="pt")
    new = torch.tensor([output[:-1]])
    for name, more in (("input_ids", new), ("attention_mask", new * 0 + 1), ("mm_token_type_ids", new * 0)):
        inputs[name] = torch.cat((inputs[name], more), 1)
    logits = load_reference(path)(**inputs).logits[0, -len(output) :]
    assert (logits.amax(1) - logits[range(len(output)), output]).max() < NEAR_TIE


def with_adapter(base, folder, seed):
    """Saves a random LoRA adapter for a Llama in `folder`. Returns another, of the base with the adapter merged in."""
    torch.manual_seed(seed)
    model, rank, weights = copy.deepcopy(load_reference(base)), 4, {}
    for name, layer in model.named_modules():
        if name.endswith(_ADAPTED):
            down, up = torch.randn(rank, layer.in_features) * 0.1, torch.randn(layer.out_features, rank) * 0.1
            weights |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
            layer.weight.data += up @ down
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": _ADAPTED}
    model.save_pretrained(merged := f"{folder}-merged")
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged
