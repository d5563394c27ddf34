"""`profile`: measure a model pair here, or estimate one for other hardware."""

import argparse
import contextlib
import tempfile
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from sglang_nebula.profiles.estimate import estimate_profile
from sglang_nebula.profiles.format import PairProfile, ProfileError, save_profile
from sglang_nebula.profiles.hardware import DATA_SHEETS, INTERCONNECTS, DataSheet
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.tools.cli.options import Output, count, depth, output_file, table, tell, up_to, within
from sglang_nebula.tools.dataset.files import read_dataset
from sglang_nebula.tools.dataset.records import Record
from sglang_nebula.tools.sweep.acceptance import acceptance_so_far
from sglang_nebula.tools.sweep.points import Level, Traffic
from sglang_nebula.tools.sweep.servers import base_url, launched

_CLIENTS = 16
_FIGURES = {
    "memory_gb": "--gpu-memory-gb",
    "memory_gb_per_s": "--gpu-memory-gb-per-s",
    "tflops": "--gpu-tflops",
    "link_gb_per_s": "--gpu-link-gb-per-s",
}


def add_models(parser: Any, *, required: bool = False) -> None:
    parser.add_argument("--model-path", required=required, help="the target")
    parser.add_argument("--speculative-draft-model-path", required=required)
    parser.add_argument("--speculative-algorithm", help="of a head whose config does not say, such as NEXTN")
    parser.add_argument("--dtype", default="auto", choices=["auto", "float16", "bfloat16", "float32"])
    parser.add_argument("--trust-remote-code", action="store_true")


def model_flags(args: argparse.Namespace) -> dict[str, Any]:
    names = "model_path", "speculative_draft_model_path", "speculative_algorithm", "dtype", "trust_remote_code"
    return {name: getattr(args, name) for name in names}


def server_flags(args: argparse.Namespace) -> tuple[str, ...]:
    return ("--dtype", args.dtype) * bool(args.dtype != "auto") + ("--trust-remote-code",) * bool(
        args.trust_remote_code
    )


def configure(parser: argparse.ArgumentParser) -> None:
    add_models(parser, required=True)
    parser.add_argument("--output", type=output_file, required=True, metavar="FILE")
    parser.add_argument("--depth", type=depth, default=4, help="default: %(default)s")
    parser.add_argument("--target-devices", "--tp-size", type=up_to(64), help="the ranks of a target; default: 1")
    parser.add_argument("--draft-devices", type=up_to(64), default=1, help="the ranks of a drafter; default: 1")
    group = parser.add_argument_group("measuring acceptance")
    group.add_argument(
        "--dataset", type=Path, metavar="FILE", help="send its prompts to --server, or to one launched here"
    )
    group.add_argument("--server", type=base_url, metavar="URL", help="without --dataset: take what it has served")
    group.add_argument("--requests", type=count, default=64, help="of the dataset, at most; default: %(default)s")
    group = parser.add_argument_group("estimating, from the models' configs and a data sheet")
    group.add_argument("--estimate", metavar="GPU", help=f"{', '.join(DATA_SHEETS)}, or any name with all four figures")
    for name, flag in _FIGURES.items():
        group.add_argument(flag, dest=name, type=within(1e-3, 1e6), metavar="N")
    group.add_argument("--gpu-interconnect", choices=INTERCONNECTS, help="default: the data sheet's, or pcie")


