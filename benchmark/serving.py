"""Print the tables of real CPU servers in docs/results.md. It runs one server at a time, and needs an idle machine.

    python benchmark/serving.py speed [--clients 1] [--llama-cpp 'llama-server -m TARGET.gguf -md DRAFT.gguf ...']
    python benchmark/serving.py compression --dataset question.jsonl
    python benchmark/serving.py overlap

`speed` is SmolLM2-1.7B-Instruct drafted by SmolLM2-135M-Instruct, under SGLang's serving benchmark: greedy, 48 new
tokens, after the model-written chat prompts of prompts.jsonl. `compression`
asks the 360M model to summarise the longest prompts of a Spec-Bench or ShareGPT file, joined and cut to 2,000 tokens.
`overlap` counts the drafts that were ready in time for that model, with a core for each stage.
"""

import argparse
import shlex
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import requests
from published import smol
from tables import print_header, print_row
from transformers import AutoTokenizer

from sglang_nebula.tools.dataset.files import read_dataset
from sglang_nebula.tools.sweep.points import Level, Traffic
from sglang_nebula.tools.sweep.servers import LAUNCH_SERVER, launched

TRAFFIC = Traffic(records=read_dataset(Path(__file__).with_name("prompts.jsonl")).records, new_tokens=48)
LEVELS = [Level(6, clients=1), Level(16, clients=8), Level(32, clients=32)]
ROUND_COUNTS = ("rounds", "proposed", "accepted")


def nebula(target):
    return ["--model-path", smol(target), "--spec-mode", "nebula", "--speculative-draft-model-path", smol("135M")]


def print_speed(logs, names, llama_cpp, clients):
    plain = ["--model-path", smol("1.7B")]
    stock = ["SGLANG_NEBULA_STOCK_CPU_LAYERS=1", *plain, "--attention-backend", "torch_native"]
    useless = [*nebula("1.7B"), "--speculative-draft-load-format", "dummy"]  # random weights
    servers = {
        "nebula": (nebula("1.7B"), LEVELS),
        "plain": (plain, LEVELS),
        "useless": (useless, LEVELS[:2]),
        "stock": (stock, LEVELS[:2]),
    }
    columns = [level for level in LEVELS if level.clients in clients]
    titles = [f"{level.clients} client{'s' * (level.clients > 1)}" for level in columns]
    print_header("Tokens/s (ms/token)", *titles, "Start-up, s")
    for name in names:
        print_server(name, LAUNCH_SERVER, *servers[name], columns, TRAFFIC, logs)
    for number, command in enumerate(llama_cpp, 1):
        through_openai = ["--backend", "vllm", "--model", smol("1.7B"), "--tokenizer", smol("1.7B")]
        traffic = replace(TRAFFIC, flush_cache=False, more_flags=through_openai)
        print_server(f"llama.cpp, command {number}", command, [], LEVELS[:2], columns, traffic, logs)


def print_server(name, command, flags, levels, columns, traffic, logs):
    levels = [level for level in levels if level in columns]
    began, logs = time.perf_counter(), Path(tempfile.mkdtemp(dir=logs))
    with launched(flags, logs / f"{name}.log", command=command) as url:
        start_up_s = time.perf_counter() - began
        points = [traffic.measure(name, url, level, logs / f"{name} {level}.log") for level in levels]
    cells = [f"{each.tokens_per_s:.1f} ({each.mean_time_per_token_ms:,.0f})" for each in points]
    print_row(name, *cells, *["-"] * (len(columns) - len(levels)), f"{start_up_s:.0f}")


def long_prompts(dataset, count=6, length=2000):
    tokenizer = AutoTokenizer.from_pretrained(smol("360M"))
    texts = sorted((each.text for each in read_dataset(dataset).records), key=len, reverse=True)
    head = tokenizer.encode("<|im_start|>user\n")
    tail = tokenizer.encode("\n\nSummarise the text above.<|im_end|>\n<|im_start|>assistant\n")
    for index in range(count):
        body = tokenizer.encode("\n\n".join(texts[4 * index : 4 * index + 4]))
        yield head + body[: length - len(head) - len(tail)] + tail


