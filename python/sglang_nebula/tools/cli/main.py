"""Parses the command line, and prints what a subcommand returns."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import NoReturn

import msgspec

from sglang_nebula.errors import LaunchError
from sglang_nebula.profiles.format import ProfileError
from sglang_nebula.tools.cli import plan, profile, runs, sweep, train
from sglang_nebula.tools.dataset.records import DatasetError
from sglang_nebula.tools.sim.scenario import ScenarioError
from sglang_nebula.tools.sweep.errors import SweepError
from sglang_nebula.tools.train.errors import TrainingError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, where the usage would be twenty."""
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def main(argv: Sequence[str] | None = None) -> None:
    parser = _Parser(prog="sglang-nebula", description="Plan a deployment, train for it, and measure it.")
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, configure, run in [
        ("simulate", runs.configure_simulate, runs.run_simulate),
        ("emulate", runs.configure_emulate, runs.run_emulate),
        ("plan", plan.configure, plan.run),
        ("profile", profile.configure, profile.run),
        ("sweep", sweep.configure, sweep.run),
        ("train", train.configure, train.run),
    ]:
        subparser = subcommands.add_parser(name, help=run.__doc__, description=run.__doc__)
        subparser.add_argument("--json", action="store_true", help="print one JSON object instead of a table")
        subparser.set_defaults(run=run)
        configure(subparser)
    args = parser.parse_args(argv)
    try:
        result, text = args.run(args)
    except (ProfileError, ScenarioError, LaunchError, SweepError, DatasetError, TrainingError, OSError) as error:
        sys.exit(f"sglang-nebula: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    if args.json:
        text = json.dumps(msgspec.to_builtins(result))
    # A profile's names may be outside the terminal's encoding.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding))
