"""Print the tables on heads in benchmark/README.md and docs/results.md.

    python benchmark/heads.py simulated
    python benchmark/heads.py measured --head FOLDER [--servers ...]

`simulated` holds both placements against SGLang's own EAGLE-3 on the same H100s, from estimated costs. `measured` runs
real CPU servers in turn, with a head that `sglang-nebula train eagle3` has made for SmolLM2-135M-Instruct.
"""

import argparse
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import requests
from pools import PROFILES, QWEN3_8B, QWEN3_32B, closed_loop, run
from published import smol
from tables import print_header, print_row
from transformers import AutoTokenizer

from serving import TRAFFIC
from sglang_nebula.policy.worker import speculation
from sglang_nebula.policy.worker.speculation import HEAD_KEEPS
from sglang_nebula.profiles.estimate import Shape, estimate_profile
from sglang_nebula.profiles.format import Architecture, HeadProfile
from sglang_nebula.profiles.hardware import DATA_SHEETS
from sglang_nebula.tools.plan.candidates import default_layout
from sglang_nebula.tools.sim import modelled_drafter
from sglang_nebula.tools.sim.scenario import Layout, Scenario
from sglang_nebula.tools.sim.simulate import simulate
from sglang_nebula.tools.sweep.servers import launched

DEPTH, SERVERS = 3, ("target", "pool", "moves", "ahead")
# At depth 3 that gives 3 tokens a round. A published head has one of the target's layers, and 32,000 tokens.
ACCEPTANCE, HEAD_VOCAB = 0.8105, 32_000
LLAMA_70B = Shape(
    "meta-llama/Llama-3.3-70B-Instruct",
    141_104_775_168,
    327_680,
    Architecture(layers=80, hidden=8192, parameters=70_552_387_584),
)
# Each with its hidden size, its vocabulary and its GPUs.
TARGETS = [(QWEN3_8B, 4096, 151_936, 1), (QWEN3_32B, 5120, 151_936, 2), (LLAMA_70B, 8192, 128_256, 4)]


def profile_of(target, hidden, vocab, devices):
    layers = target.architecture.layers
    parameters = (target.architecture.parameters - 2 * vocab * hidden) // layers + (3 * hidden + HEAD_VOCAB) * hidden
    features = HeadProfile(algorithm="EAGLE3", feature_bytes=2 * hidden)
    head = Shape(
        "EAGLE-3",
        2 * parameters,
        target.kv_bytes_per_token // layers,
        Architecture(layers=1, hidden=hidden, parameters=parameters),
        features,
    )
    return estimate_profile(head, target, DATA_SHEETS["h100"], DEPTH, devices)


