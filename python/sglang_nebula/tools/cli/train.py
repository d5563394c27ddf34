"""`train adapter`, `train length` and `train eagle3`."""

import argparse
import time
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from sglang_nebula.heads.format import CHECKPOINT, CONFIG, WEIGHTS
from sglang_nebula.tools.cli.options import Output, count, positive, share, table, tell
from sglang_nebula.tools.dataset.files import read_dataset
from sglang_nebula.tools.train.errors import TrainingError

if TYPE_CHECKING:
    from sglang_nebula.tools.train.adapter import AdapterReport
    from sglang_nebula.tools.train.eagle3 import Eagle3Report
    from sglang_nebula.tools.train.length import LengthReport

# Epochs and learning rate.
_SCHEDULES = {"adapter": (5, 5e-4), "length": (5, 3e-4), "eagle3": (5, 1e-3)}
_DRAFT_VOCAB_SIZE = 32_000


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("head", choices=_SCHEDULES, help="a pipeline's adapter, a length predictor or an EAGLE-3 head")
    parser.add_argument("--model-path", required=True, help="the target")
    parser.add_argument("--data", type=Path, nargs="+", required=True, metavar="FILE", help="conversations or prompts")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="repeat a command to resume it")
    parser.add_argument("--cache", type=Path, metavar="DIR", help="keep the target's replies, for the other head")
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--pp-size", type=count, default=2, help="exit after the first of this many stages; default: 2")
    place.add_argument("--exit-layer", type=count, help="exit after this many layers")
    parser.add_argument("--max-prompts", type=count, default=2000, help="default: %(default)s")
    parser.add_argument("--max-prompt-tokens", type=count, default=1024, help="skip longer ones; default: %(default)s")
    parser.add_argument("--max-new-tokens", type=count, default=512, help="of a reply; default: %(default)s")
    parser.add_argument("--replies", type=count, default=1, help="to each prompt; all but one are sampled; default: 1")
    parser.add_argument("--batch-size", type=count, default=32, help="replies generated at once; default: %(default)s")
    parser.add_argument("--epochs", type=count, help="default: 5")
    parser.add_argument("--learning-rate", type=positive, help="default: 5e-4, 3e-4 and 1e-3, in that order")
    parser.add_argument("--precision", type=share, help="that a predictor's cut-offs must reach; default: 0.8")
    parser.add_argument(
        "--draft-vocab-size", type=count, help="the commonest tokens, which a guess may name; default: 32,000"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--trust-remote-code", action="store_true")


def run(args: argparse.Namespace) -> Output:
    """Train a drafting adapter, a length predictor or an EAGLE-3 head on the target's own replies."""
    began = time.monotonic()
    if args.precision is not None and args.head != "length":
        raise TrainingError("--precision is for `train length`")
    if args.draft_vocab_size is not None and args.head == "length":
        raise TrainingError("--draft-vocab-size is for `train adapter` and `train eagle3`")
    if args.head == "eagle3" and (args.exit_layer or args.pp_size != 2):
        raise TrainingError("an EAGLE-3 head reads three layers of SGLang's choice, and has no exit to set")
    # Weights with no config may be ours, from a run that was stopped as it ended. That left its checkpoint too.
    if (args.output / CONFIG).exists() or (
        (args.output / WEIGHTS).exists() and not (args.output / CHECKPOINT).exists()
    ):
        raise TrainingError(f"{args.output} already holds a model: choose another --output")
    datasets = [read_dataset(path).without_repeats() for path in args.data]
    tell(note for each in datasets for note in each.notes)
    records = [record for each in datasets for record in each.records]
    if traced := next((each for each in records if each.trace), None):
        raise TrainingError(f"{traced.place} has only lengths, and training needs text")
    # Only this subcommand needs torch, which is slow to import.
    from sglang_nebula.tools.train import corpus, fitting
    from sglang_nebula.tools.train.adapter import train_adapter
    from sglang_nebula.tools.train.eagle3 import train_eagle3
    from sglang_nebula.tools.train.length import train_length
    from sglang_nebula.tools.train.teacher import Teacher

    options = {"trust_remote_code": args.trust_remote_code, "for_eagle3": args.head == "eagle3"}
    teacher = Teacher(args.model_path, args.pp_size, args.exit_layer, **options)
    limits = corpus.Limits(**{name: getattr(args, name) for name in corpus.Limits.__dataclass_fields__})
    prompts = corpus.choose_prompts(records, teacher, limits)
    args.output.mkdir(parents=True, exist_ok=True)
    teacher.load()
    replies = corpus.collect(prompts, teacher, limits, args.cache or args.output / "replies")
    teacher.drop_layers()

    epochs, rate = _SCHEDULES[args.head]
    schedule = fitting.Schedule(epochs=args.epochs or epochs, learning_rate=args.learning_rate or rate, seed=args.seed)
    report: AdapterReport | LengthReport | Eagle3Report
    if args.head == "adapter":
        report = train_adapter(teacher, replies, schedule, args.output, args.draft_vocab_size or _DRAFT_VOCAB_SIZE)
        rows = [
            ["draft", "accuracy"],
            ["bare exit", f"{report.bare_accuracy:.1%}"],
            ["adapter", f"{report.accuracy:.1%}"],
        ]
    elif args.head == "eagle3":
        report = train_eagle3(teacher, replies, schedule, args.output, args.draft_vocab_size or _DRAFT_VOCAB_SIZE)
        rows = [["proposals", "all pass"], *([str(at), f"{each:.1%}"] for at, each in enumerate(report.passed, 1))]
    else:
        report = train_length(
            teacher, replies, schedule, args.output, 0.8 if args.precision is None else args.precision
        )
        rows = [["tokens left, at most", "share of tokens", "precision", "recall"]]
        for horizon, *shares in map(msgspec.structs.astuple, report.horizons):
            rows.append([str(horizon), *("-" if each is None else f"{each:.1%}" for each in shares)])
    (args.output / CHECKPOINT).unlink()
    if not args.cache:
        corpus.remove(args.output / "replies")

    seconds, exit_layer = time.monotonic() - began, None if teacher.feature_layers else teacher.base.exit_layer
    purpose = f", for an exit after layer {exit_layer}," if exit_layer else ""
    result = {"output": str(args.output), "exit_layer": exit_layer, "prompts": len(prompts), "seconds": seconds}
    heading = (
        f"Wrote {args.output}{purpose} in {seconds / 60:.1f} minutes.\n"
        f"It took {len(prompts):,} of the {len({each.turns for each in records}):,} prompts. "
        f"Measured on the {report.prompts:,} of them that were held out, {report.tokens:,} tokens:"
    )
    return result | {"held_out": report}, f"{heading}\n\n{table(rows)}"
