"""Drafts that start from verdicts on the device, and verifications that take their proposals there."""

import random

import torch

from sglang_nebula.draft.model_proposer import ModelProposer
from sglang_nebula.protocol.rounds import PROMISED
from sglang_nebula.target.verifier import Rounds
from sglang_nebula.worker.model import Verdicts
from support.toy import ToyModel, draft_request, job_for, logit_table, plain_text
from support.toy_target import MIXED, PROMPT, Target, runs_of


def test_a_queued_draft_continues_whatever_the_verdict_is():
    rng, table, jobs, lines, expected = random.Random(0), logit_table(12), [], [], []
    for index, params in enumerate(MIXED):
        assumed, accepted = [rng.randrange(12) for _ in range(3)], index % 4
        run = [*assumed[:accepted], rng.randrange(12)]
        lines.insert(0, [*run, *[0] * (3 - accepted), accepted])
        jobs.append(job_for(draft_request(PROMPT, params), index=index + 1, assumed=assumed, depth=1 + index % 3))
        jobs[-1].verdict = len(MIXED) - 1 - index
        expected.append((run, plain_text(table, PROMPT + run, params, 1 + index % 3)))
    proposer = ModelProposer(ToyModel(table), 4, 12)
    pending, on_device = proposer.launch_queued(jobs, Verdicts(torch.tensor(lines), lambda: lines))
    assert [tokens for tokens, _ in pending.read()[0]] == [run + draft for run, draft in expected]
    for line, (_, draft) in zip(on_device.tolist(), expected, strict=True):
        assert line[: len(draft)] == draft


def test_a_verification_takes_promised_proposals_from_the_device_and_others_from_the_host():
    table, rows = logit_table(12), list(range(len(MIXED)))
    texts = [plain_text(table, PROMPT, each, 5) for each in MIXED]
    drafts = torch.tensor([[*text[:2], (text[2] + 1) % 12] for text in reversed(texts)])
    proposals = [[[PROMISED] * 3, [PROMISED], texts[row][:4], []][row % 4] for row in rows]
    rounds = Rounds(rows, [len(PROMPT)] * len(rows), [PROMPT[-1]] * len(rows), proposals, {}, (drafts, rows[::-1]))
    runs = runs_of(Target(table, MIXED).verifier.verify(rounds))
    assert runs == [text[: [3, 2, 5, 1][row % 4]] for row, text in enumerate(texts)]
