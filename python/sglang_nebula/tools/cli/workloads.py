"""The options that describe a workload, for `plan`, `simulate` and `emulate`."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from sglang_nebula.profiles.format import PairProfile, built_in_names
from sglang_nebula.tools.cli.options import MOST_DEVICES, Stated, share, stated, tell, up_to, within
from sglang_nebula.tools.dataset.files import read_dataset
from sglang_nebula.tools.dataset.records import DatasetError
from sglang_nebula.tools.sim.recorded import recorded_jobs
from sglang_nebula.tools.sim.scenario import ScenarioError
from sglang_nebula.tools.sim.workload import Workload

MOST_REQUESTS = 1_000_000
# Of all requests together. More would take hours, or more memory than a laptop has.
_MOST_TOKENS = {"prompt_tokens": 500_000_000, "new_tokens": 100_000_000}
_RATES = 1e-3, 1e6
_SAMPLE = 4096  # of a dataset's requests
requests, _tokens = up_to(MOST_REQUESTS), up_to(1 << 24)


def _phases(text: str) -> tuple[int, ...]:
    return tuple(map(up_to(100_000), text.split(",")))


def add_workload(parser: argparse.ArgumentParser, *, may_swing: bool = False) -> None:
    names, defaults, default = built_in_names(), Workload(), "default: %(default)s"
    add = partial(parser.add_argument, action=Stated)
    add("--profile", default=names[0], metavar="NAME|FILE", help=f"built in: {', '.join(names)}")
    add("--dataset", type=Path, metavar="FILE", help="take lengths, shared prefixes and times from it")
    add("--tokenizer", metavar="NAME", help="for a dataset of text; default: the target's")
    add("--requests", type=requests, default=defaults.requests, help=f"{default}, or by the dataset and the load")
    add("--prompt-tokens", type=_tokens, default=defaults.prompt_tokens, help=default)
    add("--new-tokens", type=_tokens, default=defaults.new_tokens, help=f"where a dataset has no reply; {default}")
    add("--length-spread", type=within(0, 4), default=0.0, help="the sigma of log-normal lengths")
    add("--acceptance", type=share, default=defaults.acceptance, help="of each token; default: the profile's, or 0.7")
    arrivals = parser.add_mutually_exclusive_group()
    arrivals.add_argument(
        "--rate", type=within(*_RATES), help="arrivals a second; default: the dataset's, or one burst"
    )
    arrivals.add_argument("--clients", type=requests, help="each sends a request when its last one ends")
    if may_swing:
        arrivals.add_argument("--phases", type=_phases, default=(), help="numbers of clients in turn, as in 8,512,8")
        add("--phase-seconds", type=within(1e-3, 3600), default=defaults.phase_seconds, help=default)
    add("--draft-load", type=within(0, MOST_DEVICES), default=0.0, help="the draft model's own traffic, in drafters")
    add("--seed", type=int, default=defaults.seed)


def workload_from(args: argparse.Namespace, profile: PairProfile, *, is_sampled: bool = False) -> Workload:
    """Without `--requests`, it has all of a dataset's, or else a sample: the busiest stretch, if it has times."""
    workload = Workload(**{name: value for name, value in vars(args).items() if name in Workload.__dataclass_fields__})
    if stated(args, "acceptance") is None and profile.acceptance is not None:
        workload = replace(workload, acceptance=profile.acceptance)
    context = profile.target.architecture.context_length if profile.target.architecture else None
    if args.dataset:
        workload = _with_dataset(workload, args, profile, context, is_sampled)
    elif args.tokenizer:
        raise ScenarioError("--tokenizer needs --dataset")
    elif context and (length := workload.prompt_tokens + workload.new_tokens) > context:
        raise ScenarioError(
            f"a request has {length:,} tokens, and the context of {profile.target.model} is {context:,}"
        )
    return within_limits(workload)


def within_limits(workload: Workload) -> Workload:
    for name, most in _MOST_TOKENS.items():
        if (total := max((workload.requests, *workload.phases)) * getattr(workload, name)) > most:
            raise ScenarioError(
                f"the requests have {total:,} {name.replace('_', ' ')} in all, and the limit is {most:,}"
            )
    if workload.rate and not _RATES[0] <= workload.rate <= _RATES[1]:
        raise ScenarioError(
            f"the dataset's requests come at {workload.rate:.3g} a second, outside {_RATES[0]:g} to {_RATES[1]:,.0f}: "
            "a timestamp must be in milliseconds, Unix seconds or ISO 8601; or give --rate"
        )
    return workload


def _with_dataset(
    workload: Workload, args: argparse.Namespace, profile: PairProfile, context: int | None, is_sampled: bool
) -> Workload:
    for name in ("prompt_tokens", "length_spread"):
        if stated(args, name) is not None:
            raise ScenarioError(f"--{name.replace('_', '-')} has no use with --dataset, which has the lengths")
    whole, most = read_dataset(args.dataset), max(workload.requests, _SAMPLE) if is_sampled else MOST_REQUESTS
    dataset = whole.busiest(workload.requests) if is_sampled and not workload.clients else whole
    load = partial(_load_tokenizer, args.tokenizer or profile.target.model, "--trust-remote-code" in profile.flags)
    jobs, rate = recorded_jobs(dataset, load, most, args.new_tokens, context, args.seed)
    workload = replace(
        workload,
        recorded=jobs,
        requests=stated(args, "requests") or len(jobs),
        prompt_tokens=round(fmean(each.prompt_tokens for each in jobs)),
        new_tokens=round(fmean(each.new_tokens for each in jobs)),
        rate=None if workload.clients or workload.phases else workload.rate or rate,
    )
    unanswered = sum(not (each.reply or each.new_tokens) for each in dataset.records)
    parts = [
        f"{args.dataset}: read {len(jobs):,} of its {len(whole.records):,} requests",
        *(["they are its busiest stretch"] if dataset is not whole else []),
        f"a prompt has {workload.prompt_tokens:,} tokens and a reply {workload.new_tokens:,}, on average",
        f"{workload.reusable_share:.0%} of the prompts' tokens are shared",
        *([f"they come at {rate:,.3g} a second"] if rate else []),
        *([f"{unanswered:,} have no reply, and get --new-tokens {args.new_tokens}"] if unanswered else []),
    ]
    tell(["; ".join(parts), *dataset.notes])
    return workload


def _load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer  # slow, and a trace needs none

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
        if not tokenizer.encode("text", add_special_tokens=False):
            raise ValueError("it has no vocabulary")
    except Exception as error:  # of many libraries
        cause = str(error).strip().partition("\n")[0]
        raise DatasetError(f"cannot load the tokenizer {name}; name one with --tokenizer ({cause})") from error
    return tokenizer
