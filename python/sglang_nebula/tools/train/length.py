"""Trains the length predictor, and calibrates its cut-offs on prompts that it has not been trained on."""

from collections.abc import Sequence
from pathlib import Path

import torch
from msgspec import Struct
from torch.nn.functional import binary_cross_entropy_with_logits

from sglang_nebula.heads.format import PredictorConfig, PredictorShape
from sglang_nebula.heads.length import LengthPredictor
from sglang_nebula.heads.storage import save_head
from sglang_nebula.policy.forecast import HORIZONS
from sglang_nebula.tools.train.corpus import Corpus, Entry
from sglang_nebula.tools.train.errors import TrainingError
from sglang_nebula.tools.train.fitting import Schedule, fit, sample_states
from sglang_nebula.tools.train.teacher import Reply, Teacher

_LEAST_PREDICTIONS = 10  # from which a precision is believed


class HorizonReport(Struct):
    remaining_at_most: int
    base_rate: float
    precision: float | None  # None if it is never predicted
    recall: float | None  # None if it never happens


class LengthReport(Struct):
    """On the held-out prompts' replies."""

    prompts: int
    tokens: int
    horizons: list[HorizonReport]


def train_length(teacher: Teacher, corpus: Corpus, schedule: Schedule, folder: Path, precision: float) -> LengthReport:
    if not any(entry.read(torch.device("cpu")).has_ended for entry in corpus.training):
        raise TrainingError(
            "no reply ended within --max-new-tokens, so there is no length to learn: raise it, and delete the replies "
            f"in {corpus.training[0].shard.parent}"
        )
    shape = PredictorShape()
    torch.manual_seed(schedule.seed)
    predictor = LengthPredictor(teacher.base.hidden_size, shape).to(teacher.device)
    predictor.standardize.fit(sample_states(corpus.training, teacher.device)[0])

    def loss(reply: Reply) -> tuple[torch.Tensor, int]:
        logits, (truths, is_known) = predictor(reply.exit[-len(reply.final) :]), labels(reply)
        return binary_cross_entropy_with_logits(logits, truths.float(), is_known.float(), reduction="sum"), len(logits)

    fit(predictor, loss, corpus.training, schedule, folder, f"length {corpus.digest}")
    chosen = [choose_cutoff(*column, precision) for column in _score(predictor, corpus.calibration)]
    predictor.cutoffs.copy_(torch.tensor([cutoff for cutoff, _ in chosen]))
    columns = _score(predictor, corpus.held_out)
    horizons = [
        _report(horizon, logits >= cutoff, truths)
        for horizon, cutoff, (logits, truths) in zip(HORIZONS, predictor.cutoffs, columns, strict=True)
    ]
    config = PredictorConfig(base=teacher.base, shape=shape, precisions=tuple(reached for _, reached in chosen))
    save_head(folder, config, predictor, teacher.mark)
    return LengthReport(len(corpus.held_out), len(columns[0][0]), horizons)


def labels(reply: Reply) -> tuple[torch.Tensor, torch.Tensor]:
    """`[reply, horizons]`: whether it ends within each, and whether that is known of a reply that was cut short."""
    device = reply.final.device
    remaining = torch.arange(len(reply.final), 0, -1, device=device)
    truths = remaining[:, None] + ~reply.has_ended <= torch.tensor(HORIZONS, device=device)
    return truths, ~truths | reply.has_ended


def choose_cutoff(logits: torch.Tensor, truths: torch.Tensor, precision: float) -> tuple[float, float]:
    """The lowest that is precise enough, which has the best recall, and its precision."""
    ranked, order = logits.sort(descending=True)
    counts = torch.arange(1, len(logits) + 1, device=logits.device)
    precisions = truths[order].cumsum(0) / counts
    is_last_of_ties = ranked != ranked.roll(-1)
    allowed = ((precisions >= precision) & (counts >= _LEAST_PREDICTIONS) & is_last_of_ties).nonzero()
    return (float(ranked[allowed[-1]]), float(precisions[allowed[-1]])) if len(allowed) else (torch.inf, 0.0)


@torch.no_grad()
def _score(predictor: LengthPredictor, entries: Sequence[Entry]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """For each horizon, the logits and the truths of the tokens for which it is known."""
    replies = (entry.read(predictor.cutoffs.device) for entry in entries)
    rows = [(predictor(reply.exit[-len(reply.final) :]), *labels(reply)) for reply in replies]
    logits, truths, is_known = (torch.cat(part).T for part in zip(*rows, strict=True))
    return [(logits[index, known], truths[index, known]) for index, known in enumerate(is_known)]


def _report(horizon: int, predicted: torch.Tensor, truths: torch.Tensor) -> HorizonReport:
    hits, predictions, endings = (int(each.sum()) for each in (predicted & truths, predicted, truths))
    return HorizonReport(
        horizon,
        endings / max(len(truths), 1),
        hits / predictions if predictions else None,
        hits / endings if endings else None,
    )
