"""Print the tables of benchmark/papers.md and README.md on speculation inside a pipeline.

    python benchmark/spexis.py [equations] [breakdown] [tensor] [admission]

They are simulated, on costs that are estimated from the models' shapes and from data sheets.
"""

from dataclasses import replace
from functools import cache
from itertools import product
from statistics import fmean

from tables import print_chosen, print_header, print_row

from sglang_nebula.policy.steady import effective_batch
from sglang_nebula.profiles.estimate import Shape, estimate_profile
from sglang_nebula.profiles.format import Architecture
from sglang_nebula.profiles.hardware import DATA_SHEETS, DataSheet
from sglang_nebula.tools.sim.scenario import Layout, Scenario
from sglang_nebula.tools.sim.simulate import simulate
from sglang_nebula.tools.sim.workload import Workload

LLAMA_70B = Shape(
    "Llama-3.3-70B", 141_200_000_000, 327_680, Architecture(layers=80, hidden=8192, parameters=70_600_000_000)
)
LLAMA_1B = Shape(
    "Llama-3.2-1B", 2_480_000_000, 32_768, Architecture(layers=16, hidden=2048, parameters=1_240_000_000)
)  # a profile must have a draft
QWEN_32B = Shape("Qwen3-32B", 65_600_000_000, 262_144, Architecture(layers=64, hidden=5120, parameters=32_800_000_000))
RTX_PRO_6000 = DataSheet("RTX PRO 6000", 96, 1792, 504, 64)
TWO_CARDS = estimate_profile(LLAMA_1B, LLAMA_70B, RTX_PRO_6000, depth=1, target_devices=2)
ACCURACY = 0.78
# More clients than the memory has room for.
CHAT = Workload(requests=1500, clients=400, prompt_tokens=300, new_tokens=250, length_spread=0.7, acceptance=ACCURACY)
SEEDS = range(3)
LONG = {"new_tokens": 2000, "requests": 200, "clients": 100}


def steady_batch(stages, accuracy, share, count=128, new_tokens=1000):
    """The simulated effective batch, and Spexis's formula's for the accuracy of the guesses that were kept."""
    layout = Layout(policy="spexis", pp_size=stages, drop_share=share, kv_tokens=1 << 30)
    workload = Workload(requests=count, new_tokens=new_tokens, acceptance=accuracy)
    pipeline = simulate(Scenario(TWO_CARDS, layout, workload))[0].pipeline
    kept_accuracy = pipeline.acceptance if share else accuracy
    return pipeline.effective_batch, effective_batch(count, stages, kept_accuracy, share)


def print_equations():
    accuracies, worst = (0.3, 0.5, 0.65, ACCURACY, 0.9), 0.0
    print_header("Stages", "Drop share", *(f"Accuracy {each}" for each in accuracies))
    for stages in (2, 4):
        for share in (0.0, 0.15, 0.3):
            pairs = [steady_batch(stages, accuracy, share) for accuracy in accuracies]
            worst = max(worst, *(abs(simulated / expected - 1) for simulated, expected in pairs))
            print_row(stages, share, *(f"{simulated:.1f} / {expected:.1f}" for simulated, expected in pairs))
    print(f"\nThe largest difference is {worst:.1%}.")


@cache
def under_limit(layout, workload=CHAT):
    """Tokens a second and recomputed tokens, as means over the seeds."""
    runs = [simulate(Scenario(TWO_CARDS, layout, replace(workload, seed=seed)))[0] for seed in SEEDS]
    return fmean(each.tokens_per_s for each in runs), fmean(each.pipeline.recomputed_tokens for each in runs)


def print_breakdown():
    steps = {
        "Plain pipeline, tokens/s": {"policy": "pipelined"},
        "+ speculation": {"policy": "spexis", "drop_share": 0.0},
        "+ selective": {"policy": "spexis"},
        "+ length-aware": {"policy": "spexis", "length_aware": "predictor"},
    }
    print_header("KV tokens", *steps)
    for kv_tokens in (20_000, 40_000, Scenario(TWO_CARDS, Layout(), CHAT).split.kv_tokens(TWO_CARDS)):
        base = Layout(length_aware="off", kv_tokens=kv_tokens)
        plain, *rates = (under_limit(replace(base, **step))[0] for step in steps.values())
        print_row(f"{kv_tokens:,}", f"{plain:,.0f}", *(f"{rate / plain - 1:+.1%}" for rate in rates))


def print_tensor():
    print_header("8 GPUs", "Model", "TP 8", "PP 2 x TP 4", "Spexis 2 x TP 4", "Spexis / TP")
    workload = Workload(requests=64, prompt_tokens=300, new_tokens=1000, acceptance=ACCURACY)
    for (gpu, link), model in product([(DATA_SHEETS["h100"], "nvlink"), (RTX_PRO_6000, "pcie")], [LLAMA_70B, QWEN_32B]):
        profile = estimate_profile(LLAMA_1B, model, gpu, depth=1, target_devices=4)
        layouts = [
            Layout(policy=policy, pp_size=stages, tp_size=8 // stages, interconnect=link)
            for policy, stages in [("pipelined", 1), ("pipelined", 2), ("spexis", 2)]
        ]
        rates = [simulate(Scenario(profile, layout, workload))[0].rounds_per_s for layout in layouts]
        print_row(
            f"{gpu.name}, {link}", model.model, *(f"{rate:,.0f}" for rate in rates), f"{rates[2] / rates[0]:.2f}x"
        )


def print_admission():
    rules = {
        "SGLang's reserve": {"length_aware": "off"},
        "No rule": {"length_aware": "off", "reserve_tokens": 1},
        "Observed lengths": {"length_aware": "observed"},
        "Predictor": {"length_aware": "predictor"},
    }
    exact = replace(CHAT, length_spread=0.0)
    loads = {"Spread": CHAT, "As asked for": exact, "2,000 tokens, as asked for": replace(exact, **LONG)}
    print_header("Lengths", *rules)
    for lengths, workload in loads.items():
        runs = [under_limit(Layout(policy="spexis", kv_tokens=40_000, **each), workload) for each in rules.values()]
        print_row(lengths, *(f"{rate:,.0f}; {tokens:,.0f}" for rate, tokens in runs))


if __name__ == "__main__":
    tables = {
        "equations": print_equations,
        "breakdown": print_breakdown,
        "tensor": print_tensor,
        "admission": print_admission,
    }
    print_chosen(tables, __doc__)
