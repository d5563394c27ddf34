"""Distils the target's distribution into an EAGLE-3 head, over several steps of a draft."""

from pathlib import Path

import torch
from msgspec import Struct
from safetensors.torch import save_file
from torch.nn.functional import kl_div

from sglang_nebula.heads.format import CONFIG, WEIGHTS
from sglang_nebula.heads.storage import written_whole
from sglang_nebula.tools.train.corpus import Corpus
from sglang_nebula.tools.train.eagle3_head import Eagle3Head, head_config
from sglang_nebula.tools.train.fitting import Schedule, commonest_tokens, fit, sample_states
from sglang_nebula.tools.train.teacher import Reply, Teacher

STEPS = 3
_STEP_WEIGHT = 0.8  # of each step's loss, against that of the one before


class Eagle3Report(Struct):
    """On the held-out prompts' replies, with a greedy draft from every position."""

    prompts: int
    tokens: int
    passed: list[float]  # the share of drafts whose first 1, 2, ... proposals are all the target's


def train_eagle3(teacher: Teacher, corpus: Corpus, schedule: Schedule, folder: Path, vocab_size: int) -> Eagle3Report:
    entries = corpus.training + corpus.calibration
    kept = commonest_tokens(entries, teacher.base.vocab_size, vocab_size, 0).to(teacher.device)
    config = head_config(teacher.config, len(kept))
    torch.manual_seed(schedule.seed)
    head = Eagle3Head(config).to(teacher.device)
    with torch.no_grad():
        features = sample_states(entries, teacher.device)[0].float()
        head.feature_scales.copy_(features.square().mean(0).clamp(min=1e-12).rsqrt())
        head.lm_head.weight.copy_(teacher.output_rows(kept))

    def loss(reply: Reply) -> tuple[torch.Tensor, int]:
        wanted, total = teacher.logits(reply.final)[:, kept].log_softmax(-1), torch.zeros((), device=teacher.device)
        for step, logits in enumerate(draft_along(head, teacher, reply)):
            divergence = kl_div(logits.log_softmax(-1), wanted[1 + step :], reduction="sum", log_target=True)
            total = total + _STEP_WEIGHT**step * divergence
        return total, len(wanted) - 1

    fit(head, loss, entries, schedule, folder, f"eagle3 {len(kept)} {corpus.digest}")
    report = _evaluate(head, teacher, corpus, kept)
    is_kept = torch.zeros(config.vocab_size, dtype=torch.bool).index_fill_(0, kept.cpu(), value=True)
    weights = {name: each.cpu() for name, each in head.published_weights().items()}
    with written_whole(folder / WEIGHTS) as path:
        save_file(weights | {"d2t": kept.cpu() - torch.arange(len(kept)), "t2d": is_kept}, path)
    config.dtype = teacher.config.dtype
    with written_whole(folder / CONFIG) as path:
        config.to_json_file(path)
    return report


def draft_along(head: Eagle3Head, teacher: Teacher, reply: Reply) -> list[torch.Tensor]:
    """Step `k`'s logits are for the reply's tokens from `1 + k` on. The first is the prefill's, and is not drafted."""
    if (num_drafts := len(reply.final) - 1) == 0:
        return [head.lm_head(head.fc(reply.exit[:0].float()))]
    steps: list[torch.Tensor] = head(reply.exit[:-1].float(), teacher.embed(reply.tokens[1:-1]), num_drafts, STEPS)
    return steps


@torch.no_grad()
def _evaluate(head: Eagle3Head, teacher: Teacher, corpus: Corpus, kept: torch.Tensor) -> Eagle3Report:
    passed, drafts = [0] * STEPS, [0] * STEPS
    for entry in corpus.held_out:
        reply = entry.read(teacher.device)
        wanted = reply.tokens[-len(reply.final) :]
        is_alive = torch.ones_like(wanted, dtype=torch.bool)
        for step, logits in enumerate(draft_along(head, teacher, reply)):
            is_alive = is_alive[:-1] & (kept[logits.argmax(-1)] == wanted[1 + step :])
            passed[step] += int(is_alive.sum())
            drafts[step] += len(is_alive)
    return Eagle3Report(
        len(corpus.held_out), drafts[0], [each / max(of, 1) for each, of in zip(passed, drafts, strict=True)]
    )
