"""Set estimates from data sheets beside published measurements of plain decoding. simulator.md has the sources.

python benchmark/estimates.py
"""

from pathlib import Path

from tables import print_header, print_row

from sglang_nebula.launch.shapes import read_shapes
from sglang_nebula.profiles.estimate import estimate_profile
from sglang_nebula.profiles.hardware import DATA_SHEETS, DataSheet
from sglang_nebula.protocol.stage import TARGET
from sglang_nebula.tools.sim.scenario import Layout, Scenario
from sglang_nebula.tools.sim.simulate import simulate
from sglang_nebula.tools.sim.workload import Workload

H100, A100, H20 = DATA_SHEETS["h100"], DATA_SHEETS["a100"], DataSheet("H20", 96, 4000, 148, 64)
ALONE = Workload(requests=1, prompt_tokens=128, new_tokens=512)
LONG = Workload(requests=1, prompt_tokens=1, new_tokens=2048)


def share_gpt(requests, rate=None):
    """The source gives the mean length of a reply. That of a prompt, and the spread, are assumed."""
    return Workload(requests=requests, rate=rate, prompt_tokens=220, new_tokens=194, length_spread=1.0)


# The source, the model, its GPUs, the load, and the published milliseconds per token, or tokens a second for a burst.
ROWS = [
    ("EAGLE-3", "llama-3-8b", 1, H100, ALONE, 1e3 / 158.34),
    ("SGLang", "llama-3-8b", 1, A100, share_gpt(1200, 4), 13.17),
    ("SGLang", "llama-3-8b", 1, A100, share_gpt(5000), 4281.51),
    ("SGLang", "llama-3-70b", 4, H100, share_gpt(1200, 4), 25.03),
    ("SGLang", "llama-3-70b", 4, H100, share_gpt(5000), 3856.01),
    ("NebulaSD", "qwen3-8b", 1, DATA_SHEETS["rtx4090"], Workload(requests=1), 22.8),
    ("Qwen3", "qwen3-8b", 1, H20, LONG, 1e3 / 81.73),
    ("Qwen3", "qwen3-32b", 1, H20, LONG, 1e3 / 20.72),
    ("Qwen3", "qwen3-30b-a3b", 1, H20, LONG, 1e3 / 137.18),
]


def estimate(model, ranks, gpu, workload):
    path = str(Path(__file__).with_name("configs") / model)
    flags = {"model_path": path, "speculative_draft_model_path": path, "dtype": "auto", "trust_remote_code": False}
    shape = read_shapes(flags)[TARGET]
    profile = estimate_profile(shape, shape, gpu, 1, ranks, ranks)
    return simulate(Scenario(profile, Layout(policy="plain", draft_workers=0, target_batch=1024), workload))[0]


if __name__ == "__main__":
    print_header("Source", "Model", "GPUs", "Load", "Published", "Estimated", "Error in speed")
    for source, model, ranks, gpu, workload, published in ROWS:
        summary = estimate(model, ranks, gpu, workload)
        if workload.requests > 1 and not workload.rate:
            load, speed = f"A burst of {workload.requests:,}", summary.tokens_per_s / published
            figures = (f"{each:,.0f} tokens/s" for each in (published, summary.tokens_per_s))
        else:
            load = f"{workload.rate} requests/s" if workload.rate else "1 request"
            speed = published / summary.time_per_token_ms
            figures = (f"{each:.1f} ms" for each in (published, summary.time_per_token_ms))
        print_row(source, model, f"{ranks} x {gpu.name}", load, *figures, f"{speed - 1:+.0%}")
