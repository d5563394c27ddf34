"""Distils the target's distribution into a drafting adapter."""

from pathlib import Path

import torch
from msgspec import Struct

from sglang_nebula.heads.adapter import Adapter
from sglang_nebula.heads.copying import CopyingAdapter
from sglang_nebula.heads.format import AdapterConfig, AdapterShape, CopyingShape
from sglang_nebula.heads.storage import save_head
from sglang_nebula.tools.train.corpus import Corpus
from sglang_nebula.tools.train.fitting import Schedule, commonest_tokens, fit, sample_states
from sglang_nebula.tools.train.teacher import Reply, Teacher

_RIDGE = 1e-2  # for each token, on features of unit variance
_WINDOW = 512
_LEAST_COUNT = 2  # in the replies, of a token that the adapter can name
_TOP_TOKENS = 8  # of the target's distribution, which are all that is distilled


class AdapterReport(Struct):
    """How often a greedy draft is the target's token, on the held-out prompts' replies."""

    prompts: int
    tokens: int
    bare_accuracy: float
    accuracy: float


def train_adapter(teacher: Teacher, corpus: Corpus, schedule: Schedule, folder: Path, vocab_size: int) -> AdapterReport:
    base, device, entries = teacher.base, teacher.device, corpus.training + corpus.calibration
    kept = commonest_tokens(entries, base.vocab_size, vocab_size, _LEAST_COUNT).to(device)
    shape = AdapterShape(max(base.hidden_size // 128, 1), window=_WINDOW, copying=CopyingShape(len(kept)))
    torch.manual_seed(schedule.seed)
    adapter = CopyingAdapter(base.hidden_size, shape).to(device)
    adapter.vocabulary.copy_(kept)
    adapter.output_rows.copy_(teacher.output_rows(kept))
    _start_from_regression(adapter, *sample_states(entries, device))
    places = torch.full((base.vocab_size,), -1, device=device).index_copy_(
        0, kept, torch.arange(len(kept), device=device)
    )

    def loss(reply: Reply) -> tuple[torch.Tensor, int]:
        wanted, ids = teacher.logits(reply.final).topk(_TOP_TOKENS)
        with torch.autocast(device.type, torch.bfloat16, enabled=teacher.dtype is torch.bfloat16):
            named, copied, tokens = (each[0] for each in chances_along(adapter, reply))
        chances = named.gather(1, places[ids].clamp(min=0)) * (places[ids] >= 0)
        chances = chances + (copied[:, None] * (ids[..., None] == tokens[1:])).sum(-1)
        return -(wanted.softmax(-1) * (chances + 1e-7).log()).sum(), len(wanted)

    fit(adapter, loss, entries, schedule, folder, f"adapter {shape} {corpus.digest}")
    report = _evaluate(adapter, teacher, corpus)
    save_head(folder, AdapterConfig(version=2, base=base, shape=shape), adapter, teacher.mark)
    return report


def inputs_along(adapter: Adapter, reply: Reply) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The adapter's, in one row, with a query for each of `reply.final`."""
    length = len(reply.final)
    hidden = reply.exit[-(length + adapter.shape.window - 1) :]
    positions = torch.arange(len(hidden), device=hidden.device)
    return hidden[None, -length:], adapter.remember(hidden.float())[None], (positions[-length:, None] - positions)[None]


def chances_along(adapter: CopyingAdapter, reply: Reply) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Those of `CopyingAdapter.chances`, and the tokens that can be copied."""
    hidden, memory, distances = inputs_along(adapter, reply)
    tokens = reply.tokens[None, -1 - memory.shape[1] : -1]
    return *adapter.chances(hidden, memory, distances, tokens), tokens


@torch.no_grad()
def _start_from_regression(adapter: Adapter, exits: torch.Tensor, finals: torch.Tensor) -> None:
    """The best linear map to the final state costs seconds, and saves the first epochs."""
    adapter.standardize.fit(exits)
    features, wanted = adapter.standardize(exits), finals.float()
    gram = features.T @ features + _RIDGE * len(features) * torch.eye(features.shape[1], device=features.device)
    adapter.linear.weight.copy_(torch.linalg.solve(gram, features.T @ wanted).T)
    adapter.linear.bias.copy_(wanted.mean(0))


@torch.no_grad()
def _evaluate(adapter: CopyingAdapter, teacher: Teacher, corpus: Corpus) -> AdapterReport:
    tokens = bare_hits = hits = 0
    for entry in corpus.held_out:
        reply = entry.read(teacher.device)
        wanted, bare = (teacher.logits(each).argmax(-1) for each in (reply.final, reply.exit[-len(reply.final) :]))
        drafted = adapter.logits(*chances_along(adapter, reply), teacher.base.vocab_size)[0].argmax(-1)
        tokens += len(wanted)
        bare_hits += int((bare == wanted).sum())
        hits += int((drafted == wanted).sum())
    return AdapterReport(len(corpus.held_out), tokens, bare_hits / tokens, hits / tokens)
