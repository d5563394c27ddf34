"""Stored heads of every version."""

import pytest
import torch

from sglang_nebula.heads.copying import CopyingAdapter
from sglang_nebula.heads.format import CONFIG, WEIGHTS, AdapterShape, CopyingShape, HeadError
from sglang_nebula.heads.storage import check_mark, load_adapter, load_predictor
from support.stored_heads import DESCRIBED, STATES, VOCAB, logits_in_training, store_heads


@pytest.fixture
def stored(tmp_path):
    return store_heads(tmp_path)


def test_each_version_computes_what_it_did_when_it_was_stored(stored):
    for name in ("adapter", "copying adapter"):
        logits = logits_in_training(load_adapter(stored / name)[0])
        assert logits[-1].tolist() == pytest.approx(DESCRIBED[name]["output"], abs=1e-4)
    assert load_predictor(stored / "length")[0].ends_within(STATES).tolist() == DESCRIBED["length"]["output"]


@torch.no_grad()
def test_an_adapter_copies_what_followed_the_latest_tokens_before_and_sees_no_later_one():
    adapter = CopyingAdapter(VOCAB, AdapterShape(1, 4, copying=CopyingShape(1, 4)))
    adapter.copy_query.weight.zero_()
    adapter.copy_gates.bias.copy_(torch.tensor([-20.0, 30, 0, 0, 0]))
    chances = logits_in_training(adapter).exp()
    assert chances.argmax(-1).tolist() == [0, 0, 0, 4, 1, 4, 0, 0, 7, 5, 7, 5]  # it can name only token 0
    assert chances.sum(-1).tolist() == pytest.approx([1.0] * 12, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (CONFIG, lambda data: data.replace(b'"version": 1', b'"version": 3'), "version 3.*upgrade"),
        (CONFIG, lambda data: data.replace(b'"version": 1', b'"version": 2'), "damaged.*copying"),
        (CONFIG, lambda data: data.replace(b"-adapter", b"-length-predictor"), "wrong kind"),
        (CONFIG, lambda data: data.replace(b'"heads": 2', b'"heads": 3'), "does not have the tensors"),
        (CONFIG, lambda data: data.replace(b'"heads": 2', b'"heads": "2"'), "damaged.*heads"),
        (CONFIG, lambda data: data[:50], "not valid JSON"),
        (WEIGHTS, lambda data: data[:-9], "cannot read"),
    ],
)
def test_a_folder_that_cannot_be_used_says_why(stored, name, change, message):
    path = stored / "adapter" / name
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(HeadError, match=message):
        load_adapter(path.parent)


def test_a_mark_survives_a_change_of_dtype_but_not_of_weights(stored):
    _, base, mark = load_adapter(stored / "adapter")
    check_mark(stored, base, mark, mark.bfloat16())
    with pytest.raises(HeadError, match="its shape but other weights"):
        check_mark(stored, base, mark, mark + 0.02 * torch.randn_like(mark))
