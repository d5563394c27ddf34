"""Check the kernels and the DMA worker on a real GPU, and measure what moving KV costs.

    python benchmark/gpu_check.py

It needs only torch and triton, and no installation. KV has Qwen3-8B's shape. This process writes it back to a
shared arena, and a second process restores it into other slots of its own pool.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

sys.path[:0] = [str(Path(__file__).resolve().parents[1] / name) for name in ("python", "sgl-kernel-nebula")]

from sgl_kernel_nebula import kv_copy, sampling
from sglang_nebula.kv.arena import HostArena, create_arena
from sglang_nebula.kv.dma import DmaWorker
from sglang_nebula.kv.records import PoolRecords, Records, Rows
from sglang_nebula.kv.streams import current_stream

PLANES, HEADS, HEAD_DIM = 2 * 36, 8, 128
TOKEN_BYTES = PLANES * HEADS * HEAD_DIM * 2
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2)


def check(name: str, passed: bool) -> None:
    print(f"{'ok' if passed else 'FAILED':8}{name}", flush=True)
    if not passed:
        sys.exit(1)


def random_bytes(shape: tuple[int, ...], device: torch.device, seed: int) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randint(256, shape, dtype=torch.uint8, device=device, generator=generator)


def check_kernels(device: torch.device) -> None:
    for dtype in DTYPES:
        agree = True
        for heads, head_dim, tokens in [(8, 128, 227), (3, 64, 5), (1, 7, 33), (2, 64, 0)]:
            shape, results = (256, heads, head_dim * dtype.itemsize), []
            slots = torch.randperm(256, device=device)
            for copy in (kv_copy.copy_kv_triton, kv_copy.copy_kv_torch):
                planes = kv_copy.KVPlanes([random_bytes(shape, device, seed).view(dtype) for seed in range(6)])
                staging = random_bytes((tokens, *planes.token_shape), device, seed=9)
                copy(planes, slots[:tokens], staging, gather=True)
                copy(planes, slots[256 - tokens :], staging, gather=False)
                results.append(torch.cat([staging.flatten(), *(rows.flatten() for rows in planes.rows)]))
            agree &= torch.equal(*results)
        check(f"gather and scatter equal their twins for {dtype}", agree)

    torch.manual_seed(0)
    logits = torch.randn(32, 5, 151_936, device=device) * 4
    keys = torch.tensor([[sampling.noise_key(row, at) for at in range(5)] for row in range(32)], device=device)
    temperatures = torch.linspace(0, 2, 32, device=device)
    for noise in (None, sampling.Noise(temperatures, keys, torch.zeros(32, 5, device=device))):
        proposals = sampling.sample_torch(logits, keys[:, :4], noise)[:, :4].contiguous()
        proposals[::3, 2] = sampling.NO_PROPOSAL
        verdicts = [sample(logits, proposals, noise) for sample in (sampling.sample_triton, sampling.sample_torch)]
        check(f"{'noisy' if noise else 'greedy'} sampling equals its twin", torch.equal(*verdicts))


class Device:
    """A pool, its DMA worker and its mapping of the arena."""

    def __init__(self, device: torch.device, descriptor: int, tokens: int, seed: int) -> None:
        shape = (tokens, HEADS, HEAD_DIM * 2)
        self.planes = kv_copy.KVPlanes([random_bytes(shape, device, seed + plane) for plane in range(PLANES)])
        self.arena = HostArena(descriptor, 2 * tokens, TOKEN_BYTES, device)
        self.dma = DmaWorker(PoolRecords(Records([Rows(self.planes)])), self.arena)
        self.stream = current_stream(device)
        self.stream.record().synchronize()
        self.slots = torch.tensor(random.Random(seed).sample(range(tokens), tokens), device=device)
        self.layouts = {
            "contiguous": list(range(1, tokens + 1)),
            "scattered": random.Random(0).sample(range(tokens + 1, 2 * tokens + 1), tokens),
        }

    def write_back(self, pages: list[int]) -> None:
        self.dma.write_back(self.slots, pages, self.stream).result()

    def restore(self, pages: list[int]) -> None:
        self.dma.restore(pages, self.slots, self.stream).result()

    def close(self) -> None:
        self.dma.close()
        self.arena.close()


def check_restore(device: torch.device, descriptor: int, tokens: int) -> None:
    """In the second process, which makes the first one's KV again from its seed."""
    source, destination = (Device(device, descriptor, tokens, seed) for seed in (0, 1000))
    for name, pages in destination.layouts.items():
        for rows in destination.planes.rows:
            rows.zero_()
        destination.stream.record().synchronize()
        destination.restore(pages)
        pairs = zip(source.planes.rows, destination.planes.rows, strict=True)
        intact = all(torch.equal(old[source.slots], new[destination.slots]) for old, new in pairs)
        check(f"KV crosses processes intact through {name} pages", intact)
    source.close()
    destination.close()


