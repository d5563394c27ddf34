"""Compare this project with plain SGLang, STANDALONE and EAGLE-3 on all visible GPUs, one server at a time.

    python benchmark/gpu.py [CONTENDER ...] [--preset qwen3-8b] [--clients 1,8,32,128]

It builds its own checkpoints (see checkpoints.py), so it needs no network. The draft and the EAGLE-3 head have the
same acceptance rate, which means that the table compares the systems and not the quality of their drafts. SGLang's own
modes run a replica on each GPU, and ours divides the GPUs as it does by default. Each client streams one reply after
another. Rates cover a window after a warm-up, and at temperature 0 every reply is checked.
"""

import argparse
import multiprocessing
import os
import shlex
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from black_box import BenchmarkError, serve
from checkpoints import CONTEXT, PRESETS, build_eagle3_head, build_model
from streaming import Load
from tables import print_header, print_row

from sglang_nebula.tools.cli.options import count, positive, share, within
from sglang_nebula.tools.sweep.errors import SweepError

CONTENDERS = ("plain", "standalone", "eagle3", "nebula")
ON_A_CPU = ("plain", "nebula")
COLUMNS = (
    *("Server", "Clients", "Tokens/s", "Against plain", "ms/token", "First token, ms"),
    *("Tokens a round", "Proposals accepted", "Wrong replies"),
)


def checkpoint_folders(args):
    root = args.checkpoints / args.preset
    return root / "target", root / f"draft-{args.acceptance:g}", root / f"eagle3-{args.acceptance:g}"


def prepare(args):
    """Build the checkpoints that an earlier run has not left, and return the names of the cards."""
    (target, draft, head), (target_shape, draft_shape) = checkpoint_folders(args), PRESETS[args.preset]
    for folder, build, shape, acceptance in [
        (target, build_model, target_shape, 1.0),
        (draft, build_model, draft_shape, args.acceptance),
        (head, build_eagle3_head, target_shape, args.acceptance),
    ]:
        if not (folder / "config.json").exists():
            print(f"Building {folder}", file=sys.stderr, flush=True)
            build(folder, shape, acceptance)
    return [torch.cuda.get_device_name(gpu) for gpu in range(torch.cuda.device_count())]


