"""The training loop. An interrupted one goes on from its checkpoint, to the same weights."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

import torch
from torch import nn
from tqdm import tqdm

from sglang_nebula.heads.format import CHECKPOINT
from sglang_nebula.heads.storage import written_whole
from sglang_nebula.tools.train.corpus import Entry
from sglang_nebula.tools.train.errors import TrainingError
from sglang_nebula.tools.train.teacher import Reply

_SAVE_EVERY_S = 20.0
_WARM_UP = 0.05
_WEIGHT_DECAY = 0.05
_SAMPLE_TOKENS = 1 << 16
# The sum over a reply's tokens, and how many there are.
Loss = Callable[[Reply], tuple[torch.Tensor, int]]


@dataclass(frozen=True, kw_only=True)
class Schedule:
    epochs: int
    learning_rate: float
    seed: int
    replies_per_step: int = 4


def sample_states(entries: Sequence[Entry], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Exit and final states of the same tokens, as many as memory easily holds."""
    exits, finals, room = [], [], _SAMPLE_TOKENS
    for entry in entries:
        reply = entry.read(device)
        exits.append(reply.exit[-len(reply.final) :])
        finals.append(reply.final)
        if (room := room - len(reply.final)) <= 0:
            break
    return torch.cat(exits), torch.cat(finals)


def commonest_tokens(entries: Sequence[Entry], vocab_size: int, most: int, least_count: int) -> torch.Tensor:
    """In the replies, and in ascending order. There is always one."""
    counts = torch.zeros(vocab_size, dtype=torch.int64)
    for reply in (entry.read(counts.device) for entry in entries):
        counts += reply.tokens[-len(reply.final) :].bincount(minlength=vocab_size)
    size = max(min(int((counts >= least_count).sum()), most), 1)
    return counts.argsort(descending=True, stable=True)[:size].sort().values


def fit(head: nn.Module, loss: Loss, entries: Sequence[Entry], schedule: Schedule, folder: Path, run: str) -> None:
    """`run` names all else that the result depends on. A checkpoint of another run is refused."""
    checkpoint, run, device = folder / CHECKPOINT, f"{run} {schedule}", next(head.parameters()).device
    optimizer = torch.optim.AdamW(head.parameters(), schedule.learning_rate, weight_decay=_WEIGHT_DECAY, fused=True)
    first = _resume(checkpoint, run, head, optimizer) if checkpoint.exists() else 0
    rng, size = Random(schedule.seed), schedule.replies_per_step
    order = [entry for _ in range(schedule.epochs) for entry in rng.sample(entries, len(entries))]
    steps, saved_at = math.ceil(len(order) / size), time.monotonic()
    head.train()
    with tqdm(range(first, steps), "Training", steps, initial=first, unit="step", mininterval=2) as bar:
        for step in bar:
            torch.manual_seed(Random(f"{schedule.seed} {step}").getrandbits(63))
            optimizer.zero_grad()
            total, tokens = 0.0, 0
            for entry in order[step * size : (step + 1) * size]:
                summed, count = loss(entry.read(device))
                summed.backward()
                total, tokens = total + summed.item(), tokens + count
            if not math.isfinite(total):
                raise TrainingError("the loss is no longer finite: lower --learning-rate, in a new --output")
            nn.utils.clip_grad_norm_(head.parameters(), 1.0)
            rise, fall = (step + 1) / (_WARM_UP * steps), 1 - step / steps
            optimizer.param_groups[0]["lr"] = schedule.learning_rate * min(rise, fall)
            optimizer.step()
            bar.set_postfix(loss=f"{total / max(tokens, 1):.3f}", refresh=False)
            if time.monotonic() - saved_at >= _SAVE_EVERY_S or step + 1 == steps:
                state = {"run": run, "step": step + 1, "head": head.state_dict(), "optimizer": optimizer.state_dict()}
                with written_whole(checkpoint) as path:
                    torch.save(state, path)
                saved_at = time.monotonic()
    head.eval()


def _resume(checkpoint: Path, run: str, head: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    try:
        state = torch.load(checkpoint, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises many kinds
        raise TrainingError(f"{checkpoint} is damaged: delete it, and training starts again") from error
    if state.get("run") != run:
        raise TrainingError(f"{checkpoint} is from a run with other settings: repeat that command, or delete it")
    head.load_state_dict(state["head"])
    optimizer.load_state_dict(state["optimizer"])
    return int(state["step"])
