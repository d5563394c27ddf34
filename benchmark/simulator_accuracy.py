"""Compare what `plan` predicts from a dataset with the servers that it says to launch, on this machine.

    sglang-nebula profile --model-path TARGET --speculative-draft-model-path DRAFT \\
      --dataset benchmark/prompts.jsonl --requests 16 --output profile.json
    python benchmark/simulator_accuracy.py profile.json

A pool needs cores for two workers, so on two cores set OMP_NUM_THREADS=1 for both commands and add `--kinds pooled`.
`plan` gets the profile and the prompts. It gets nothing from the runs that it is compared with.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from random import Random

from tables import print_header, print_row

from sglang_nebula.tools.dataset.files import read_dataset
from sglang_nebula.tools.sweep.points import Level, Traffic
from sglang_nebula.tools.sweep.servers import launched

NEW_TOKENS = 48
LEVELS = [Level(24, clients=1), Level(32, clients=4), Level(32, clients=16)]
DEVICES = {"plain": 1, "auto": 1, "pooled": 2}


def predict(profile, dataset, kind, level):
    options = {"profile": profile, "dataset": dataset, "devices": DEVICES[kind], "new-tokens": NEW_TOKENS}
    options |= {"clients": level.clients, "requests": level.requests}
    command = [Path(sys.executable).with_name("sglang-nebula"), "plan", "--json"]
    command += [f"--{name}={value}" for name, value in options.items()]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[kind]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("profile")
    parser.add_argument("--kinds", nargs="+", choices=DEVICES, default=["plain", "auto"])
    args = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="nebula-benchmark-"))
    lines = Path(__file__).with_name("prompts.jsonl").read_text().splitlines()
    by_command = defaultdict(list)
    for level in LEVELS:
        dataset = folder / f"{level.clients}.jsonl"
        dataset.write_text("\n".join(Random(level.clients).sample(lines, level.requests)))
        for kind in args.kinds:
            found = predict(args.profile, dataset, kind, level)
            by_command[found["command"]].append((kind, level, dataset, found["tokens_per_s"]))

    print_header("Deployment", "Clients", "Requests", "Acceptance", "Measured tokens/s", "Predicted", "Difference")
    for command, points in by_command.items():
        with launched(shlex.split(command)[3:], folder / "server.log") as url:
            for kind, level, dataset, predicted in points:
                traffic = Traffic(records=read_dataset(dataset).records, new_tokens=NEW_TOKENS)
                point = traffic.measure(kind, url, level, folder / "benchmark.log")
                acceptance, rate = "-" if point.acceptance is None else f"{point.acceptance:.2f}", point.tokens_per_s
                figures = f"{rate:.1f}", f"{predicted:.1f}", f"{predicted / rate - 1:+.0%}"
                print_row(kind, level.clients, level.requests, acceptance, *figures)


if __name__ == "__main__":
    main()
