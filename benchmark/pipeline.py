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
TINY = {"num_hidden_layers": 2, "hidden_size": 72, "head_dim": 8, "intermediate_size": 64}
# By clients, the groups of questions that each server gets in its turns.
TURNS = {1: [[each] for each in QUESTIONS[::11]], 8: [QUESTIONS[1::4], QUESTIONS[2::4]]}
DELAYS_MS = (2, 20)
PLAIN = {"custom_params": {"nebula_speculate": False}}


@contextlib.contextmanager
def serving(model, *flags):
    with tempfile.TemporaryDirectory() as logs:
        words = ["OMP_NUM_THREADS=1", "--model-path", model, *flags]
        with launched(words, Path(logs, "log")) as url:
            yield url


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


@contextlib.contextmanager
def suspended_servers(model, flags_by_name):
    """A machine's speed drifts, so servers take turns. Yields a context manager that lets the named one run."""

    @contextlib.contextmanager
    def turn_of(name):
        url, launcher = servers[name]
        os.killpg(launcher.pid, signal.SIGCONT)
        yield url, launcher
        os.killpg(launcher.pid, signal.SIGSTOP)

    servers = {}
    with contextlib.ExitStack() as stack:
        for name, flags in flags_by_name.items():
            earlier = set(psutil.Process().children())
            url = stack.enter_context(serving(model, *flags))
            (launcher,) = set(psutil.Process().children()) - earlier
            servers[name] = url, launcher
            os.killpg(launcher.pid, signal.SIGSTOP)
            stack.callback(os.killpg, launcher.pid, signal.SIGCONT)
        yield turn_of


def cpu_s_to_generate(url, processes, batch, new_tokens, **params):
    params |= {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    body = {"input_ids": [[100 + index] * 16 for index in range(batch)], "sampling_params": params}
    before = sum(sum(each.cpu_times()[:2]) for each in processes)
    requests.post(f"{url}/generate", json=body, timeout=3600).raise_for_status()
    return sum(sum(each.cpu_times()[:2]) for each in processes) - before


def host_ms_a_step(url, batch):
    """The first stage's CPU time, times the share of py-spy's samples that are outside the model and the guess."""
    first = psutil.Process(requests.get(f"{url}/nebula/status", timeout=60).json()["workers"][0]["pid"])
    with tempfile.NamedTemporaryFile("r") as file:
        command = f"py-spy record --pid {first.pid} --rate 200 --nonblocking --function --format raw -o {file.name}"
        with subprocess.Popen(command.split(), stdout=subprocess.DEVNULL) as sampler:
            steps = pipeline_status(url)["steps"]
            seconds = cpu_s_to_generate(url, [first], batch, 400)
            steps = pipeline_status(url)["steps"] - steps
            sampler.send_signal(signal.SIGINT)
        samples = [line.rsplit(" ", 1) for line in file]
    outside = (count for stack, count in samples if "ModelRunner.forward" not in stack and "Guesser." not in stack)
    return 1e3 * seconds / steps * sum(map(int, outside)) / sum(int(count) for _, count in samples)


def print_host():
    """With a model that costs next to nothing. The requests that are compared with stock's ask for no guesses."""
    tiny = "--load-format", "dummy", "--json-model-override-args", json.dumps(TINY), "--max-total-tokens", "65536"
    servers = {"Stock": (*STOCK, *tiny), "Ours": (*SPEXIS, "--spexis-drop-share", "0", *tiny)}
    print_header("Requests", "Stock's tokens a CPU second", "Ours", "Host time a step, with guesses, ms")
    with suspended_servers(smol("135M"), servers) as turn_of:
        for batch in (1, 16, 64):
            seconds = Counter()
            for _, name in product(range(4), servers):
                with turn_of(name) as (url, launcher):
                    seconds[name] += cpu_s_to_generate(url, [launcher, *launcher.children(True)], batch, 100, **PLAIN)
            with turn_of("Ours") as (url, _):
                host_ms = host_ms_a_step(url, batch)
            print_row(batch, *(f"{400 * batch / seconds[name]:,.0f}" for name in servers), f"{host_ms:.2f}")


def print_stages():
    servers, tallies = {"Stock": STOCK, "Bare exit": SPEXIS, "Adapter": with_adapter()}, defaultdict(Tally)
    rows = {name: (name, {}) for name in servers} | {"Adapter, no guesses": ("Adapter", PLAIN)}
    with suspended_servers(smol("360M"), servers) as turn_of:
        for clients, groups in TURNS.items():
            for questions, (row, (name, fields)) in product(groups, rows.items()):
                with turn_of(name) as (url, _):
                    tallies[row, clients].chat(url, questions, clients, **fields)
    print_header("Server", "1 client", "8 clients", "Stock's texts")
    for row in rows:
        is_exact = all(tallies[row, clients].texts == tallies["Stock", clients].texts for clients in TURNS)
        print_row(row, *(tallies[row, clients] for clients in TURNS), is_exact)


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