def print_compression(logs, dataset):
    def drafter(url):
        return requests.get(f"{url}/nebula/status", timeout=60).json()["workers"][0]

    draft = "Draft prefill, s", "Draft round, ms", "Draft KV, tokens"
    print_header("The drafter sees", *draft, "Accepted", "Tokens a round", "Request, s")
    for kept in (None, 1024, 256):
        flags = [
            *nebula("360M"),
            *("--nebula-draft-workers", "1", "--nebula-depth", "fixed"),
            *(["--nebula-draft-prompt-tokens", str(kept)] * bool(kept)),
        ]
        with launched(flags, logs / f"{kept}.log") as url, ThreadPoolExecutor(1) as thread:
            began, held, metas = time.perf_counter(), [], []
            for prompt in long_prompts(dataset):
                body = {"input_ids": prompt, "sampling_params": {"temperature": 0, "max_new_tokens": 64}}
                reply = thread.submit(requests.post, f"{url}/generate", json=body, timeout=3600)
                while wait([reply], timeout=1).not_done:
                    held.append(drafter(url)["kv_tokens_in_use"])
                metas.append(reply.result().json()["meta_info"])
            seconds = time.perf_counter() - began
            events = requests.get(f"{url}/nebula/trace", {"seconds": seconds}, timeout=60).json()["traceEvents"]
        # The drafter is the trace's first process.
        prefills, rounds = (
            [each["dur"] / 1e6 for each in events if (each["pid"], each["name"]) == (1, name)]
            for name in ("prefill", "round")
        )
        accepted, proposed, tokens, verified = (
            sum(meta[name] for meta in metas)
            for name in ("spec_num_correct_drafts", "spec_num_proposed_drafts", "completion_tokens", "spec_verify_ct")
        )
        # A prompt's last chunk may be computed in its first round, so count all time beyond a typical round.
        round_s = statistics.median(rounds)
        prefill_s = (sum(prefills) + sum(rounds) - round_s * len(rounds)) / len(metas)
        figures = f"{accepted / proposed:.0%}", f"{tokens / verified:.2f}", f"{seconds / len(metas):.1f}"
        print_row(
            f"{kept:,}" if kept else "All", f"{prefill_s:.1f}", f"{1e3 * round_s:.0f}", f"{max(held):,}", *figures
        )


def print_overlap(logs):
    print_header("Clients", "Tokens/s", "Drafts that were ready", "Proposals a step", "Tokens a step")
    with launched([*nebula("360M"), "--nebula-overlap", "on"], logs / "overlap.log") as url:

        def counts():
            status = requests.get(f"{url}/nebula/status", timeout=60).json()
            return Counter(status["overlap"]) + Counter({name: status["scheduler"][name] for name in ROUND_COUNTS})

        for level in (Level(8, clients=1), Level(8, clients=2)):
            before = counts()
            point = TRAFFIC.measure("overlap", url, level, logs / f"overlap {level}.log")
            rise = counts() - before
            ready = rise["reused"] / max(rise["reused"] + rise["rolled_back"], 1)
            per_step = rise["proposed"] / rise["rounds"], 1 + rise["accepted"] / rise["rounds"]
            cells = f"{point.tokens_per_s:.1f}", f"{ready:.0%} of {rise['reused'] + rise['rolled_back']}"
            print_row(level.clients, *cells, *(f"{each:.2f}" for each in per_step))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["speed", "compression", "overlap"])
    parser.add_argument("--dataset", type=Path, help="for compression")
    # Plain runs twice, which shows how far the machine drifts.
    order = ["plain", "nebula", "useless", "plain", "stock"]
    parser.add_argument("--servers", nargs="*", choices=sorted(set(order)), default=order)
    clients = [level.clients for level in LEVELS]
    parser.add_argument("--clients", type=int, nargs="+", choices=clients, default=clients)
    parser.add_argument("--llama-cpp", type=shlex.split, action="append", default=[], metavar="COMMAND")
    args, logs = parser.parse_args(), Path(tempfile.mkdtemp(prefix="nebula-benchmark-"))
    print(f"Measured. The logs are in {logs}.")
    if args.table == "speed":
        print_speed(logs, args.servers, args.llama_cpp, args.clients)
    elif args.table == "overlap":
        print_overlap(logs)
    else:
        print_compression(logs, args.dataset or parser.error("compression needs --dataset"))


if __name__ == "__main__":
    main()
