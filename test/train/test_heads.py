"""Stored heads, and the first stage's use of them. `heads_v1.json` describes a version, and may never change."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from sglang_nebula.heads.format import CONFIG, WEIGHTS, HeadError
from sglang_nebula.heads.storage import check_mark, load_adapter, load_predictor
from sglang_nebula.tools.train.adapter import adapt
from sglang_nebula.tools.train.teacher import Reply

VERSION_1 = json.loads(Path(__file__).with_name("heads_v1.json").read_text())


def made_up(shape, seed=0):
    return torch.arange(seed, seed + math.prod(shape), dtype=torch.float64).square().sin().float().view(shape)


STATES = made_up([12, 8])


@pytest.fixture
def stored(tmp_path):
    for head, described in VERSION_1.items():
        (folder := tmp_path / head).mkdir()
        (folder / CONFIG).write_text(json.dumps(described["config"]))
        save_file({name: made_up(shape, len(name)) for name, shape in described["shapes"].items()}, folder / WEIGHTS)
    return tmp_path


def drafted(adapter):
    return adapt(adapter, Reply(STATES, STATES, None))


def test_version_1_computes_what_it_did_when_it_was_stored(stored):
    expected = {head: described["output"] for head, described in VERSION_1.items()}
    assert drafted(load_adapter(stored / "adapter")[0])[-1].tolist() == pytest.approx(expected["adapter"], abs=1e-4)
    assert load_predictor(stored / "length")[0].ends_within(STATES).tolist() == expected["length"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (CONFIG, lambda data: data.replace(b'"version": 1', b'"version": 2'), "version 2.*upgrade"),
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
