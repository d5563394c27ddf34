"""Searches all kinds of deployment at once, a process for each."""

import multiprocessing
import os
import signal
from collections.abc import MutableSequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

from tqdm import tqdm

from sglang_nebula.tools.plan.candidates import Kind, Space
from sglang_nebula.tools.plan.search import Found, Search
from sglang_nebula.tools.plan.trials import Goal

# In units of a trial's work, the slowest first. Pipelines have few candidates.
_BUDGETS: dict[Kind, float] = {"pooled": 8, "auto": 8, "spexis": 3, "pipelined": 3, "colocated": 6, "plain": 6}


class Question(NamedTuple):
    space: Space
    goal: Goal
    guess_accuracy: float = 0.78
    with_curves: bool = False


_question: Question
_progress: MutableSequence[float]


def search_all(question: Question) -> dict[Kind, Found]:
    context, kinds = multiprocessing.get_context("fork"), list(_BUDGETS)
    progress = context.RawArray("d", len(kinds))
    processes = min(len(os.sched_getaffinity(0)), len(kinds))
    with (
        context.Pool(processes, _begin, (question, progress)) as pool,
        tqdm(desc="Simulating", total=100, bar_format="{l_bar}{bar}| {elapsed}", leave=False, mininterval=1) as bar,
    ):
        results = pool.map_async(_search, range(len(kinds)), chunksize=1)
        while not results.ready():
            results.wait(0.1)
            bar.update(int(100 * fmean(progress, list(_BUDGETS.values()))) - bar.n)
        return dict(zip(kinds, results.get(), strict=True))


def _begin(question: Question, progress: MutableSequence[float]) -> None:
    global _question, _progress
    _question, _progress = question, progress
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends them


def _search(index: int) -> Found:
    kind, budget = list(_BUDGETS.items())[index]
    search = Search(_question.goal, _question.guess_accuracy, budget, partial(_progress.__setitem__, index))
    found = search.run(_question.space.candidates(kind), with_curve=_question.with_curves)
    _progress[index] = 1.0
    return found
