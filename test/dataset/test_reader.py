"""The one reader of `plan`, `simulate`, `sweep`, `profile` and `train`."""

import json

import pytest

from sglang_nebula.tools.dataset.files import read_dataset
from sglang_nebula.tools.dataset.records import DatasetError
from support.models import tokenizer


def lines(*records):
    return "\n".join(json.dumps(each, ensure_ascii=False) for each in records)


def messages(*turns):
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


@pytest.fixture
def read(tmp_path):
    def read(text, name="data", encoding="utf-8", newline="\n"):
        (tmp_path / name).write_text(text, encoding, newline=newline)
        return read_dataset(tmp_path / name)

    return read


CHAT = [("system", "Be brief."), ("user", "Caf\u00e9?"), ("assistant", "Yes."), ("user", "a\u2028b")]
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
SHAREGPT = {"conversations": [{"from": SPEAKERS[role], "value": text} for role, text in [*CHAT, ("assistant", "c")]]}
PARTS = messages(*((role, [{"type": "text", "text": text}]) for role, text in CHAT))
BATCH = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": messages(*CHAT)}
ALONE = [([("user", "Caf\u00e9?")], None), ([("user", "a\u2028b")], None)]
FORMATS = {
    "ShareGPT": (json.dumps([SHAREGPT], indent=1), [(CHAT, "c")]),
    "ShareGPT lines": (lines(SHAREGPT, SHAREGPT), [(CHAT, "c")] * 2),
    "Spec-Bench": (lines({"question_id": 1, "turns": ["Caf\u00e9?", "And?"]}, {"turns": ["a\u2028b"]}), ALONE),
    "messages": (lines(messages(*CHAT)), [(CHAT, None)]),
    "parts": (lines(PARTS), [(CHAT, None)]),
    "batch": (lines(BATCH), [(CHAT, None)]),
    "prompts": (lines({"prompt": "Caf\u00e9?"}, {"prompt": "a\u2028b"}), ALONE),
    "text": ("Caf\u00e9?\n\n a\u2028b \n", ALONE),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", FORMATS)
def test_files_are_read_as_people_save_them(read, name, newline, encoding):
    text, expected = FORMATS[name]
    records = read(text, encoding=encoding, newline=newline).records
    assert [(list(each.turns), each.reply) for each in records] == expected


def test_the_same_question_under_two_system_prompts_is_two_requests(read):
    records = [messages(("system", each), ("user", "Summarise.")) for each in ("Text A", "Text B", "Text A")]
    dataset = read(lines(*records)).without_repeats()
    prompts = [each.prompt(tokenizer()) for each in dataset.records]
    assert [("Text A" in each, "Text B" in each) for each in prompts] == [(True, False), (False, True)]
    assert dataset.notes[0].endswith("left out repeats of an earlier prompt: 1")


def test_a_customer_is_a_user(read):
    (record,) = read(lines({"conversations": [{"from": "customer", "value": "Hello"}]})).records
    assert record.turns == (("user", "Hello"),)


def test_all_that_is_left_out_is_counted(read):
    picture = messages(("user", [{"type": "image_url", "image_url": {}}, {"type": "text", "text": "This?"}]))
    empty = [{"turns": []}, {"conversations": [{"from": "human"}]}, messages(("assistant", "cut off"))]
    dataset = read(
        lines(picture, *empty, {"turns": [" ", None, "a", "b"], "timestamp": "noon", "n": 3}, {"input_length": 0})
    )
    assert [each.text for each in dataset.records] == ["This?", "a"]
    assert sorted(note.partition("left out ")[2] for note in dataset.notes) == [
        "follow-up questions, as the file lacks the replies before them: 1",
        'further replies that "n" asks for: 2',
        "images and other parts that are not text: 1",
        "records in which the user says nothing: 3",
        "records with a length of 0: 1",
        "timestamps that are neither a number nor an ISO 8601 time: 1",
    ]


def test_a_reply_keeps_its_reasoning_and_its_call(read):
    reply = {"role": "assistant", "content": None, "reasoning_content": "Hmm.", "function_call": {"name": "add"}}
    chat = {"messages": [{"role": "user", "content": "2+2?"}, reply], "functions": [{"name": "add"}]}
    (record,) = read(lines(chat)).records
    assert (record.reply, record.tools) == ('<think>\nHmm.\n</think>\n\n{"name": "add"}', '[{"name": "add"}]')


def test_a_trace_gives_lengths_times_and_prompts_that_share_what_its_hashes_do(read):
    first = {"timestamp": 1500, "input_length": 700, "output_length": 9, "hash_ids": [0, 1]}
    records = read(lines(first, first | {"hash_ids": [0, 2]})).records
    assert (records[0].sent_at, records[0].reply_tokens(tokenizer(), 128)) == (1.5, 9)
    ours, theirs = (each.prompt_ids(tokenizer()) for each in records)
    assert (len(ours), ours[:512] == theirs[:512], ours[512:] == theirs[512:]) == (700, True, False)


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        (lines({"prompt": "a"}, messages(("narrator", "b"))), "data", 'line 2 of .*the speaker "narrator" is unknown'),
        (lines({"question": "a"}), "data", 'none of "messages"'),
        (lines(BATCH | {"url": "/v1/embeddings"}), "data", "/v1/embeddings is neither"),
        (lines({"input_length": -1}), "data", "must be a whole number"),
        ("[urgent] call back", "data", "name it .txt"),
        ("prompt\nhello", "data.csv", "save it as JSON Lines"),
    ],
)
def test_what_cannot_be_read_is_named(read, text, name, message):
    with pytest.raises(DatasetError, match=message):
        read(text, name)
