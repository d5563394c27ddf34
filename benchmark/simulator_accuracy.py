"""Compare the simulator with a real 1D+1T server on this machine.

    sglang-nebula profile --model-path TARGET --speculative-draft-model-path DRAFT --output profile.json
    python benchmark/simulator_accuracy.py profile.json

The simulator gets the profile, the server's limits and the workload, which includes the share of proposals that
the target accepted. It gets no timing from the server.
"""

import argparse
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests
from tables import print_header, print_row
from transformers import AutoTokenizer

from sglang_nebula.profiles.format import load_profile
from sglang_nebula.tools.prompts import read_exchanges
from sglang_nebula.tools.sim.scenario import Layout, Scenario, Workload
from sglang_nebula.tools.sim.simulate import simulate
from sglang_nebula.tools.sweep.servers import launched

NEW_TOKENS, PREFILL_CHUNK, BATCH = 48, 512, 16
CLIENTS_AND_REQUESTS = [(1, 3), (4, 8), (16, 32)]


def server_flags(profile, path):
    flags = {
        "spec-mode": "nebula",
        "model-path": profile.target.model,
        "speculative-draft-model-path": profile.draft.model,
        "speculative-num-steps": profile.depth,
        "nebula-profile": path,
        "nebula-draft-workers": 1,
        "nebula-target-workers": 1,
        "nebula-draft-batch": BATCH,
        "nebula-target-batch": BATCH,
        "chunked-prefill-size": PREFILL_CHUNK,
        "nebula-depth": "fixed",
    }
    words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    return [*words, "--disable-radix-cache"]


def measure(url, prompts, clients):
    """Tokens a second, and the workload as it turned out."""

    def generate(prompt):
        params = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
        reply = requests.post(f"{url}/generate", json={"text": prompt, "sampling_params": params}, timeout=3600)
        return reply.json()["meta_info"]

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        replies = list(threads.map(generate, prompts))
    rate = len(prompts) * NEW_TOKENS / (time.perf_counter() - began)
    return (
        rate,
        sum(each["prompt_tokens"] for each in replies) / len(replies),
        sum(each["spec_verify_ct"] for each in replies),
    )


def acceptance_for(rounds_a_request, depth):
    """The chance for each token at which a request is expected to take this many rounds."""

    def expected_rounds(chance):
        rounds = [0.0]  # by tokens still to come
        for left in range(1, NEW_TOKENS):
            proposed = min(depth, left - 1)
            odds = [chance**count * (1 - chance if count < proposed else 1) for count in range(proposed + 1)]
            rounds.append(1 + sum(odd * rounds[left - 1 - count] for count, odd in enumerate(odds)))
        return rounds[-1]

    return min((step / 200 for step in range(201)), key=lambda chance: abs(expected_rounds(chance) - rounds_a_request))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("profile")
    args = parser.parse_args()
    profile = load_profile(args.profile)
    tokenizer = AutoTokenizer.from_pretrained(profile.target.model)
    exchanges = read_exchanges(Path(__file__).with_name("prompts.jsonl"))
    questions = [[{"role": "user", "content": each.prompt}] for each in exchanges]
    prompts = tokenizer.apply_chat_template(questions, tokenize=False, add_generation_prompt=True)
    layout = Layout(draft_batch=BATCH, target_batch=BATCH, depth=profile.depth, prefill_chunk=PREFILL_CHUNK)

    log = Path(tempfile.mkdtemp(prefix="nebula-benchmark-"), "server.log")
    with launched(server_flags(profile, args.profile), log) as url:
        print(f"With the {profile.describe()}.")
        print_header("Clients", "Requests", "Acceptance", "Measured tokens/s", "Simulated", "Difference")
        for clients, count in CLIENTS_AND_REQUESTS:
            rate, prompt_tokens, rounds = measure(url, random.Random(clients).sample(prompts, count), clients)
            acceptance = acceptance_for(rounds / count, profile.depth)
            shape = {"prompt_tokens": round(prompt_tokens), "new_tokens": NEW_TOKENS, "acceptance": acceptance}
            workloads = [Workload(requests=count, clients=clients, seed=seed, **shape) for seed in range(10)]
            simulated = sum(simulate(Scenario(profile, layout, each))[0].tokens_per_s for each in workloads) / 10
            print_row(
                clients, count, f"{acceptance:.2f}", f"{rate:.1f}", f"{simulated:.1f}", f"{simulated / rate - 1:+.0%}"
            )


if __name__ == "__main__":
    main()
