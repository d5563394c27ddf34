"""Whatever a file holds, the reader gives requests that can be used, or names the fault."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sglang_nebula.tools.dataset.files import read_dataset
from sglang_nebula.tools.dataset.records import DatasetError

WORDS = [
    *(
        "assistant",
        "body",
        "completion",
        "content",
        "conversations",
        "from",
        "function_call",
        "gpt",
        "hash_ids",
        "human",
    ),
    *("input_length", "max_tokens", "messages", "output_length", "prompt", "reasoning_content", "response", "role"),
    *("system", "text", "timestamp", "tool", "tool_calls", "tools", "turns", "type", "url", "user", "value"),
]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.sampled_from(WORDS)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3)
)
WHOLE = [
    {"prompt": "Hi", "completion": "Ho", "max_tokens": 4},
    {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
            {"role": "assistant", "content": "Ho"},
        ]
    },
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]},
    {"timestamp": 5, "input_length": 600, "output_length": 3, "hash_ids": [1, 2]},
    {"turns": ["Hi", "Ho"]},
]


@st.composite
def damaged(draw, value):
    """One part of it is replaced, or one is added."""
    if not isinstance(value, dict | list) or draw(st.integers(0, 5)) == 0:
        return draw(VALUES)
    if isinstance(value, list):
        index = draw(st.integers(0, len(value) - 1))
        return [*value[:index], draw(damaged(value[index])), *value[index + 1 :]]
    key = draw(st.sampled_from(list(value)) | st.sampled_from(WORDS))
    return value | {key: draw(damaged(value.get(key)))}


RECORDS = st.lists(st.sampled_from(WHOLE).flatmap(damaged), min_size=1, max_size=2)
CELLS = st.sampled_from([*WORDS, "", '"', "1", "-1", "1e999", "nan", "2026-01-01 10:00:00", "[", "\x00"])
TABLES = st.lists(st.lists(CELLS, max_size=4).map(",".join), max_size=4).map("\n".join)
TEXTS = RECORDS.map(json.dumps) | RECORDS.map(lambda each: "\n".join(map(json.dumps, each))) | TABLES


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@given(TEXTS.map(str.encode) | st.binary(), st.sampled_from(["a.json", "a.jsonl", "a.csv", "a.txt", "a.jsonl.gz"]))
@settings(max_examples=600)
def test_any_file_is_read_or_refused_by_name(folder, content, name):
    (folder / name).write_bytes(content)
    try:
        dataset = read_dataset(folder / name)
    except DatasetError as error:
        assert name in str(error)  # noqa: PT017
        return
    assert dataset.records
    for record in dataset.records:
        assert record.trace or record.text.strip()
        assert all(each is None or each > 0 for each in (record.new_tokens, record.max_new_tokens))
        assert record.sent_at is None or math.isfinite(record.sent_at)