def median_seconds(run: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])


def seconds_during(background: Callable[[], object], run: Callable[[], object], repeats: int) -> float:
    stop = threading.Event()

    def keep_moving() -> None:
        while not stop.is_set():
            background()

    thread = threading.Thread(target=keep_moving)
    thread.start()
    try:
        return median_seconds(run, repeats)
    finally:
        stop.set()
        thread.join()


def measure(local: Device, device: torch.device, tokens: int, repeats: int) -> None:
    on_gpu = device.type == "cuda"
    dense = torch.empty(tokens * TOKEN_BYTES, dtype=torch.uint8, device=device)
    pinned = torch.empty(len(dense), dtype=torch.uint8, pin_memory=on_gpu)
    width, dtype = (4096, torch.float16) if on_gpu else (256, torch.float32)
    weights = [torch.randn(width, width, dtype=dtype, device=device) / width**0.5 for _ in range(64)]

    def forward() -> None:
        """Like a verification of 32 requests: 160 rows through the weights, then a small read-back."""
        hidden = torch.ones(160, width, dtype=dtype, device=device)
        for weight in weights * 4:
            hidden = hidden @ weight
        hidden.argmax(-1).tolist()

    def plain_copy(to: torch.Tensor, source: torch.Tensor) -> None:
        to.copy_(source, non_blocking=True)
        local.stream.record().synchronize()

    alone_s = median_seconds(forward, repeats)
    name = torch.cuda.get_device_name(device) if on_gpu else "a CPU"
    print(f"\nMeasured on {name}: {len(dense) >> 20} MiB a transfer; compute alone takes {alone_s * 1e3:.1f} ms")
    print(f"{'Transfer':26}{'GB/s':>8}{'Plain copy':>12}{'Compute slowdown':>18}")
    for direction, move, ends in [
        ("restore", local.restore, (dense, pinned)),
        ("write-back", local.write_back, (pinned, dense)),
    ]:
        plain = len(dense) / median_seconds(partial(plain_copy, *ends), repeats) / 1e9
        for layout, pages in local.layouts.items():
            rate = len(dense) / median_seconds(partial(move, pages), repeats) / 1e9
            slowdown = seconds_during(partial(move, pages), forward, repeats) / alone_s - 1
            print(f"{f'{direction}, {layout}':26}{rate:8.1f}{plain:12.1f}{slowdown:18.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", help="cpu tries the script without its kernel checks")
    parser.add_argument("--tokens", type=int, default=4096, help="in each transfer")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--restore-from", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    device = torch.device(args.device)
    if device.type == "cuda":
        if not torch.cuda.is_available():
            sys.exit("No CUDA device is visible.")
        device = torch.device("cuda", device.index or 0)
        torch.cuda.set_device(device)
    if args.restore_from is not None:
        check_restore(device, args.restore_from, args.tokens)
        return

    # As in a worker.
    sys.setswitchinterval(0.0005)
    if device.type == "cuda":
        check_kernels(device)
    descriptor = create_arena("check", 2 * args.tokens, TOKEN_BYTES)
    local = Device(device, descriptor, args.tokens, seed=0)
    for pages in local.layouts.values():
        local.write_back(pages)
    command = [sys.executable, __file__, *sys.argv[1:], "--restore-from", str(descriptor)]
    if subprocess.run(command, pass_fds=[descriptor], check=False).returncode:
        sys.exit(1)
    measure(local, device, args.tokens, args.repeats)
    local.close()
    os.close(descriptor)
    print("\nAll checks passed.")


if __name__ == "__main__":
    main()
