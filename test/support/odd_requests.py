"""Hypothesis's strategies for requests that mix sensible fields with odd ones."""

from hypothesis import strategies as st

_ODD = [
    None,
    True,
    0,
    -1,
    -5,
    2**31,
    2**63,
    10**30,
    0.5,
    1e300,
    "",
    "x",
    "\x00",
    "\ud83d",
    [],
    [1],
    [None],
    [[]],
    {},
    {"a": {"b": [{}]}},
]
_PARAMS = {
    "max_new_tokens": [0, 1, 9],
    "min_new_tokens": [0, 3],
    "temperature": [0, 0.7, 1e-9, 1e30],
    "top_k": [-1, 1, 40, 10**9],
    "top_p": [1e-9, 0.9],
    "min_p": [0, 1],
    "frequency_penalty": [-2, 2],
    "repetition_penalty": [1e-9, 2],
    "n": [1, 3],
    "stop": ["e", ["", "th"]],
    "stop_regex": ["", "[a-z]{3}$", ["(?=a)", r"(a)\1"]],
    "stop_token_ids": [[2], [0, 49151]],
    "logit_bias": [{"2": 100}, {"7": -1e30, "8": 1e30}],
    "regex": ["", "(yes|no)", "é+"],
    "json_schema": ['{"type": "boolean"}', "true", "[", '{"enum": []}'],
    "ebnf": ['root ::= "a" x\nx ::= x', 'root ::= ""'],
    "structural_tag": ["{}", "[]"],
    "ignore_eos": [True],
    "no_stop_trim": [True],
    "sampling_seed": [0, -(2**63)],
    "stream_interval": [2],
    "custom_params": [{"nebula_speculate": False}, {"thinking_budget": -1}],
}
_FIELDS = {
    "text": ["Hello", ["a", "b"]],
    "input_ids": [[5], [[5], [6, 7]]],
    "stream": [True],
    "return_logprob": [True],
    "logprob_start_len": [0, 1, 500],
    "top_logprobs_num": [3],
    "token_ids_logprob": [[7], [[7], [8]]],
    "return_text_in_logprobs": [True],
    "return_flat_raw_top_logprobs": [True],
    "priority": [-3, 5],
    "extra_key": ["k"],
    "routing_key": ["k"],
    "session_params": [{"id": "none"}],
    "input_embeds": [[[0.0]]],
    "require_reasoning": [True],
}
_OF_OPENAI = "temperature", "top_k", "n", "stop", "stop_regex", "stop_token_ids", "logit_bias", "regex", "custom_params"


def _some(table, most):
    def value_of(name):
        sensible = st.sampled_from(table[name])
        return st.tuples(
            st.just(name), st.integers(0, 3).flatmap(lambda draw: sensible if draw else st.sampled_from(_ODD))
        )

    return st.lists(st.sampled_from(list(table)).flatmap(value_of), max_size=most).map(dict)


def _generate(params, fields):
    prompt = {} if "input_ids" in fields else {"text": "Hello"}
    # With no limit, a reply would take the rest of the pool.
    params = {"max_new_tokens": 8} | {
        name: value for name, value in params.items() if (name, value) != ("max_new_tokens", None)
    }
    return "/generate", prompt | {"sampling_params": params} | fields


def _complete(params):
    return "/v1/completions", {"model": "m", "prompt": "Hello", "max_tokens": 8} | params


def batches():
    """Of routes and bodies, to be sent together."""
    native = st.builds(_generate, _some(_PARAMS, 3), _some(_FIELDS, 3))
    openai = st.builds(_complete, _some({name: _PARAMS[name] for name in _OF_OPENAI}, 3))
    return st.lists(native | openai, min_size=6, max_size=6)
