"""Print the measured tables of docs/results.md on `--spec-mode spexis`.

    ADAPTER=folder python benchmark/pipeline.py [host] [stages] [nodes]

They run real servers of two stages on a CPU, and need an otherwise idle machine. `stages` and `nodes` need an adapter
for SmolLM2-360M, and `nodes` needs root.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import psutil
import requests
from published import smol
from slow_link import NEAR, slow_link
from tables import print_chosen, print_header, print_row

from sglang_nebula.tools.sweep.servers import LAUNCH_SERVER, launched

QUESTIONS = [
    json.loads(line)["turns"][0] for line in Path(__file__).with_name("prompts.jsonl").read_text().splitlines()
]
STOCK = "--pp-size", "2"
SPEXIS = *STOCK, "--spec-mode", "spexis"
DROPPED = *SPEXIS, "--spexis-drop-share", "1"
TINY = {"num_hidden_layers": 2, "hidden_size": 72, "head_dim": 8, "intermediate_size": 64}
# By clients, the groups of questions that each server gets in its turns.
TURNS = {1: [[each] for each in QUESTIONS[::11]], 8: [QUESTIONS[1::4]]}
DELAYS_MS = (2, 20)
PLAIN = {"custom_params": {"nebula_speculate": False}}


@contextlib.contextmanager
def serving(model, *flags):
    with tempfile.TemporaryDirectory() as logs:
        words = ["OMP_NUM_THREADS=1", "--model-path", model, *flags]
        with launched(words, Path(logs, "log")) as url:
            yield url
            print(*(each for each in Path(logs, "log").read_text().splitlines() if "Ready:" in each), file=sys.stderr)


def with_adapter():
    return *SPEXIS, "--spexis-adapter", os.path.abspath(os.environ["ADAPTER"])


def pipeline_status(url):
    reply = requests.get(f"{url}/nebula/status", timeout=60)
    return reply.json()["pipeline"] if reply.ok else None


class Tally:
    """Of greedy replies of up to 64 tokens."""

    def __init__(self):
        self.texts, self._counts = [], Counter()

    def chat(self, url, questions, clients=1, **fields):
        def ask(question):
            body = {"model": "m", "messages": [{"role": "user", "content": question}], "max_tokens": 64, **fields}
            return requests.post(f"{url}/v1/chat/completions", json=body | {"temperature": 0}, timeout=3600).json()

        requests.post(f"{url}/flush_cache", timeout=60)
        before, began = pipeline_status(url), time.monotonic()
        with ThreadPoolExecutor(clients) as threads:
            replies = list(threads.map(ask, questions))
        self._counts.update(seconds=time.monotonic() - began)
        self._counts.update(tokens=sum(each["usage"]["completion_tokens"] for each in replies))
        self.texts += [each["choices"][0]["message"]["content"] for each in replies]
        if before and (after := pipeline_status(url)):
            self._counts.update({name: after[name] - before[name] for name in ("accepted", "rejected")})

    def __str__(self):
        tokens, seconds, right, wrong = (self._counts[each] for each in ("tokens", "seconds", "accepted", "rejected"))
        return f"{tokens / seconds:.2f}; {right} of {right + wrong}"


def print_host():
    """With a model that costs next to nothing, CPU time is that of the host's loops."""

    def cpu_s(title=""):
        processes = [each for each in psutil.Process().children(True) if title in " ".join(each.cmdline())]
        return sum(sum(each.cpu_times()[:2]) for each in processes)

    tiny = "--load-format", "dummy", "--json-model-override-args", json.dumps(TINY), "--max-total-tokens", "65536"
    servers = {"Stock": STOCK, "All dropped": DROPPED, "None dropped": (*SPEXIS, "--spexis-drop-share", "0")}
    print_header("Server", "Requests", "Tokens a CPU second", "Rows a step", "First stage's CPU time a step, ms")
    for name, flags in servers.items():
        with serving(smol("135M"), *flags, *tiny) as url:
            for batch in (1, 16, 64):
                params = {"temperature": 0, "max_new_tokens": 400, "ignore_eos": True}
                body = {"input_ids": [[100 + index] * 16 for index in range(batch)], "sampling_params": params}
                before, whole_s, first_s = pipeline_status(url), cpu_s(), cpu_s("PP0")
                requests.post(f"{url}/generate", json=body, timeout=3600).raise_for_status()
                cells = [f"{400 * batch / (cpu_s() - whole_s):,.0f}", "", ""]
                if before and (after := pipeline_status(url)):
                    steps, rows = (after[each] - before[each] for each in ("steps", "rows"))
                    cells[1:] = f"{rows / steps:.0f}", f"{1e3 * (cpu_s('PP0') - first_s) / steps:.1f}"
                print_row(name, batch, *cells)


def print_stages():
    """A machine's speed drifts, so the servers take turns. All but one are suspended at any time."""
    servers, tallies = {}, defaultdict(Tally)
    with contextlib.ExitStack() as stack:
        for name, flags in {"Stock": STOCK, "Bare exit": SPEXIS, "Adapter": with_adapter()}.items():
            earlier = set(psutil.Process().children())
            url = stack.enter_context(serving(smol("360M"), *flags))
            (launcher,) = set(psutil.Process().children()) - earlier
            servers[name] = url, launcher.pid, {}
            os.killpg(launcher.pid, signal.SIGSTOP)
            stack.callback(os.killpg, launcher.pid, signal.SIGCONT)
        servers["Adapter, no guesses"] = *servers["Adapter"][:2], PLAIN
        for clients, groups in TURNS.items():
            for questions, (name, (url, group, fields)) in product(groups, servers.items()):
                os.killpg(group, signal.SIGCONT)
                tallies[name, clients].chat(url, questions, clients, **fields)
                os.killpg(group, signal.SIGSTOP)
        print_header("Server", "1 client", "8 clients", "Stock's texts")
        for name in servers:
            is_exact = all(tallies[name, clients].texts == tallies["Stock", clients].texts for clients in TURNS)
            print_row(name, *(tallies[name, clients] for clients in TURNS), is_exact)


def print_nodes():
    """One server, whose requests take turns with and without guesses."""
    model, tallies = smol("360M"), defaultdict(Tally)
    flags = *with_adapter(), "--nnodes", "2", "--dist-init-addr", f"{NEAR}:5000"
    with slow_link() as link:
        far = [*link.far_command, *LAUNCH_SERVER, "--model-path", model, *flags, "--node-rank", "1"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(far, env=os.environ | {"OMP_NUM_THREADS": "1"}, **quiet) as node:
            try:
                with serving(model, *flags) as url:
                    for questions, delay_ms, guesses in product(TURNS[1][:4], DELAYS_MS, (False, True)):
                        link.delay_s = delay_ms / 1e3
                        tallies[delay_ms, guesses].chat(url, questions, **{} if guesses else PLAIN)
            finally:
                node.kill()
    print_header("Delay each way, ms", "No guesses", "Adapter", "The same texts")
    for delay_ms in DELAYS_MS:
        pair = [tallies[delay_ms, guesses] for guesses in (False, True)]
        print_row(delay_ms, *pair, all(each.texts == tallies[DELAYS_MS[0], False].texts for each in pair))


if __name__ == "__main__":
    print_chosen({"host": print_host, "stages": print_stages, "nodes": print_nodes}, __doc__)