def run(args: argparse.Namespace) -> Output:
    """Measure a model pair on this machine, or estimate it for another, and write a profile."""
    sheet, flags, ranks = _data_sheet(args), model_flags(args), args.target_devices or 1
    records = _prompts(args.dataset) if args.dataset else None
    acceptance = acceptance_so_far(args.server) if args.server and not records else None
    # SGLang is slow to import.
    from sglang_nebula.launch.profiling import measure_pair
    from sglang_nebula.launch.shapes import read_shapes

    if sheet:
        shapes = read_shapes(flags)
        if shapes[DRAFT].head and args.draft_devices > 1:
            raise ProfileError("a head runs on one GPU, so leave --draft-devices out")
        profile = estimate_profile(shapes[DRAFT], shapes[TARGET], sheet, args.depth, ranks, args.draft_devices)
    else:
        sizes = {"tp_size": ranks, "nebula_draft_tp_size": args.draft_devices}
        profile = measure_pair(flags | sizes | {"speculative_num_draft_tokens": args.depth + 1})
    profile = replace(profile, flags=server_flags(args))
    if records:
        save_profile(profile, args.output)  # the timings are kept if the server fails
        acceptance = _acceptance_on(records, args, profile)
    if acceptance is not None:
        source = f"on {args.dataset.name}, decoding greedily" if records else "by a running server, on its own traffic"
        sources = [*profile.sources, f"Acceptance was measured {source}."]
        profile = replace(profile, acceptance=round(acceptance, 4), sources=sources)
    save_profile(profile, args.output)
    measured = "" if acceptance is None else f"\n\nAcceptance: {acceptance:.2f}, measured."
    return profile, f"Wrote {args.output}: the {profile.describe()}\n\n{_render(profile)}{measured}"


def _prompts(path: Path) -> list[Record]:
    dataset = read_dataset(path).without_repeats()
    tell(dataset.notes)
    if any(each.trace for each in dataset.records):
        raise ProfileError(f"{path} is a trace of lengths, and acceptance needs text")
    return dataset.records


def _acceptance_on(records: list[Record], args: argparse.Namespace, profile: PairProfile) -> float:
    """Text past the end of a reply repeats itself and is easy to draft, so each stops there."""
    traffic = Traffic(records=records, flush_cache=False, more_flags=["--disable-ignore-eos"])
    level = Level(requests := min(args.requests, len(records)), clients=min(_CLIENTS, requests))
    logs = Path(tempfile.mkdtemp(prefix="nebula-profile-"))
    tell([f"measuring acceptance on {requests} requests; the logs are in {logs}"])
    words = ["--spec-mode", "nebula", "--model-path", args.model_path, *profile.flags]
    words += ["--speculative-draft-model-path", args.speculative_draft_model_path]
    words += ["--speculative-num-draft-tokens", str(args.depth + 1), "--nebula-depth", "fixed"]
    words += ["--nebula-draft-workers", "1", "--nebula-target-workers", "1", "--nebula-overlap", "off"]
    words += ["--speculative-algorithm", profile.head.algorithm] if profile.head else []
    words += [] if args.estimate else ["--tp-size", str(profile.target.devices)]
    with contextlib.nullcontext(args.server) if args.server else launched(words, logs / "server.log") as url:
        acceptance = traffic.measure("", url, level, logs / "benchmark.log").acceptance
    if acceptance is None:
        raise ProfileError("the server did not speculate, so there is no acceptance to measure")
    return acceptance


def _data_sheet(args: argparse.Namespace) -> DataSheet | None:
    given = {name: value for name in _FIGURES if (value := getattr(args, name))}
    given |= {"interconnect": INTERCONNECTS[args.gpu_interconnect]} if args.gpu_interconnect else {}
    if args.estimate is None:
        if given:
            raise ProfileError("the --gpu figures need --estimate")
        return None
    if known := DATA_SHEETS.get(args.estimate.lower()):
        return known._replace(**given)
    if missing := [flag for name, flag in _FIGURES.items() if name not in given]:
        raise ProfileError(f"{args.estimate} is not one of {', '.join(DATA_SHEETS)}, so it needs {', '.join(missing)}")
    return DataSheet(args.estimate, **given)


def _render(profile: PairProfile) -> str:
    columns = [dict(each or ()) for each in (profile.draft.round_ms, profile.target.round_ms, profile.target.plain_ms)]
    rows = [
        [str(size), *(f"{column[size]:,.1f}" if size in column else "-" for column in columns)]
        for size in sorted({size for column in columns for size in column})
    ]
    return table([["requests", "draft ms", "verify ms", "plain step ms"], *rows])
