"""The target's replies to the user's prompts. They are kept on disk by the batch, so that none is made twice."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from tqdm import tqdm

from sglang_nebula.heads.storage import same_mark, written_whole
from sglang_nebula.tools.dataset.records import Record
from sglang_nebula.tools.train.errors import TrainingError
from sglang_nebula.tools.train.teacher import Question, Reply, Teacher

MIN_PROMPTS = 7
# Of every `MIN_PROMPTS` prompts in the order of their hashes, one is held out and one calibrates.
_HELD_OUT, _CALIBRATES = 0, 1
_MANIFEST, _SHARDS = "corpus.safetensors", "replies-*.safetensors"


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_prompts: int
    max_prompt_tokens: int  # a longer prompt is left out
    max_new_tokens: int
    batch_size: int
    replies: int  # to each prompt that is trained on. The first is greedy, and the others are sampled.


class Entry(NamedTuple):
    shard: Path
    number: int

    def read(self, device: torch.device) -> Reply:
        with safe_open(self.shard, "pt") as file:
            return Reply(*(file.get_tensor(f"{self.number}.{name}").to(device) for name in Reply._fields))


class Corpus(NamedTuple):
    """No prompt is in two parts."""

    training: list[Entry]
    calibration: list[Entry]
    held_out: list[Entry]
    digest: str  # of all that the replies depend on


def choose_prompts(records: list[Record], teacher: Teacher, limits: Limits) -> list[list[int]]:
    """In an order that depends on neither the files' nor their format. A long conversation loses its last turns."""
    chosen: dict[tuple[int, ...], None] = {}
    for record in sorted(records, key=lambda each: hashlib.sha256(each.text.encode()).digest()):
        if len(chosen) < limits.max_prompts:
            prompts = (each.prompt_ids(teacher.tokenizer) for each in record.with_earlier_requests())
            if tokens := next((each for each in prompts if 0 < len(each) <= limits.max_prompt_tokens), None):
                chosen[tuple(tokens)] = None
    if len(chosen) < MIN_PROMPTS:
        raise TrainingError(
            f"training needs {MIN_PROMPTS} different prompts, and has {len(chosen)} within --max-prompts "
            f"{limits.max_prompts} and --max-prompt-tokens {limits.max_prompt_tokens}"
        )
    return list(map(list, chosen))


def collect(prompts: list[list[int]], teacher: Teacher, limits: Limits, folder: Path) -> Corpus:
    settings = [
        prompts,
        teacher.base.describe(),
        teacher.base.exit_layer,
        limits.max_new_tokens,
        *teacher.feature_layers,
        Reply._fields,
    ]
    digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()
    _claim(folder, digest, teacher.mark)
    entries = _stored(folder)
    # Reply `n` is to prompt `n % len(prompts)`.
    part_of = {number: number % len(prompts) % MIN_PROMPTS for number in range(limits.replies * len(prompts))}
    part_of = {number: part for number, part in part_of.items() if number < len(prompts) or part > _CALIBRATES}
    questions = {n: Question(prompts[n % len(prompts)], n if n >= len(prompts) else None) for n in part_of}
    # By length, for little padding.
    missing = sorted(questions.keys() - entries, key=lambda n: (len(questions[n].prompt), n % len(prompts), n))
    tokens, done = 0, len(questions) - len(missing)
    with tqdm(None, "Generating replies", len(questions), initial=done, unit="reply", mininterval=2) as bar:

        def count(new: int) -> None:
            nonlocal tokens
            tokens += new
            bar.set_postfix(tokens=tokens, refresh=False)
            bar.update(0)

        for first in range(0, len(missing), limits.batch_size):
            numbers, shard = (
                missing[first : first + limits.batch_size],
                folder / f"replies-{missing[first]}.safetensors",
            )
            try:
                replies = teacher.answer([questions[number] for number in numbers], limits.max_new_tokens, count)
            except torch.OutOfMemoryError as error:
                raise TrainingError("the GPU is out of memory: resume with a lower --batch-size") from error
            _write(shard, dict(zip(numbers, replies, strict=True)))
            entries |= {number: Entry(shard, number) for number in numbers}
            bar.update(len(numbers))
            bar.miniters = 0  # or it would skip the updates of the token count

    def part(*places: int) -> list[Entry]:
        return [entries[number] for number, place in part_of.items() if place in places]

    return Corpus(part(*range(_CALIBRATES + 1, MIN_PROMPTS)), part(_CALIBRATES), part(_HELD_OUT), digest)


def remove(folder: Path) -> None:
    for path in [*folder.glob(_SHARDS), folder / _MANIFEST]:
        path.unlink()
    if not any(folder.iterdir()):
        folder.rmdir()


def _stored(folder: Path) -> dict[int, Entry]:
    entries: dict[int, Entry] = {}
    for shard in folder.glob(_SHARDS):
        try:
            with safe_open(shard, "pt") as file:
                entries |= {number: Entry(shard, number) for number in (int(key.split(".")[0]) for key in file.keys())}  # noqa: SIM118
        except SafetensorError as error:
            raise TrainingError(f"{shard} is damaged: delete it, and its replies are generated again") from error
    return entries


def _write(shard: Path, replies: dict[int, Reply]) -> None:
    tensors = {f"{number}.{name}": part for number, reply in replies.items() for name, part in reply._asdict().items()}
    with written_whole(shard) as path:
        save_file(tensors, path)


def _claim(folder: Path, digest: str, mark: torch.Tensor) -> None:
    manifest = folder / _MANIFEST
    if not any(folder.glob(_SHARDS)):
        folder.mkdir(parents=True, exist_ok=True)
        with written_whole(manifest) as path:
            save_file({digest: mark}, path)
    try:
        stored = load_file(manifest).get(digest)
    except (OSError, SafetensorError) as error:
        raise TrainingError(f"{manifest} is damaged or missing: delete {folder}") from error
    if stored is None or not same_mark(stored, mark):
        raise TrainingError(
            f"{folder} holds replies for another model, kind of head, exit layer, prompts or limits: repeat the "
            "command that made them, or delete that folder"
        )
