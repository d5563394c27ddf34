"""Distils the target's distribution into a drafting adapter."""

from pathlib import Path

import torch
from msgspec import Struct
from torch.nn.functional import kl_div

from sglang_nebula.heads.adapter import Adapter
from sglang_nebula.heads.format import AdapterConfig, AdapterShape
from sglang_nebula.heads.storage import save_head
from sglang_nebula.tools.train.corpus import Corpus
from sglang_nebula.tools.train.fitting import Schedule, fit, sample_states
from sglang_nebula.tools.train.teacher import Reply, Teacher

_RIDGE = 1e-2  # for each token, on features of unit variance


class AdapterReport(Struct):
    """How often a greedy draft is the target's token, on the held-out prompts' replies."""

    prompts: int
    tokens: int
    bare_accuracy: float
    accuracy: float


def train_adapter(teacher: Teacher, corpus: Corpus, schedule: Schedule, folder: Path) -> AdapterReport:
    hidden_size, entries = teacher.base.hidden_size, corpus.training + corpus.calibration
    shape = AdapterShape(heads=max(hidden_size // 128, 1))
    torch.manual_seed(schedule.seed)
    adapter = Adapter(hidden_size, shape).to(teacher.device)
    _start_from_regression(adapter, *sample_states(entries, teacher.device))

    def loss(reply: Reply) -> tuple[torch.Tensor, int]:
        drafted, wanted = (teacher.logits(each).log_softmax(-1) for each in (adapt(adapter, reply), reply.final))
        return kl_div(drafted, wanted, reduction="sum", log_target=True), len(wanted)

    fit(adapter, loss, entries, schedule, folder, f"adapter {corpus.digest}")
    report = _evaluate(adapter, teacher, corpus)
    save_head(folder, AdapterConfig(base=teacher.base, shape=shape), adapter, teacher.mark)
    return report


def adapt(adapter: Adapter, reply: Reply) -> torch.Tensor:
    """`[reply, hidden]`, in place of `reply.final`."""
    length = len(reply.final)
    hidden = reply.exit[-(length + adapter.shape.window - 1) :]
    positions = torch.arange(len(hidden), device=hidden.device)
    distances = positions[-length:, None] - positions
    adapted: torch.Tensor = adapter(hidden[None, -length:], adapter.remember(hidden)[None], distances[None])[0]
    return adapted


@torch.no_grad()
def _start_from_regression(adapter: Adapter, exits: torch.Tensor, finals: torch.Tensor) -> None:
    """The best linear map to the final state costs seconds, and saves the first epochs."""
    adapter.standardize.fit(exits)
    features, wanted = adapter.standardize(exits), finals.float()
    gram = features.T @ features + _RIDGE * len(features) * torch.eye(features.shape[1], device=features.device)
    adapter.linear.weight.copy_(torch.linalg.solve(gram, features.T @ wanted).T)
    adapter.linear.bias.copy_(wanted.mean(0))


@torch.no_grad()
def _evaluate(adapter: Adapter, teacher: Teacher, corpus: Corpus) -> AdapterReport:
    tokens = bare_hits = hits = 0
    for entry in corpus.held_out:
        reply = entry.read(teacher.device)
        states = reply.final, reply.exit[-len(reply.final) :], adapt(adapter, reply)
        wanted, bare, drafted = (teacher.logits(each).argmax(-1) for each in states)
        tokens += len(wanted)
        bare_hits += int((bare == wanted).sum())
        hits += int((drafted == wanted).sum())
    return AdapterReport(len(corpus.held_out), tokens, bare_hits / tokens, hits / tokens)
