"""Print what a model's pass costs on our CPU platform, in one process. It needs an idle machine.

    python benchmark/cpu_pass.py [--model PATH] [--rows 1 5 16] [--context 100]

Each pass has consecutive tokens of one request. "SGLang's layers" is the path of a model that cannot be fused, which a
forward hook forces here. Both paths have the same matrix products, which are also timed alone.
"""

import argparse
import statistics
import time

import torch
from published import smol
from tables import print_header, print_row

from sglang_nebula.compat.cpu.linear import PackedWeight
from sglang_nebula.compat.cpu.program import Program
from sglang_nebula.compat.loading import load_runner
from sglang_nebula.compat.model import SrtModel
from sglang_nebula.policy.worker.slots import Row
from sglang_nebula.worker.model import Segments


def median_ms(calls, repeats):
    """The calls take turns, so that a drift of the machine reaches them all."""
    times = [[] for _ in calls]
    for _ in range(repeats + 1):
        for call, own in zip(calls, times, strict=True):
            began = time.perf_counter()
            call()
            own.append(time.perf_counter() - began)
    return [1e3 * statistics.median(own[1:]) for own in times]


def products_of(model, rows):
    methods = [getattr(layer, "quant_method", None) for layer in (*model.model.layers.modules(), model.lm_head)]
    weights = [each for each in methods if isinstance(each, PackedWeight)]
    widest = max(max(each.shape) for each in weights) + 64
    x, out = torch.randn(rows, widest), torch.empty(rows, widest)
    return Program(each.launch(x, out, None) for each in weights)


def print_pass(runner, rows, context, repeats):
    model, segments = SrtModel(runner, 1), Segments([1], [context], [rows], torch.arange(rows))
    products = products_of(runner.model, rows)

    def unfused():
        with runner.model.model.norm.register_forward_hook(lambda *_: None):
            model.decode(segments)

    alone, *passes = median_ms([lambda: products.run(rows), unfused, lambda: model.decode(segments)], repeats)
    print_row(rows, f"{alone:.1f}", *(f"{each:.1f} ({1 - alone / each:.0%})" for each in passes))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="default: SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 5, 9, 16])
    parser.add_argument("--context", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=15)
    args, threads = parser.parse_args(), torch.get_num_threads()
    length = args.context + max(args.rows)
    flags = {"model_path": args.model or smol("135M"), "device": "cpu", "mem_fraction_static": 0.99}
    sizes = {"max_total_tokens": 2 * length + 512, "max_running_requests": max(args.rows)}
    runner = load_runner(flags | sizes | {"log_level": "error"})
    torch.set_num_threads(threads)
    model = SrtModel(runner, 1)
    model.map_slots([Row(1, list(range(1, length + 1)))])
    model.extend(Segments([1], [0], [args.context], torch.arange(args.context)))
    print(f"Measured on {threads} threads, in ms. In brackets is the share outside the matrix products.")
    print_header("Rows", "Matrix products", "SGLang's layers", "One program")
    for rows in args.rows:
        print_pass(runner, rows, args.context, args.repeats)


if __name__ == "__main__":
    main()
