"""Print what sampling costs for one batch. It needs no model, and uses a GPU if there is one.

    python benchmark/sampling.py [penalties] [filters] [greedy]

Times are medians: of CPU time on one thread, or on a GPU of the time until the device is idle.
"""

import random
import statistics
import time

import torch
from tables import print_chosen, print_header, print_row

from sgl_kernel_nebula.sampling import sample_and_accept
from sglang_nebula.protocol.sampling import Sampling
from sglang_nebula.sampling.rows import SamplingRows

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SMALL_VOCAB, VOCAB = 512, 49_152  # with the small one, the host's work is nearly all there is
PENALTIES = Sampling(frequency_penalty=0.5, presence_penalty=0.5, repetition_penalty=1.1)


def median_ms(work, before=lambda: None, calls=1):
    clock = time.perf_counter if DEVICE.type == "cuda" else time.process_time
    wait = torch.cuda.synchronize if DEVICE.type == "cuda" else lambda: None
    times = []
    for _ in range(15):
        before()
        wait()
        start = clock()
        for _ in range(calls):
            work()
        wait()
        times.append((clock() - start) * 1e3 / calls)
    return statistics.median(times)


class Batch:
    def __init__(self, params, vocab, size=64, width=1, output_length=0):
        self.rows, self.params, self.positions = list(range(size)), [params] * size, [output_length] * size
        self.outputs = [random.choices(range(vocab), k=output_length) for _ in self.rows]
        self.state = SamplingRows(1024, vocab, DEVICE)
        self.fresh_logits = torch.randn(size, width, vocab, device=DEVICE) * 3
        self.logits = self.fresh_logits.clone()
        self.proposals = torch.randint(vocab, (size, width - 1), device=DEVICE)
        self.assign()

    def assign(self):
        self.state.assign(self.rows, self.params, self.outputs)

    def prepare(self):
        return self.state.sampler(self.rows, self.positions)

    def step(self):
        sampler = self.prepare()
        sampler.commit(sampler.sample(self.logits, self.proposals))

    def step_ms(self):
        return median_ms(self.step, before=lambda: self.logits.copy_(self.fresh_logits))


def print_penalties():
    print_header("64 requests with penalties", "Output tokens", "Make the sampler, ms", "Whole step, ms")
    for vocab in (SMALL_VOCAB, VOCAB):
        for length in (200, 2000):
            batch = Batch(PENALTIES, vocab, output_length=length)
            times = median_ms(batch.prepare), batch.step_ms()
            print_row(f"Vocabulary of {vocab:,}", f"{length:,}", *(f"{each:.2f}" for each in times))


def print_filters():
    print_header("64 requests at temperature 1", *(f"Step at {vocab:,}, ms" for vocab in (SMALL_VOCAB, VOCAB)))
    cases = {"No filter": {}, "Top-p 0.9": {"top_p": 0.9}, "Top-k 50": {"top_k": 50}, "Min-p 0.05": {"min_p": 0.05}}
    for name, options in cases.items():
        batches = [Batch(Sampling(temperature=1.0, **options), vocab) for vocab in (SMALL_VOCAB, VOCAB)]
        print_row(name, *(f"{batch.step_ms():.2f}" for batch in batches))


def print_greedy():
    print_header("128 greedy requests, vocabulary of 16", "µs")
    batch = Batch(Sampling(), 16, size=128)
    cases = {
        "The argmax alone": lambda: sample_and_accept(batch.logits, batch.proposals, None),
        "Whole step": batch.step,
        "Assign them all": batch.assign,
    }
    for name, work in cases.items():
        print_row(name, f"{median_ms(work, calls=200) * 1e3:.1f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_chosen({"penalties": print_penalties, "filters": print_filters, "greedy": print_greedy}, __doc__)
