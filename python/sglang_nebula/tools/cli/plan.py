"""`plan`: what to deploy."""

import argparse
import re
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import msgspec

from sglang_nebula.heads.format import AdapterConfig, HeadError, read_config
from sglang_nebula.profiles.estimate import estimate_profile
from sglang_nebula.profiles.format import PairProfile, ProfileError, load_profile
from sglang_nebula.profiles.hardware import DATA_SHEETS, INTERCONNECTS
from sglang_nebula.protocol.stage import DRAFT, TARGET
from sglang_nebula.tools.cli import profile as profiles
from sglang_nebula.tools.cli.options import (
    MOST_DEVICES,
    Output,
    Stated,
    depth,
    plot_file,
    positive,
    share,
    stated,
    tell,
    within,
    workers,
)
from sglang_nebula.tools.cli.plan_report import NAMES, Report
from sglang_nebula.tools.cli.workloads import MOST_REQUESTS, add_workload, within_limits, workload_from
from sglang_nebula.tools.plan.candidates import DEPTHS, Space
from sglang_nebula.tools.plan.fleet import Cards, Fleet, usual_sizes
from sglang_nebula.tools.plan.parallel import Question, search_all
from sglang_nebula.tools.plan.plot import plot_plan
from sglang_nebula.tools.plan.trials import Goal, Limits
from sglang_nebula.tools.sim.scenario import ScenarioError
from sglang_nebula.tools.sim.workload import Workload

_PROFILE_DEPTH = 4


def devices(text: str) -> list[tuple[str | None, int]]:
    if re.fullmatch(r"[-+.\d]*", text):
        return [(None, workers(text))]
    counts: dict[str | None, int] = {}
    for part in re.split(r"[,+]", text.lower()):
        match = re.fullmatch(r"\s*(\d+)\s*[x*\s]\s*(.+?)\s*", part)
        if not match or (name := match[2].replace(" ", "")) not in DATA_SHEETS or name in counts:
            raise argparse.ArgumentTypeError(
                f"expected a number, or different GPUs as in 8xh100,2xl4, of {', '.join(DATA_SHEETS)}; not {part!r}"
            )
        counts[name] = workers(match[1])
    if sum(counts.values()) > MOST_DEVICES:
        raise argparse.ArgumentTypeError(f"expected {MOST_DEVICES:,} at most")
    return list(counts.items())


def prices(text: str) -> dict[str | None, float]:
    parts = (part.rpartition("=") for part in text.lower().split(","))
    return {name.strip() or None: within(1e-3, 1e4)(price.strip().lstrip("$")) for name, _, price in parts}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--devices", type=devices, required=True, help="a number of the profile's, or as in 8xh100,2xl4"
    )
    parser.add_argument("--prices", type=prices, help="dollars a GPU hour: one number, or as in h100=2.5,l4=0.4")
    profiles.add_models(parser.add_argument_group("to estimate from the models' configs, with no --profile"))
    add_workload(parser)
    parser.add_argument("--depth", type=depth, help=f"default: search {DEPTHS[0]} to {DEPTHS[-1]}")
    parser.add_argument("--plot", type=plot_file, metavar="FILE", help="draw throughput against time per token")
    parser.add_argument(
        "--interconnect", choices=INTERCONNECTS, default="pcie", action=Stated, help="default: the GPU's own"
    )
    group = parser.add_argument_group("limits; with one on a p99 and no --clients, it finds the highest rate")
    group.add_argument("--max-time-per-token", type=positive, metavar="MS", help="on the mean")
    group.add_argument("--max-p99-time-per-token", type=positive, metavar="MS")
    group.add_argument("--max-p99-time-to-first-token", type=positive, metavar="MS")
    group = parser.add_argument_group("for a pipeline that speculates")
    group.add_argument("--spexis-adapter", type=Path, metavar="DIR", help="without one it is reported, but cannot win")
    group.add_argument(
        "--guess-accuracy", type=share, default=0.78, help="of an adapter after half of the layers; default: 0.78"
    )


def run(args: argparse.Namespace) -> Output:
    """Find what to launch for these models, GPUs, traffic and limits, and what it gains over stock SGLang."""
    cards, profile = _cards(args), _estimated(args) if args.model_path else _stored(args)
    fleet, workload = Fleet(profile, cards, stated(args, "interconnect")), _workload(args, profile)
    if workload.draft_load and (profile.head or len(cards) > 1):
        raise ScenarioError("--draft-load needs a whole draft model, and GPUs of one kind")
    is_block = profile.head and profile.head.algorithm == "DFLASH"  # whose costs hold only for the size that was timed
    depths = [args.depth or profile.depth] if args.depth or is_block else DEPTHS
    limits = Limits(args.max_time_per_token, args.max_p99_time_per_token, args.max_p99_time_to_first_token)
    if workload.new_tokens == 1 and (limits.time_per_token or limits.p99_time_per_token):
        raise ScenarioError("a reply of one token has no time per token to limit")
    space = Space(fleet, depths, workload.draft_load, _exit_layer(args.spexis_adapter, profile))
    question = Question(space, Goal(workload, limits), args.guess_accuracy, bool(args.plot))
    found = search_all(question)
    if not any(each.nearest for each in found.values()):
        beside = ", or --draft-load leaves no device for one" if workload.draft_load else ""
        raise ScenarioError(
            f"no target on {fleet.describe()} has room for a request of {workload.longest:,} tokens{beside}"
        )
    is_known = stated(args, "acceptance") is not None or profile.acceptance is not None
    report = Report(question, found, args.spexis_adapter, is_known)
    if args.plot:
        plot_plan(found, NAMES, report.winner, limits, report.basis).savefig(args.plot)
    return report.as_json(), report.as_text()


