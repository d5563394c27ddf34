"""A head from `sglang-nebula train` proposes in a server what it does in training."""

from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import transformers
from safetensors.torch import load_file

from sglang_nebula.profiles.format import load_profile
from sglang_nebula.tools.cli.main import main
from sglang_nebula.tools.train.eagle3 import draft_along
from sglang_nebula.tools.train.eagle3_head import Eagle3Head
from sglang_nebula.tools.train.teacher import Question, Teacher
from support.draft_log import DraftLog
from support.head_servers import steps
from support.models import NEAR_TIE
from support.server import launch
from support.training import prompts_for, train, write_questions


def best_of(logits, offsets):
    """The best token, and any that nearly ties with it."""
    return {each + int(offsets[each]) for each in (logits >= logits.max() - NEAR_TIE).nonzero()[:, 0].tolist()}


@pytest.fixture(scope="module")
def trained(heads, tmp_path_factory):
    """Each reply comes with `drafts[step][position]`, from each position and along the reply's own tokens."""
    folder, target = tmp_path_factory.mktemp("trained"), heads.pair("eagle3")[0]
    data, options = (
        write_questions(folder / "questions.jsonl", 140),
        ("--draft-vocab-size", 16, "--learning-rate", 0.01),
    )
    report = train("eagle3", target, data, folder / "head", *options)
    teacher = Teacher(target, 2, None, trust_remote_code=False, for_eagle3=True)
    teacher.load()
    head = Eagle3Head(transformers.AutoConfig.from_pretrained(folder / "head"))
    head.load_state_dict(weights := load_file(folder / "head" / "model.safetensors"), strict=False)
    replies = []
    for prompt in prompts_for(teacher, 6):
        reply = teacher.answer([Question(prompt)], 40, lambda count: None)[0]
        drafts = [
            {at: best_of(row, weights["d2t"]) for at, row in enumerate(logits, len(prompt))}
            for logits in draft_along(head, teacher, reply)
        ]
        replies.append((prompt, reply.tokens.tolist(), drafts))
    pair = "--model-path", target, "--speculative-draft-model-path", str(folder / "head")
    return SimpleNamespace(
        pair=pair, log=DraftLog(folder / "log"), replies=replies, passed=report["held_out"]["passed"]
    )


def served(trained, *flags):
    """For each reply, the chains that were verified, the tokens and the drafts."""
    with launch(*trained.pair, *trained.log.flags, "--spec-mode", "nebula", *flags) as server:
        for prompt, tokens, drafts in trained.replies:
            chains = trained.log.of(partial(server.generate, prompt, len(tokens) - len(prompt)))
            yield [(at, chain) for at, chain in chains if at + 4 < len(tokens)], tokens, drafts


def test_it_has_learnt_and_later_proposals_pass_less_often(trained):
    assert 0.4 < trained.passed[0] > trained.passed[2] > 0


def test_it_is_recognised_and_runs_in_sglangs_drafter(trained):
    compared = [0, 0, 0]
    for chains, tokens, drafts in served(trained, *steps(3)):
        for at, (_, *proposals) in chains:
            for step, proposal in enumerate(proposals):
                if proposals[:step] == tokens[at + 1 : at + 1 + step]:
                    assert proposal in drafts[step][at]
                    compared[step] += 1
    assert min(compared) > 5


def test_ahead_of_a_verification_it_goes_on_from_its_own_hidden_states(trained):
    """Such a draft continues the one before, along the tokens that turned out right."""
    only_ahead = set()
    for chains, _, drafts in served(trained, *steps(1), "--nebula-overlap", "on", "--nebula-depth", "fixed"):
        for (before, _), (at, (_, *proposals)) in pairwise(chains):
            if proposals and proposals[0] not in drafts[0][at]:
                (proposal,) = proposals
                assert proposal in drafts[at - before][before]
                only_ahead.add(at - before)
    assert only_ahead == {1, 2}


def test_it_can_be_profiled_and_a_server_takes_that_profile(trained, tmp_path):
    path = str(tmp_path / "pair.json")
    main(["profile", *trained.pair, "--depth", "2", "--output", path])
    profile = load_profile(path)
    assert (profile.version, profile.head.algorithm, profile.head.feature_bytes) == (2, "EAGLE3", 64 * 4)
    flags = "--nebula-draft-placement", "pool", "--nebula-profile", path
    with launch(*trained.pair, "--spec-mode", "nebula", *flags) as server:
        prompt, tokens, _ = trained.replies[0]
        assert server.generate(prompt, len(tokens) - len(prompt))["output_ids"] == tokens[len(prompt) :]
