"""An EAGLE-3 head (Li et al., arXiv 2503.01840) for training, with the names of the published checkpoints.

At each position it takes a hidden state and the token after it, and predicts the token after that. The first step of a
draft has the target's states, fused from three layers. Each later step has the head's own output.
"""

from typing import Any

import torch
from torch import nn
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRotaryEmbedding, apply_rotary_pos_emb

Memory = list[tuple[torch.Tensor, torch.Tensor]]  # each step's keys and values


def feature_layers(num_layers: int) -> tuple[int, ...]:
    """Those whose inputs SGLang gives a head that names none."""
    return 2, num_layers // 2, num_layers - 3


def head_config(target: Any, draft_vocab_size: int) -> LlamaConfig:
    heads = target.num_attention_heads
    settings = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "num_hidden_layers": 1,
        "draft_vocab_size": draft_vocab_size,
        "tie_word_embeddings": False,
        "num_key_value_heads": getattr(target, "num_key_value_heads", None) or heads,
        "head_dim": getattr(target, "head_dim", None) or target.hidden_size // heads,
        "intermediate_size": getattr(target, "intermediate_size", None) or 4 * target.hidden_size,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    }
    shared = "hidden_size", "num_attention_heads", "vocab_size", "max_position_embeddings"
    return LlamaConfig.from_dict(settings | {name: getattr(target, name) for name in shared})


class Eagle3Head(nn.Module):
    feature_scales: torch.Tensor

    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.fc = nn.Linear(3 * hidden, hidden, bias=False)
        self.midlayer = _Layer(config)
        self.norm = nn.RMSNorm(hidden, config.rms_norm_eps)
        self.lm_head = nn.Linear(hidden, config.draft_vocab_size, bias=False)
        self.register_buffer("feature_scales", torch.ones(3 * hidden))  # some units are thousands of times the rest

    def forward(
        self, features: torch.Tensor, embeddings: torch.Tensor, num_drafts: int, steps: int
    ) -> list[torch.Tensor]:
        """The logits of each step, for a draft from each of the last `num_drafts` positions.

        `embeddings` are of the token after each position. A draft that would need one past the end is left out.
        """
        memory: Memory = []
        length = len(features)
        starts = torch.arange(length, device=features.device)
        hidden = self.midlayer(self.fc(features * self.feature_scales), embeddings, starts, memory, num_drafts)
        outputs = [hidden]
        for step in range(1, min(steps, num_drafts)):
            own = starts[length - num_drafts : length - step]
            outputs.append(self.midlayer(outputs[-1][:-1], embeddings[own + step], own, memory, len(own)))
        return [self.lm_head(self.norm(each)) for each in outputs]

    def published_weights(self) -> dict[str, torch.Tensor]:
        weights = self.state_dict()
        return weights | {"fc.weight": weights["fc.weight"] * weights.pop("feature_scales")}


class _Layer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden, dim = config.hidden_size, config.head_dim
        queries, keys = config.num_attention_heads * dim, config.num_key_value_heads * dim
        shapes = {"q": (2 * hidden, queries), "k": (2 * hidden, keys), "v": (2 * hidden, keys), "o": (queries, hidden)}
        self.self_attn = nn.ModuleDict({f"{name}_proj": nn.Linear(*each, bias=False) for name, each in shapes.items()})
        self.mlp = LlamaMLP(config)
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm = (
            nn.RMSNorm(hidden, config.rms_norm_eps) for _ in range(3)
        )
        self._rotary, self._dim = LlamaRotaryEmbedding(config), dim

    def forward(
        self, hidden: torch.Tensor, embeddings: torch.Tensor, starts: torch.Tensor, memory: Memory, count: int
    ) -> torch.Tensor:
        """One step, for the last `count` of its rows. Each sees the context up to its start, and its own steps."""
        both = torch.cat((self.input_layernorm(embeddings), self.hidden_norm(hidden)), 1)
        q, k, v = (self.self_attn[f"{name}_proj"](both).unflatten(1, (-1, self._dim)).transpose(0, 1) for name in "qkv")
        cos, sin = self._rotary(both, starts[None] + len(memory))
        (q,), (k,) = apply_rotary_pos_emb(q[None], k[None], cos, sin)
        memory.append((k.repeat_interleave(len(q) // len(k), 0), v.repeat_interleave(len(q) // len(k), 0)))
        (context_keys, context_values), *own = memory
        q, starts = q[:, -count:] * self._dim**-0.5, starts[-count:]
        is_later = torch.arange(context_keys.shape[1], device=starts.device) > starts[:, None]
        scores = [(q @ context_keys.mT).masked_fill(is_later, -torch.inf)]
        scores += [(q * keys[:, :count]).sum(2, keepdim=True) for keys, _ in own]
        on_context, *on_own = torch.cat(scores, 2).softmax(2).split([each.shape[2] for each in scores], 2)
        seen = on_context @ context_values
        for weights, (_, values) in zip(on_own, own, strict=True):
            seen = seen + weights * values[:, :count]
        hidden = hidden[-count:] + self.self_attn["o_proj"](seen.transpose(0, 1).flatten(1))
        output: torch.Tensor = hidden + self.mlp(self.post_attention_layernorm(hidden))
        return output
