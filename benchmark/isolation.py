"""Print the tables of docs/results.md on what one request costs the others.

    python benchmark/isolation.py [pauses] [priority]

They run a real server on a CPU, with a tiny model of random weights, and need an otherwise idle machine.
"""

import contextlib
import json
import random
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import requests
from published import smol
from tables import print_chosen, print_header, print_row

from sglang_nebula.tools.sweep.servers import launched

TINY = {"num_hidden_layers": 2, "hidden_size": 144, "head_dim": 16, "intermediate_size": 64}


def body(prompt, new_tokens, fields=None, **params):
    params = {"temperature": 0, "max_new_tokens": new_tokens, "logit_bias": {"2": -100}, **params}
    return {"text" if isinstance(prompt, str) else "input_ids": prompt, "sampling_params": params, **(fields or {})}


def prompt(length, seed=0):
    return random.Random(seed).choices(range(100, 40_000), k=length)


COSTLY = {
    "An ordinary request": body([5], 100),
    "A prompt of 2 MB": body("ab cd " * 350_000, 4),
    "A prompt of 240 kB, also too long": body("ab cd " * 40_000, 4),
    "2,000 top logprobs of a 512-token prompt": body(
        prompt(512), 1, {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2000}
    ),
    "`stop_regex` `(.*.*.*)*\\x00\\x01`": body([5], 300, stop_regex=r"(.*.*.*)*\x00\x01"),
    "5,000 stop strings": body([5], 4, stop=list(map(str, range(5000)))),
    "`n` of 10 million": body([5], 4, n=10**7),
    "`n` of 1,024": body([5], 4, n=1024),
    "A batch of 1,024 prompts": body([prompt(8, each) for each in range(1024)], 4),
    "An ambiguous `ebnf`, for 40 tokens": body([5], 40, ebnf="root ::= root root | [a-z ]"),
    # It comes last, because the call that it abandons goes on for minutes.
    "`regex` `([a-z ]{0,60}){0,60}X`": body([5], 30, regex="([a-z ]{0,60}){0,60}X"),
}


@contextlib.contextmanager
def serving(*flags):
    models = "--model-path", smol("135M"), "--speculative-draft-model-path", smol("135M")
    tiny = "--load-format", "dummy", "--json-model-override-args", json.dumps(TINY)
    with tempfile.TemporaryDirectory() as logs:
        words = ["OMP_NUM_THREADS=1", "--spec-mode", "nebula", *models, *tiny, *flags]
        with launched(words, Path(logs, "log")) as url:
            yield url


def timed(url, request):
    began = time.monotonic()
    reply = requests.post(f"{url}/generate", json=request, timeout=3600)
    return reply.status_code, time.monotonic() - began


def stream_until(url, stop, times):
    while not stop.is_set():
        with requests.post(f"{url}/generate", json=body([7], 200, {"stream": True}), stream=True, timeout=600) as reply:
            times.extend(time.monotonic() for _ in reply.iter_content(None))


def print_pauses():
    print_header("Request", "Status", "Its time, s", "The other stream's longest pause, s")
    with serving() as url, ThreadPoolExecutor(1) as thread:
        for name, request in COSTLY.items():
            stop, times = threading.Event(), []
            bystander = thread.submit(stream_until, url, stop, times)
            time.sleep(0.5)
            status, seconds = timed(url, request)
            stop.set()
            bystander.result()
            print_row(name, status, f"{seconds:.1f}", f"{max(after - before for before, after in pairwise(times)):.2f}")


def print_priority():
    def send(threads, count, priority, first_seed):
        bodies = [body(prompt(400, first_seed + each), 60, {"priority": priority}) for each in range(count)]
        return [threads.submit(timed, url, each) for each in bodies]

    def longest_s(replies):
        assert {each.result()[0] for each in replies} == {200}
        return f"{max(each.result()[1] for each in replies):.2f}"

    print_header("Run", "3 of priority 100 alone, s", "Beside 32 of priority 0", "Those 32")
    flags = "--enable-priority-scheduling", "--nebula-target-kv-tokens", "1500", "--nebula-target-workers", "2"
    with serving(*flags) as url, ThreadPoolExecutor(40) as threads:
        for run in range(3):
            alone = longest_s(send(threads, 3, 100, 100 * run))
            low = send(threads, 32, 0, 100 * run + 10)
            time.sleep(0.5)
            print_row(run + 1, alone, longest_s(send(threads, 3, 100, 100 * run + 50)), longest_s(low))


if __name__ == "__main__":
    print_chosen({"pauses": print_pauses, "priority": print_priority}, __doc__)