def print_simulated():
    print_header("Target", "GPUs", "Clients", "Plain", "Stock EAGLE-3, tokens/s", "`auto`", "The best pool (drafters)")
    for shape, hidden, vocab, size in TARGETS:
        PROFILES[shape.model] = profile_of(shape, hidden, vocab, size)
        for gpus in (8, 32):
            for clients in (1, gpus, 16 * gpus):
                workload = replace(closed_loop(clients), acceptance=ACCEPTANCE)

                def rate(layout, name=shape.model, workload=workload):
                    return run(name, layout, workload).tokens_per_s

                inside = Layout(policy="colocated", draft_workers=0, target_workers=gpus // size, depth=DEPTH)
                stock, plain = rate(inside), rate(replace(inside, policy="plain"))
                pool, drafters = max(
                    (
                        rate(
                            replace(
                                default_layout((gpus - each) // size, DEPTH), draft_placement="pool", draft_workers=each
                            )
                        ),
                        each,
                    )
                    for each in {max(gpus // share // size, 1) * size for share in (8, 4, 2)}
                )
                ours = rate(replace(inside, draft_placement="target"))
                ratios = (
                    f"{plain / stock:.2f}x",
                    f"{stock:,.0f}",
                    f"{ours / stock:.2f}x",
                    f"{pool / stock:.2f}x ({drafters})",
                )
                print_row(shape.model.split("/")[1], gpus, clients, *ratios)


def print_remedies():
    """For one client. `kept` is the share of its acceptance that a draft made ahead keeps."""
    workload = replace(closed_loop(1), acceptance=ACCEPTANCE)
    stock = Layout(policy="colocated", draft_workers=0, depth=DEPTH)
    pool = replace(default_layout(1, DEPTH), draft_placement="pool", draft_workers=1)
    rows = {
        "Always ahead": (replace(pool, overlap="on"), HEAD_KEEPS),
        "Always ahead, if that cost no acceptance": (replace(pool, overlap="on"), 1.0),
        "Up to depth 8": (replace(pool, depth=8), HEAD_KEEPS),
        "Stock itself, at depth 7": (replace(stock, depth=7), HEAD_KEEPS),
    }

    def rate(target, layout):
        return simulate(Scenario(profile_of(*target), layout, workload))[0].tokens_per_s

    print_header("Pool, with one drafter", "8B", "32B", "70B")
    for name, (layout, kept) in rows.items():
        with patch.object(speculation, "HEAD_KEEPS", kept), patch.object(modelled_drafter, "HEAD_KEEPS", kept):
            print_row(name, *(f"{rate(each, layout) / rate(each, stock):.2f}x" for each in TARGETS))


def totals(url):
    status = requests.get(f"{url}/nebula/status", timeout=60).json()
    rounds = {name: status["scheduler"][name] for name in ("rounds", "plain_steps", "accepted")}
    return Counter(rounds | status["overlap"] | status["features"] | {"moves": status["kv"]["migrations"]})


def rise_over(url, prompts, new_tokens):
    before = totals(url)
    for prompt in prompts:
        body = {"input_ids": prompt, "sampling_params": {"temperature": 0, "max_new_tokens": new_tokens}}
        requests.post(f"{url}/generate", json=body, timeout=600).raise_for_status()
    return totals(url) - before


def print_measured(head, names):
    tokenizer, logs = AutoTokenizer.from_pretrained(smol("135M")), Path(tempfile.mkdtemp(prefix="nebula-benchmark-"))
    chats = [[{"role": "user", "content": each.text}] for each in TRAFFIC.records[:12]]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    common = ["--model-path", smol("135M"), "--speculative-draft-model-path", head, "--spec-mode", "nebula"]
    common += [
        "--speculative-num-steps",
        DEPTH,
        "--speculative-eagle-topk",
        1,
        "--speculative-num-draft-tokens",
        DEPTH + 1,
    ]
    pool = ["--nebula-draft-placement", "pool", "--nebula-depth", "fixed", "--nebula-overlap"]
    moves = ["--nebula-kv-restore", "full", "--nebula-lease-rounds", 8]
    servers = dict(zip(SERVERS, ([], [*pool, "off"], [*pool, "off", *moves], [*pool, "on"]), strict=True))
    print(f"Measured. The logs are in {logs}.")
    print_header("Server", "Drafts", "Of them ahead", "Proposals that pass, for each draft")
    for name in names:
        with launched(list(map(str, common + servers[name])), logs / f"{name}.log") as url:
            for label in (name, "pool, warm prompts")[: 1 + (name == "pool")]:
                rise = rise_over(url, prompts, 64)
                drafts = rise["rounds"] - rise["plain_steps"]
                print_row(label, drafts, f"{rise['reused'] / drafts:.0%}", f"{rise['accepted'] / drafts:.3f}")
            if name == "ahead":
                print_reads(url)


def print_reads(url):
    print_header("Hidden states of", "Bytes", "Time to read them, ms")
    for name, prompt, new_tokens in (("A round", [100], 64), ("A prompt of 2,000 tokens", list(range(100, 2100)), 3)):
        rise = rise_over(url, [prompt], new_tokens)
        count = rise["rounds"] if len(prompt) == 1 else 1
        print_row(name, f"{rise['read_bytes'] / count:,.0f}", f"{1e3 * rise['read_seconds'] / count:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["simulated", "measured"])
    parser.add_argument("--head", help="for `measured`")
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=SERVERS)
    args = parser.parse_args()
    if args.table == "simulated":
        print_simulated()
        print_remedies()
    else:
        print_measured(args.head or parser.error("`measured` needs --head"), args.servers)
