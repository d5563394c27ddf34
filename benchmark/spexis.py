"""Print the simulated tables of docs/results.md on speculation inside a pipeline.

    python benchmark/spexis.py [equations] [breakdown] [tensor] [admission]

The costs are estimates for Llama-3.3-70B, from its shape and data sheets.
"""

from dataclasses import replace
from statistics import fmean

from tables import print_chosen, print_header, print_row

from sglang_nebula.core.pipeline.steady import effective_batch
from sglang_nebula.profiles.estimate import DATA_SHEETS, DataSheet, Shape, estimate_profile
from sglang_nebula.sim.scenario import Layout, Scenario, Workload
from sglang_nebula.sim.simulate import simulate

LLAMA_70B = Shape("Llama-3.3-70B", 80, 70_600_000_000, 141_200_000_000, 327_680)
LLAMA_1B = Shape("Llama-3.2-1B", 16, 1_240_000_000, 2_480_000_000, 32_768)  # a profile must have a draft
RTX_PRO_6000 = DataSheet("RTX PRO 6000", 96, 1792, 504, 64)
TWO_CARDS = estimate_profile(LLAMA_1B, LLAMA_70B, RTX_PRO_6000, depth=1, target_devices=2)
ACCURACY = 0.78
# More clients than the memory has room for.
CHAT = Workload(requests=3000, clients=400, prompt_tokens=300, new_tokens=250, length_spread=0.7, acceptance=ACCURACY)
SEEDS = range(3)


def steady_batch(stages, accuracy, share, requests=128, new_tokens=1000):
    """The simulated effective batch, and the paper's for the accuracy of the guesses that were kept."""
    layout = Layout(policy="spexis", pp_size=stages, drop_share=share, kv_tokens=1 << 30)
    workload = Workload(requests=requests, new_tokens=new_tokens, acceptance=accuracy)
    pipeline = simulate(Scenario(TWO_CARDS, layout, workload))[0].pipeline
    kept_accuracy = pipeline.acceptance if share else accuracy
    return pipeline.effective_batch, effective_batch(requests, stages, kept_accuracy, share)


def print_equations():
    accuracies, worst = (0.3, 0.5, 0.65, ACCURACY, 0.9), 0.0
    print_header("Stages", "Drop share", *(f"Accuracy {each}" for each in accuracies))
    for stages in (2, 4):
        for share in (0.0, 0.15, 0.3):
            pairs = [steady_batch(stages, accuracy, share) for accuracy in accuracies]
            worst = max(worst, *(abs(simulated / expected - 1) for simulated, expected in pairs))
            print_row(stages, share, *(f"{simulated:.1f} / {expected:.1f}" for simulated, expected in pairs))
    print(f"\nThe largest difference is {worst:.1%}.")


def under_limit(layout, workload=CHAT):
    """Tokens a second and recomputed tokens, as means over the seeds."""
    runs = [simulate(Scenario(TWO_CARDS, layout, replace(workload, seed=seed)))[0] for seed in SEEDS]
    return fmean(each.tokens_per_s for each in runs), fmean(each.pipeline.recomputed_tokens for each in runs)


def print_breakdown():
    steps = {
        "Plain pipeline": {"policy": "pipelined"},
        "+ speculation": {"policy": "spexis", "drop_share": 0.0},
        "+ selective": {"policy": "spexis"},
        "+ length-aware": {"policy": "spexis", "length_aware": "predictor"},
    }
    base = Layout(length_aware="off", schedule_conservativeness=0.0)
    limits = (20_000, 40_000, Scenario(TWO_CARDS, base, CHAT).split.kv_tokens(TWO_CARDS))
    print_header("KV tokens", *steps)
    for kv_tokens in limits:
        plain, *rates = (under_limit(replace(base, kv_tokens=kv_tokens, **step))[0] for step in steps.values())
        print_row(f"{kv_tokens:,}", f"{plain:,.0f}", *(f"{rate / plain - 1:+.1%}" for rate in rates))


def print_tensor():
    print_header("8 GPUs", "TP 8", "PP 2 x TP 4", "Spexis 2 x TP 4", "Spexis / TP")
    workload = Workload(requests=64, prompt_tokens=300, new_tokens=1000, acceptance=ACCURACY)
    for gpu, interconnect in [(DATA_SHEETS["h100"], "nvlink"), (RTX_PRO_6000, "pcie")]:
        profile = estimate_profile(LLAMA_1B, LLAMA_70B, gpu, depth=1, target_devices=4)
        layouts = [
            Layout(policy=policy, pp_size=stages, tp_size=8 // stages, interconnect=interconnect)
            for policy, stages in [("pipelined", 1), ("pipelined", 2), ("spexis", 2)]
        ]
        rates = [simulate(Scenario(profile, layout, workload))[0].rounds_per_s for layout in layouts]
        print_row(f"{gpu.name}, {interconnect}", *(f"{rate:,.0f}" for rate in rates), f"{rates[2] / rates[0]:.2f}x")


def print_admission():
    print_header("Lengths", "`--schedule-conservativeness`", "Off", "Observed lengths", "Predictor")
    for name, workload in [("Spread", CHAT), ("As asked for", replace(CHAT, length_spread=0.0))]:
        for conservativeness in (0.0, 1.0):
            base = Layout(policy="spexis", kv_tokens=40_000, schedule_conservativeness=conservativeness)
            runs = [
                under_limit(replace(base, length_aware=each), workload) for each in ("off", "observed", "predictor")
            ]
            print_row(name, f"{conservativeness:g}", *(f"{rate:,.0f}; {tokens:,.0f}" for rate, tokens in runs))


if __name__ == "__main__":
    tables = {
        "equations": print_equations,
        "breakdown": print_breakdown,
        "tensor": print_tensor,
        "admission": print_admission,
    }
    print_chosen(tables, __doc__)
