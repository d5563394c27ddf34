"""What the first stage and the last make of their steps, on made-up shards."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from sglang_nebula.heads.format import CONFIG, WEIGHTS
from sglang_nebula.heads.hints import LengthHints
from sglang_nebula.heads.storage import load_adapter, load_predictor
from sglang_nebula.policy.worker.slots import Row
from sglang_nebula.protocol.sampling import LogprobQuery, Sampling
from sglang_nebula.sampling.rows import SamplingRows
from sglang_nebula.spexis.guesser import Guesser
from sglang_nebula.spexis.last_stage import LastStage
from sglang_nebula.spexis.messages import Step, Work
from sglang_nebula.spexis.sequences import Job, Sequence, SequenceTable
from sglang_nebula.tools.train.adapter import adapt
from sglang_nebula.tools.train.teacher import Reply

CPU = torch.device("cpu")
VOCAB = 8


def made_up(shape, seed=0):
    return torch.arange(seed, seed + math.prod(shape), dtype=torch.float64).square().sin().float().view(shape)


STATES = made_up([12, VOCAB])


@pytest.fixture
def stored(tmp_path):
    for head, described in json.loads((Path(__file__).parents[1] / "train" / "heads_v1.json").read_text()).items():
        (folder := tmp_path / head).mkdir()
        (folder / CONFIG).write_text(json.dumps(described["config"]))
        save_file({name: made_up(shape, len(name)) for name, shape in described["shapes"].items()}, folder / WEIGHTS)
    return tmp_path


class FirstShard:
    """A token's state is its row of STATES, and the head is the identity."""

    slot_table = torch.stack([torch.zeros(12, dtype=torch.int64), torch.arange(12, 0, -1), torch.arange(13, 25)])

    def pass_on(self, jobs, *, is_prefill):
        slots = [self.slot_table[sequence.row.index, work.start : work.end] for sequence, work in jobs]
        return STATES[[token for job in jobs for token in job.tokens]], torch.cat(slots)

    def head(self, states):
        return states


def test_a_first_stage_guesses_and_predicts_as_training_does_for_rows_inside_and_past_the_window(stored):
    adapter, predictor = load_adapter(stored / "adapter")[0], load_predictor(stored / "length")[0]
    guesser = Guesser(FirstShard(), SamplingRows(2, VOCAB, CPU), 24, adapter, LengthHints(predictor, 25))
    confidences, tokens = (each.tolist() for each in adapt(adapter, Reply(STATES, STATES, None)).softmax(-1).max(-1))

    def job(row, start, end):
        return Job(Sequence(Row(row), Sampling(1), list(range(end))), Work(row, [], start, end, [], 0, [], True))

    assert guesser([job(1, 0, 6)]) == []
    for short in range(6):
        for guess, at in zip(
            guesser([job(1, short + 6, short + 7), job(2, short, short + 1)]), (short + 6, short), strict=True
        ):
            assert (guess.token, guess.confidence) == (tokens[at], pytest.approx(confidences[at], abs=1e-5))
            assert guess.ends_within == predictor.ends_within(STATES)[at]


class LastShard:
    """Whatever the context, it prefers token 0, then 1, and so on."""

    def finish_prefills(self, jobs):
        return self.finish_rounds(jobs), [{} for _ in jobs]

    def finish_rounds(self, jobs):
        return -torch.arange(VOCAB, dtype=torch.float32).repeat(len(jobs), 1) / 100

    def agree(self, values):
        return values


@pytest.fixture
def run():
    """Runs a step of one work on a last stage that has one row."""
    sampling = SamplingRows(1, VOCAB, CPU)
    table, stage = SequenceTable(1, sampling), LastStage(LastShard(), sampling)

    def run(epoch, new_tokens, start, end, assumed=(), mask=None, released=(), joins=None):
        work = Work(epoch, new_tokens, start, end, list(assumed), 0, [], mask=mask)
        (outcome,) = stage(table.jobs_of(Step(0, list(released), {epoch: joins} if joins else {}, [work])))
        return outcome

    return run


def test_penalties_count_the_output_and_the_guesses_in_flight_but_not_the_prompt_or_a_wrong_guess(run):
    # It was retracted after its first token, 0.
    assert run(1, [1, 2, 0], 0, 2, joins=Sampling(2, presence_penalty=1.0)).token is None
    assert run(1, [], 2, 3).token == 1
    assert run(1, [1], 3, 4).token == 2
    assert run(1, [], 4, 5, assumed=[3]).token == 2
    assert run(1, [2], 4, 5).token == 3
    assert run(1, [], 5, 6, assumed=[3]).token == 4


def test_a_row_keeps_nothing_of_the_request_that_had_it(run):
    first = run(1, [5], 0, 1, joins=Sampling(1, logit_bias=((6, 9.0),), logprobs=LogprobQuery(top=2)))
    assert (first.token, first.logprobs.top_ids) == (6, [6, 0])
    second = run(2, [5], 0, 1, released=[1], joins=Sampling(1))
    assert (second.token, second.logprobs) == (0, None)


def test_a_grammars_mask_holds_for_its_own_step_only(run):
    assert run(1, [5], 0, 1, mask=bytes([0b11000]), joins=Sampling(1)).token == 3
    assert run(1, [3], 1, 2).token == 0
