"""What the first stage and the last make of their passes, on made-up shards."""

import pytest
import torch

from sglang_nebula.heads.storage import load_adapter, load_predictor
from sglang_nebula.protocol.sampling import LogprobQuery, Sampling
from sglang_nebula.spexis.guesser import Guesser
from sglang_nebula.spexis.last_stage import LastStage
from sglang_nebula.spexis.stage import Choices, Passed
from support.stored_heads import STATES, TOKENS, VOCAB, logits_in_training, store_heads


class Shard:
    """Its head is the identity."""

    device, vocab_size = torch.device("cpu"), VOCAB
    slot_table = torch.stack([torch.zeros(12, dtype=torch.int64), torch.arange(12, 0, -1), torch.arange(13, 25)])

    def head(self, states):
        return states

    agree = head


@pytest.mark.parametrize("name", ["adapter", "copying adapter"])
def test_a_first_stage_guesses_and_predicts_as_training_does_for_rows_inside_and_past_the_window(tmp_path, name):
    stored = store_heads(tmp_path)
    adapter, predictor = load_adapter(stored / name)[0], load_predictor(stored / "length")[0]
    guesser = Guesser(Shard(), 2, 25, adapter, predictor)
    confidences, tokens = logits_in_training(adapter).softmax(-1).max(-1)

    def run(rows, places):
        guesser.finish(Passed(STATES[places], TOKENS[places], Shard.slot_table[rows, places]), None)

    run([1] * 6, list(range(6)))
    for short in range(6):
        run([1, 2], places := [short + 6, short])
        guessed = guesser.guess([0, 1], Choices([1, 2], [each + 1 for each in places], {}))
        assert guessed.tokens == tokens[places].tolist()
        assert guessed.confidences == pytest.approx(confidences[places].tolist(), abs=1e-5)
        assert guessed.ends_within == predictor.ends_within(STATES)[places].tolist()


def test_a_token_that_a_grammar_forces_is_guessed_though_the_adapter_can_neither_name_nor_copy_it(tmp_path):
    guesser = Guesser(Shard(), 2, 25, load_adapter(store_heads(tmp_path) / "copying adapter")[0], None)
    guesser.finish(Passed(STATES[:1], TOKENS[:1], Shard.slot_table[1, :1]), None)
    assert guesser.guess([0], Choices([1], [1], {0: [bytes([1 << 6])]})).tokens == [6]


@pytest.fixture
def stage():
    return LastStage(Shard(), 1)


def judge(stage, position, assumed=(), masks=None):
    """Whatever the context, the model prefers token 0, then 1, and so on."""
    logits = -torch.arange(VOCAB, dtype=torch.float32)[None] / 100
    return stage.finish(Passed(logits, None, None), Choices([1], [position], masks or {}, [list(assumed)]))


def test_penalties_count_the_output_and_the_guesses_in_flight_but_not_a_wrong_guess(stage):
    stage.assign([1], [Sampling(2, presence_penalty=1.0)], [[0]])  # it was retracted after its first token
    assert judge(stage, 3).tokens == [1]
    stage.count([1], [[1]])
    assert judge(stage, 4).tokens == [2]
    assert judge(stage, 5, assumed=[3]).tokens == [2]
    stage.count([1], [[2]])
    assert judge(stage, 5).tokens == [3]
    assert judge(stage, 6, assumed=[3]).tokens == [4]


def test_a_row_keeps_nothing_of_the_request_that_had_it(stage):
    stage.assign([1], [Sampling(1, logit_bias=((6, 9.0),), logprobs=LogprobQuery(top=2))], [()])
    first = judge(stage, 1)
    assert (first.tokens, first.logprobs[0][0].top_ids) == ([6], [6, 0])
    stage.release(1)
    stage.assign([1], [Sampling(1)], [()])
    second = judge(stage, 1)
    assert (second.tokens, second.logprobs) == ([0], {})


def test_a_grammars_mask_holds_for_its_own_step_only(stage):
    assert judge(stage, 1, masks={0: [bytes([0b11000])]}).tokens == [3]
    assert judge(stage, 2).tokens == [0]
