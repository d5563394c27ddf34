"""Requests to a tiny Llama whose replies must equal plain SGLang's, and how replies are compared."""

import json
import re
from unittest.mock import ANY

import pytest
import torch

from support.models import tokenizer
from support.server import concurrently, request

DEPTH, CONTEXT, EOS = 4, 8192, 2
PROMPT = "Once upon a time"
# A bias toward three tokens makes a random model repeat itself, so that penalties have something to act on.
REPETITIVE = {"logit_bias": {"500": 11, "600": 11, "700": 11}}
LOGPROBS = {"return_logprob": True, "top_logprobs_num": 5, "token_ids_logprob": [7, 11]}

TAG = {
    "type": "structural_tag",
    "format": {"type": "tag", "begin": "<a>", "content": {"type": "regex", "pattern": "[0-9]{2}"}, "end": "</a>"},
}


def filler(length, seed=0):
    return torch.randint(100, 40_000, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def cases(ids):
    """Requests whose replies must equal plain SGLang's. `ids` is the greedy output for PROMPT."""
    words = [tokenizer().decode([token]) for token in ids]
    usable = [at for at, word in enumerate(words) if re.fullmatch(" ?[A-Za-z]{3,}", word)]
    pairs = [at for at in usable if at + 1 in usable][:6]
    assert len(pairs) == 6
    return {
        "greedy": [request(PROMPT, 128)],
        "competing stop strings": [request(PROMPT, 40, LOGPROBS, stop=[words[at + 1], words[at]]) for at in pairs],
        "stop string across tokens": [request(PROMPT, 40, stop=words[at][-2:] + words[at + 1][:2]) for at in pairs],
        "stop token before a stop string": [
            request(PROMPT, 40, stop=words[at + 1], stop_token_ids=[ids[at]]) for at in pairs
        ],
        "stop regex": [request(PROMPT, 40, stop_regex=[words[at + 1], f"{words[at]}$"]) for at in pairs],
        "stop token at each position": [request(PROMPT, 40, stop_token_ids=[token]) for token in ids[: 2 * DEPTH + 3]],
        "eos at each position": [
            request(PROMPT, 40, min_new_tokens=least, logit_bias={str(EOS): 100}) for least in range(2 * DEPTH + 3)
        ],
        "ignored eos": [request(PROMPT, 9, ignore_eos=True, logit_bias={str(EOS): 100})],
        "stop against length": [request(PROMPT, cap, stop_token_ids=[ids[2]]) for cap in range(1, DEPTH + 4)],
        "penalties": [
            request(PROMPT, 40, LOGPROBS, **REPETITIVE, **penalty)
            for penalty in ({}, {"frequency_penalty": 0.4}, {"presence_penalty": 2.0}, {"repetition_penalty": 1.3})
        ],
        # The bias and the penalty decide each token, so even a poor draft is right, if it counts those before it.
        "penalties within accepted runs": [
            request(PROMPT, 120, logit_bias={"500": 100, "600": 99, "700": 98}, frequency_penalty=1.5)
        ],
        "prompt logprobs": [
            request(filler(600), 3, LOGPROBS | {"logprob_start_len": start}) for start in (0, 255, 256, 300, 599, 600)
        ],
        "one-token prompt": [request([9], 6, LOGPROBS | {"logprob_start_len": 0})],
        "no new tokens": [request(PROMPT, 0), request(PROMPT, 0, LOGPROBS | {"logprob_start_len": 1}, temperature=0.5)],
        "fields that only label a request": [request(PROMPT, 4, {"session_id": "s", "routing_key": "k"})],
        "batch": [request([PROMPT, "Another", "A third prompt"], 12)],
        "grammars": [
            request(PROMPT, 40, LOGPROBS, regex=r"[a-z]{5} [0-9]{4}(yes|no)"),
            request(PROMPT, 40, ebnf='root ::= "(" [a-m]{3,9} ")"'),
            request(PROMPT, 40, json_schema=json.dumps({"type": "array", "items": {"enum": ["a", 1]}, "maxItems": 3})),
            request(PROMPT, 12, regex="(yes|no)", ignore_eos=True),
            request(PROMPT, 8, regex="("),
            request(PROMPT, 20, structural_tag=json.dumps(TAG)),
        ],
        "context limit": [
            request(filler(CONTEXT - short), new_tokens, ignore_eos=True)
            for short in range(1, DEPTH + 7)
            for new_tokens in (short, None)
        ],
    }


def essence(reply):
    """What a client could notice, with floats made comparable."""
    if reply.status_code != 200:
        # xgrammar puts the time of day in its errors.
        return reply.status_code, json.loads(re.sub(r"\[\d\d:\d\d:\d\d\]", "", reply.text))
    bodies = reply.json() if isinstance(reply.json(), list) else [reply.json()]
    kept = re.compile("finish_reason|prompt_tokens|completion_tokens|.*logprobs")
    return [
        {"text": body["text"], "ids": body["output_ids"]}
        | {name: value for name, value in body["meta_info"].items() if kept.fullmatch(name)}
        for body in bodies
    ]


def approximately(value):
    if isinstance(value, dict):
        return {name: approximately(each) for name, each in value.items()}
    if isinstance(value, list) and len(value) == 3 and value[0] == torch.finfo(torch.float32).min:
        # Masked tokens all tie, so which of them fill a top 5 is arbitrary.
        return [value[0], ANY, value[2]]
    if isinstance(value, list):
        return [approximately(each) for each in value]
    return pytest.approx(value, abs=2e-3) if isinstance(value, float) else value


def replay(server, exchanges):
    return concurrently(lambda exchange: essence(server.post("/generate", exchange[0])), exchanges)
