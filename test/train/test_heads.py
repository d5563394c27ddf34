"""Stored heads, and the first stage's use of them. `heads_v1.json` describes a version, and may never change."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from sglang_nebula.core.messages import Work
from sglang_nebula.heads.format import CONFIG, WEIGHTS, HeadError
from sglang_nebula.heads.storage import check_mark, load_adapter, load_predictor
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.tools.train.adapter import adapt
from sglang_nebula.tools.train.teacher import Reply
from sglang_nebula.worker.guesser import Guesser
from sglang_nebula.heads.hints import LengthHints
from sglang_nebula.worker.sequences import Job, Sequence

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


class Shard:
    """A token's state is its row of STATES, and the head is the identity."""

    device = torch.device("cpu")
    slot_table = torch.stack([torch.zeros(12, dtype=torch.int64), torch.arange(12, 0, -1), torch.arange(13, 25)])

    def pass_on(self, segments, *, is_prefill):
        slots = [self.slot_table[each.sequence.row, each.start :][: len(each.tokens)] for each in segments]
        return STATES[[token for each in segments for token in each.tokens]], torch.cat(slots)

    def head(self, states):
        return states


def test_a_first_stage_guesses_and_predicts_as_training_does_for_rows_inside_and_past_the_window(stored):
    adapter, predictor = load_adapter(stored / "adapter")[0], load_predictor(stored / "length")[0]
    guesser = Guesser(Shard(), 24, adapter, LengthHints(predictor, 25))
    confidences, tokens = (each.tolist() for each in drafted(adapter).softmax(-1).max(-1))

    def job(row, start, end):
        sequence = Sequence(row, Sampling(1), list(range(end)), Shard.slot_table[row].tolist())
        return Job(sequence, Work(row, [], start, end, 1, [], None), ends_turn=True)

    assert guesser([job(1, 0, 6)]) == []
    for short in range(6):
        for outcome, at in zip(
            guesser([job(1, short + 6, short + 7), job(2, short, short + 1)]), (short + 6, short), strict=True
        ):
            assert (outcome.tokens, outcome.confidences) == ([tokens[at]], [pytest.approx(confidences[at], abs=1e-5)])
            assert outcome.ends_within == predictor.ends_within(STATES)[at]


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