def server_flags(contender, args, gpus):
    target, draft, head = checkpoint_folders(args)
    flags = ["--model-path", target, "--tp-size", args.tp_size]
    if contender != "plain":
        flags += ["--speculative-draft-model-path", head if contender == "eagle3" else draft]
        flags += ["--speculative-num-steps", args.depth]
    if contender == "nebula":
        return [*flags, "--spec-mode", "nebula", *args.flags, *args.nebula_flags]

    # When it speculates, SGLang would otherwise run too few requests at once, or run large batches without a graph.
    replicas, most = max(gpus // args.tp_size, 1), max(args.clients)
    flags += ["--dp-size", replicas, "--max-running-requests", most, "--cuda-graph-max-bs-decode", most]
    if contender != "plain":
        flags += ["--speculative-algorithm", contender.upper(), "--speculative-eagle-topk", 1]
        flags += ["--speculative-num-draft-tokens", args.depth + 1]
    return [*flags, *args.flags]


def measure(contender, args, gpus, logs):
    """Yield each number of clients with its totals."""
    traffic = Load(PRESETS[args.preset][0].vocab, args.prompt_tokens, args.new_tokens, args.temperature)
    with serve(server_flags(contender, args, gpus), logs / f"{contender}.log") as server:
        traffic.run(server.url, min(args.clients), args.warm_up, 0)  # some kernels are compiled on first use
        for clients in args.clients:
            server.flush_cache()
            yield clients, traffic.run(server.url, clients, args.warm_up, args.seconds)


def cells(totals, plain_totals, args):
    def ratio(top, bottom, style):
        return format(top / bottom, style) if bottom else "-"

    return (
        ratio(totals["tokens"], args.seconds, ",.0f"),
        ratio(totals["tokens"], plain_totals["tokens"] if plain_totals else 0, ".2f"),
        ratio(1e3 * totals["later_s"], totals["later_tokens"], ".2f"),
        ratio(1e3 * totals["first_s"], totals["first_chunks"], ".0f"),
        ratio(totals["verified_tokens"], totals["rounds"], ".2f"),
        ratio(totals["accepted"], totals["proposed"], ".0%"),
        "-" if args.temperature else f"{totals['wrong_replies']} of {totals['replies']}",
    )


def describe(args, cards):
    hardware = ", ".join(f"{cards.count(name)} x {name}" for name in dict.fromkeys(cards)) or "a CPU, not on a GPU"
    accepted = sum(args.acceptance**length for length in range(1, args.depth + 1))
    return (
        f"Measured on {hardware}: {args.preset}, with {args.prompt_tokens} prompt tokens and {args.new_tokens} new "
        f"ones at temperature {args.temperature:g}.\nAt acceptance {args.acceptance:g}, rounds of {args.depth} "
        f"proposals should yield {1 + accepted:.2f} tokens and accept {accepted / args.depth:.0%} of their proposals."
    )


def parse_arguments():
    def counts(text):
        return [count(each) for each in text.split(",")]

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default = "default: %(default)s"
    parser.add_argument("contenders", nargs="*", metavar="CONTENDER", help=f"default: {' '.join(CONTENDERS)}")
    parser.add_argument("--preset", choices=PRESETS, default="qwen3-8b", help=f"the models' shapes; {default}")
    parser.add_argument("--clients", type=counts, default="1,8,32,128", help=default)
    parser.add_argument("--acceptance", type=share, default=0.8, help=f"of each token; {default}")
    parser.add_argument("--depth", type=count, default=4, help=f"proposals a round; {default}")
    parser.add_argument("--prompt-tokens", type=count, default=128, help=default)
    parser.add_argument("--new-tokens", type=count, default=256, help=default)
    parser.add_argument("--temperature", type=within(0, 100), default=0.0, help=default)
    parser.add_argument("--seconds", type=positive, default=8.0, help=f"of each window; {default}")
    parser.add_argument("--warm-up", type=positive, default=3.0, help=f"seconds before each window; {default}")
    parser.add_argument("--tp-size", type=count, default=1, help=f"the GPUs of each target; {default}")
    parser.add_argument("--flags", type=shlex.split, default=[], help="for every server, as --flags='...'")
    parser.add_argument("--nebula-flags", type=shlex.split, default=[], help="for ours alone")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sglang-nebula", "checkpoints")
    parser.add_argument("--checkpoints", type=Path, default=cache, help=f"where they are kept; {default}")
    parser.add_argument("--cpu", action="store_true", help="try the benchmark itself on a CPU, with --preset tiny")
    args = parser.parse_args()

    available = ON_A_CPU if args.cpu else CONTENDERS
    if unknown := [each for each in args.contenders if each not in available]:
        parser.error(f"cannot run {unknown[0]!r}: choose from {', '.join(available)}")
    args.contenders = [each for each in available if each in (args.contenders or available)]
    if args.cpu and args.preset != "tiny":
        parser.error("--cpu needs --preset tiny")
    if args.prompt_tokens + args.new_tokens + 2 * (args.depth + 1) >= CONTEXT:
        parser.error(f"the prompt, the new tokens and the proposals must fit in a context of {CONTEXT} tokens")
    return args


def main():
    args = parse_arguments()
    if args.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.device_count():
        sys.exit("This benchmark needs an NVIDIA GPU, and none is visible. To try it on a CPU: --cpu --preset tiny")
    # In a process that ends, so that the servers find the GPUs empty.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as builder:
        cards = builder.submit(prepare, args).result()
    logs = Path(tempfile.mkdtemp(prefix="nebula-benchmark-"))
    print(f"{describe(args, cards)}\nThe logs are in {logs}.")
    print_header(*COLUMNS)
    plain, failures = {}, []
    for contender in args.contenders:
        try:
            for clients, totals in measure(contender, args, len(cards), logs):
                if contender == "plain":
                    plain[clients] = totals
                print_row(contender, clients, *cells(totals, plain.get(clients), args))
                if totals["wrong_replies"]:
                    failures.append(f"{contender} gave replies that are not the target's, at {clients} clients")
        except (BenchmarkError, SweepError, OSError) as error:
            failures.append(f"{contender} failed: {error}")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
