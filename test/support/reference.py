"""Sampling written out the slow and obvious way, a position at a time."""

from collections import Counter

import torch

from sgl_kernel_nebula.sampling import gumbel_torch, noise_key


def adjust(logits, params, tokens):
    """Penalties, minimum length and bias for the token after `tokens`."""
    logits, output = logits.clone(), tokens[params.prompt_length :]
    counts = Counter(output)
    values = (
        logits[list(counts)]
        - params.frequency_penalty * logits.new_tensor([*counts.values()])
        - params.presence_penalty
    )
    logits[list(counts)] = torch.where(
        values < 0, values * params.repetition_penalty, values / params.repetition_penalty
    )
    if len(output) < params.min_new_tokens:
        logits[list(params.stop_tokens)] = -torch.inf
    for token, bias in params.logit_bias:
        logits[token] += bias
    return logits


def distribution(logits, params):
    probs = (logits.double() / params.temperature).softmax(-1)
    ranked, order = probs.sort(descending=True)
    keep = (ranked.cumsum(0) - ranked <= params.top_p) & (ranked >= params.min_p * ranked[0])
    keep[params.top_k or len(keep) :] = False
    probs[order[~keep]] = 0
    return probs / probs.sum()


def scores(logits, params, tokens):
    """The next token is the argmax of these."""
    logits = adjust(logits, params, tokens)
    if not params.temperature:
        return logits
    noise = gumbel_torch(torch.tensor(noise_key(params.seed, len(tokens))), len(logits))
    return distribution(logits, params).log() + noise
