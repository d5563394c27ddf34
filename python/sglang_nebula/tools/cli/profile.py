"""`profile`: measure a model pair here, or estimate one for other hardware."""

import argparse

from sglang_nebula.profiles.estimate import DATA_SHEETS, DataSheet, estimate_profile
from sglang_nebula.profiles.format import PairProfile, ProfileError, save_profile
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.tools.cli.options import Output, count, output_file, positive, table

_FIGURES = {
    "memory_gb": "--gpu-memory-gb",
    "memory_gb_per_s": "--gpu-memory-gb-per-s",
    "tflops": "--gpu-tflops",
    "link_gb_per_s": "--gpu-link-gb-per-s",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model-path", required=True, help="the target")
    parser.add_argument("--speculative-draft-model-path", required=True)
    parser.add_argument("--speculative-algorithm", help="of a head whose config does not say, such as NEXTN")
    parser.add_argument("--output", type=output_file, required=True, metavar="FILE")
    parser.add_argument("--depth", type=count, default=4, help="default: %(default)s")
    parser.add_argument("--dtype", default="auto", choices=["auto", "float16", "bfloat16", "float32"])
    parser.add_argument("--trust-remote-code", action="store_true")
    group = parser.add_argument_group("estimating, from the models' configs and a data sheet")
    group.add_argument("--estimate", metavar="GPU", help=f"{', '.join(DATA_SHEETS)}, or any name with all four figures")
    group.add_argument("--target-devices", type=count, help="GPUs that one target spans; default: 1")
    for name, flag in _FIGURES.items():
        group.add_argument(flag, dest=name, type=positive, metavar="N")


def run(args: argparse.Namespace) -> Output:
    """Measure a model pair on this machine, or estimate it for another, and write a profile."""
    sheet = _data_sheet(args)
    # Only this subcommand needs SGLang, which is slow to import.
    from sglang_nebula.launch import profiling

    names = "model_path", "speculative_draft_model_path", "speculative_algorithm", "dtype", "trust_remote_code"
    flags = {name: getattr(args, name) for name in names}
    if sheet:
        shapes = profiling.read_shapes(flags)
        profile = estimate_profile(shapes[DRAFT], shapes[TARGET], sheet, args.depth, args.target_devices or 1)
    else:
        profile = profiling.measure_pair(flags | {"speculative_num_draft_tokens": args.depth + 1})
    save_profile(profile, args.output)
    return profile, f"Wrote {args.output}: the {profile.describe()}\n\n{_render(profile)}"


def _data_sheet(args: argparse.Namespace) -> DataSheet | None:
    given = {name: value for name in _FIGURES if (value := getattr(args, name))}
    if args.estimate is None:
        if given or args.target_devices:
            raise ProfileError("--target-devices and the --gpu figures need --estimate")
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