def _cards(args: argparse.Namespace) -> tuple[Cards, ...]:
    ends, given = accumulate(count for _, count in args.devices), args.prices or {}
    names = {name for name, _ in args.devices}
    if given and given.keys() != names and not (len(given) == len(names) == 1 and None in (*given, *names)):
        raise ScenarioError("--prices needs a price for each kind of GPU in --devices, and for no other")
    return tuple(
        Cards(name, range(end - count, end), given.get(name) or next(iter(given.values()), None))
        for (name, count), end in zip(args.devices, ends, strict=True)
    )


def _estimated(args: argparse.Namespace) -> PairProfile:
    """On the first of the GPUs, and on the fewest, that hold the target."""
    if stated(args, "profile") or not args.speculative_draft_model_path or args.devices[0][0] is None:
        raise ProfileError(
            "--model-path needs --speculative-draft-model-path, GPUs as in --devices 8xh100, and no --profile"
        )
    from sglang_nebula.launch.shapes import read_shapes  # SGLang is slow to import

    shapes = read_shapes(profiles.model_flags(args))
    for name, _ in args.devices:
        for ranks in usual_sizes(shapes[TARGET].architecture):
            try:
                sizes = args.depth or _PROFILE_DEPTH, ranks
                profile = estimate_profile(shapes[DRAFT], shapes[TARGET], DATA_SHEETS[name], *sizes)
                return msgspec.structs.replace(profile, flags=profiles.server_flags(args))
            except ProfileError:
                continue
    raise ProfileError(
        f"{args.model_path} has {shapes[TARGET].weight_bytes / 1e9:.0f} GB of weights, too many for these GPUs"
    )


def _stored(args: argparse.Namespace) -> PairProfile:
    """A profile of version 1 does not say how its target can be split. Its configs do, if they are here."""
    if (
        args.speculative_draft_model_path
        or args.speculative_algorithm
        or args.dtype != "auto"
        or args.trust_remote_code
    ):
        raise ProfileError("the draft, its algorithm, --dtype and --trust-remote-code need --model-path")
    profile = load_profile(args.profile)
    if profile.target.architecture or profile.device == "cpu":
        return profile
    if not all(_is_here(each.model) for each in (profile.draft, profile.target)):
        tell(["the profile has no shapes of its models, so the winner has its --tp-size, and the pair is not checked"])
        return profile
    from sglang_nebula.launch.shapes import read_shapes

    paths = {"model_path": profile.target.model, "speculative_draft_model_path": profile.draft.model}
    shapes = read_shapes(profiles.model_flags(args) | paths)
    # Its costs stay as they are.
    draft, target = (
        msgspec.structs.replace(
            model,
            architecture=msgspec.structs.replace(
                shapes[stage].architecture, attention_width=0, window_share=0.0, state_bytes=0
            ),
        )
        for stage, model in ((DRAFT, profile.draft), (TARGET, profile.target))
    )
    return msgspec.structs.replace(profile, draft=draft, target=target)


def _is_here(model: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)
    return Path(model, "config.json").is_file() or bool(
        is_name and isinstance(try_to_load_from_cache(model, "config.json"), str)
    )


def _workload(args: argparse.Namespace, profile: PairProfile) -> Workload:
    """Without `--requests`, there are enough to keep the clients busy, and few enough to be quick."""
    workload = workload_from(args, profile, is_sampled=True)
    if stated(args, "requests"):
        return workload
    usual = workload.requests if workload.is_timed and workload.rate else Workload.requests
    if clients := workload.clients:
        usual = max(min(max(8 * clients, 64), usual), 2 * clients)
    return within_limits(replace(workload, requests=min(usual, MOST_REQUESTS)))


def _exit_layer(adapter: Path | None, profile: PairProfile) -> int | None:
    if adapter is None:
        return None
    try:
        base, shape = read_config(adapter, AdapterConfig).base, profile.target.architecture
    except HeadError as error:
        raise ProfileError(f"--spexis-adapter: {error}") from error
    if shape and (base.layers, base.hidden_size) != (shape.layers, shape.hidden):
        raise ProfileError(f"--spexis-adapter {adapter} is for another model: {base.describe()}")
    return base.exit_layer
