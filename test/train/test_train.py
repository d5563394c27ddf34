"""`train`, on a tiny model with tied embeddings."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from sglang_nebula.heads.format import WEIGHTS
from sglang_nebula.tools.train import fitting
from sglang_nebula.tools.train.length import choose_cutoff, labels
from sglang_nebula.tools.train.teacher import Question, Reply, Teacher
from support.models import assert_target_chose
from support.training import prompts_for, questions, train, write_questions


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("training")


@pytest.fixture(scope="module")
def run(models, folder):
    data = write_questions(folder / "questions.jsonl")

    def run(head, output, *options, model=models.deep, data=data, cache=("--cache", folder / "replies")):
        return train(head, model, data, output, *cache, *options)

    return run


@pytest.fixture(scope="module")
def reports(run, folder):
    return {head: run(head, folder / head) for head in ("adapter", "length")}


def test_an_adapter_beats_the_bare_exit_on_prompts_that_it_has_not_seen(reports, folder):
    report = reports["adapter"]
    assert (report["exit_layer"], report["held_out"]["prompts"]) == (2, 12)
    assert report["held_out"]["accuracy"] > report["held_out"]["bare_accuracy"] + 0.2
    assert sorted(each.name for each in (folder / "adapter").iterdir()) == ["config.json", WEIGHTS]


def test_a_predictor_reports_on_each_horizon(reports):
    assert [each["remaining_at_most"] for each in reports["length"]["held_out"]["horizons"]] == [4, 8, 16, 32, 64]


def test_batched_replies_are_the_models_own(models):
    teacher = Teacher(models.deep, 2, None, trust_remote_code=False)
    teacher.load()
    prompts = prompts_for(teacher, 24)
    replies = teacher.answer(list(map(Question, prompts)), 48, lambda count: None)
    assert {bool(reply.has_ended) for reply in replies} == {False, True}
    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(reply.exit) == len(prompt) + len(reply.final) - 1
        ids = teacher.logits(reply.final).argmax(-1).tolist()
        assert (ids[-1] == 2) == reply.has_ended
        assert_target_chose(models.deep, prompt, ids[:4])


def test_sampled_replies_differ_by_seed_and_not_by_their_batch(models):
    teacher = Teacher(models.deep, 2, None, trust_remote_code=False)
    teacher.load()
    first, second = prompts_for(teacher, 2)
    asked = [Question(first), *(Question(each, seed) for each in (first, second) for seed in range(4))]
    together = teacher.answer(asked, 40, lambda count: None)
    assert len({tuple(each.tokens.tolist()) for each in together}) > 5
    for question, reply in zip(asked, together, strict=True):
        (alone,) = teacher.answer([question], 40, lambda count: None)
        assert torch.equal(reply.tokens, alone.tokens)
        torch.testing.assert_close(reply.exit, alone.exit, atol=1e-2, rtol=0)


def test_further_replies_go_to_training_alone_and_leave_the_cached_ones(run, reports, folder, tmp_path, capsys):
    shutil.copytree(folder / "replies", tmp_path / "replies")
    report = run("adapter", tmp_path / "out", "--replies", 2, "--epochs", 1, cache=("--cache", tmp_path / "replies"))
    assert report["held_out"]["tokens"] == reports["adapter"]["held_out"]["tokens"]
    assert re.search(r"Generating replies: .* 84/144.*144/144", capsys.readouterr().err, re.S)


@pytest.mark.parametrize("head", ["adapter", "length"])
@pytest.mark.parametrize(("owner", "name", "calls"), [(Teacher, "answer", 2), (torch.optim.AdamW, "step", 30)])
def test_an_interrupted_run_resumes_to_the_same_weights(
    run, reports, folder, tmp_path, monkeypatch, capsys, head, owner, name, calls
):
    original, made = getattr(owner, name), []

    def interrupt(*args):
        made.append(None)
        if len(made) == calls:
            raise KeyboardInterrupt
        return original(*args)

    monkeypatch.setattr(fitting, "_SAVE_EVERY_S", 0)
    monkeypatch.setattr(owner, name, interrupt)
    with pytest.raises(SystemExit, match="130"):
        run(head, tmp_path, cache=())
    assert run(head, tmp_path, cache=())["held_out"] == reports[head]["held_out"]
    steps = {"adapter": 90, "length": 75}[head]
    assert len(made) == 1 + (3 if name == "answer" else steps), "only the call that was interrupted is made twice"
    assert (tmp_path / WEIGHTS).read_bytes() == (folder / head / WEIGHTS).read_bytes()
    assert re.search(
        rf"Generating replies: 100%.*84/84.*Training: 100%.*{steps}/{steps}", capsys.readouterr().err, re.S
    )
    assert len(list(tmp_path.iterdir())) == 2


def test_files_saved_in_other_ways_give_the_same_weights(run, reports, folder, tmp_path):
    def record(text):
        return {
            "conversations": [{"from": "human", "value": each} for each in ("", text)]
            + [{"from": "gpt", "value": None}]
        }

    text = json.dumps([*map(record, reversed(questions(84))), {"conversations": []}], indent=1, ensure_ascii=False)
    (tmp_path / "data.json").write_text(f"\n{text}\n\n", "utf-8-sig", newline="\r\n")
    run("adapter", tmp_path / "out", data=tmp_path / "data.json")
    ours, theirs = (load_file(each / WEIGHTS) for each in (tmp_path / "out", folder / "adapter"))
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


def test_a_run_that_ran_out_of_memory_keeps_its_replies_for_smaller_batches(run, tmp_path, monkeypatch):
    original, sizes = Teacher.answer, []

    def answer(teacher, prompts, *args):
        sizes.append(len(prompts))
        if sizes == [32] * 2:
            raise torch.OutOfMemoryError
        return original(teacher, prompts, *args)

    monkeypatch.setattr(Teacher, "answer", answer)
    with pytest.raises(SystemExit, match="lower --batch-size"):
        run("length", tmp_path, cache=())
    (shard,) = tmp_path.glob("replies/replies-*")
    (damaged := shard.with_name("replies-999.safetensors")).write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(SystemExit, match=r"replies-999\.safetensors is damaged"):
        run("length", tmp_path, cache=())
    damaged.unlink()
    run("length", tmp_path, "--batch-size", 26, cache=())
    assert sizes[2:] == [26, 26]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (b'{"turns": ["a"]}\r\n\r\n{"turns": ["b"}\r\n', [], "line 3"),
        (b'{"turns": ["a"]}\n{"turns": ["b"]\n\n{"turns": ["c"]}', [], "record from line 2"),
        (b'[\n{"turns": ["a"]},\n{"text": "b"}\n]', [], "line 3 of"),
        (b'{"turns": ["a"]}\n{"turns": ["caf\xe9"]}', [], "line 2 of .* UTF-8"),
        (b'{"turns": ["a"]}', [], "needs 7 different prompts, and has 1"),
        (None, ["--exit-layer", 4], "from 1 to 3"),
        (None, ["--pp-size", 4], "holds replies for another"),
        (None, ["--precision", 0.5], "is for `train length`"),
    ],
)
def test_bad_input_is_named(run, reports, tmp_path, data, options, message):
    path = write_questions(tmp_path / "data")
    if data:
        path.write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        run("adapter", tmp_path / "out", *options, data=path)


def test_replies_of_another_model_of_the_same_shape_are_not_reused(models, run, reports, tmp_path):
    with pytest.raises(SystemExit, match="holds replies for another"):
        run("adapter", tmp_path, model=models.deep_tuned)


@pytest.mark.parametrize("other", ["config.json", "optimizer.pt"])
def test_trained_weights_are_never_overwritten(run, reports, folder, tmp_path, other):
    shutil.copy(folder / "adapter" / WEIGHTS, tmp_path)
    (tmp_path / other).touch()
    with pytest.raises(SystemExit, match="already holds a model"):
        run("length", tmp_path)
    assert (tmp_path / WEIGHTS).read_bytes() == (folder / "adapter" / WEIGHTS).read_bytes()


def test_a_reply_that_was_cut_short_teaches_only_what_is_known():
    def within_4(has_ended):
        return [each[:, 0].tolist() for each in labels(Reply(None, torch.zeros(6, 1), torch.tensor(has_ended), None))]

    assert within_4(True) == [[False] * 2 + [True] * 4, [True] * 6]
    assert within_4(False)[1] == [True] * 3 + [False] * 3


def test_a_cut_off_is_the_lowest_that_is_precise_enough():
    logits, truths = torch.arange(40.0), torch.arange(40) >= 24
    assert choose_cutoff(logits, truths, 0.8) == pytest.approx((20, 0.8))
    assert choose_cutoff(logits, ~truths, 0.8) == (torch.inf, 0)
