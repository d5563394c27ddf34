"""The streaming clients of gpu.py, spread over several processes so that they are not what limits the rate."""

import asyncio
import math
import multiprocessing
import os
import time
from collections import Counter
from dataclasses import dataclass
from random import Random

import aiohttp
import msgspec
from black_box import TIMEOUT_S, BenchmarkError, greedy
from checkpoints import continuation, cycle_tokens

_CLIENTS_PER_PROCESS = 16


class _Usage(msgspec.Struct):
    completion_tokens: int
    spec_verify_ct: int = 0
    spec_num_proposed_drafts: int = 0
    spec_num_correct_drafts: int = 0


class _Chunk(msgspec.Struct):
    """A chunk repeats the whole output so far, so that is decoded only for the last."""

    meta_info: _Usage
    output_ids: msgspec.Raw


@dataclass(frozen=True)
class Load:
    vocab: int
    prompt_tokens: int
    new_tokens: int
    temperature: float

    def run(self, url, clients, warm_up_s, window_s):
        """Return totals over all clients. Times and tokens are those of the window, and the rest of whole replies."""
        processes = min(math.ceil(clients / _CLIENTS_PER_PROCESS), max(len(os.sched_getaffinity(0)) // 2, 1))
        continuation(self.vocab, cycle_tokens(self.vocab)[0], 1)  # each process inherits the table that this caches
        with multiprocessing.get_context("fork").Pool(processes) as pool:
            start = time.monotonic() + warm_up_s
            shares = [
                (url, clients, range(first, clients, processes), start, start + window_s) for first in range(processes)
            ]
            return sum(pool.starmap(self._run_share, shares), Counter())

    def _run_share(self, url, clients, numbers, start, end):
        async def run():
            connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_read=TIMEOUT_S)
            async with aiohttp.ClientSession(
                url, connector=connector, timeout=timeout, read_bufsize=1 << 20
            ) as session:
                await asyncio.gather(*(client(session, number) for number in numbers))

        async def client(session, number):
            rng = Random(f"{clients} {number}")
            # The first replies differ in length, which spreads the clients' later prefills evenly in time.
            new_tokens = math.ceil(self.new_tokens * (number + 1) / clients)
            while time.monotonic() < end:
                prompt = rng.choices(cycle_tokens(self.vocab), k=self.prompt_tokens)
                await self._stream(session, prompt, new_tokens, start, end, totals)
                new_tokens = self.new_tokens

        totals = Counter()
        try:
            asyncio.run(run())
        except (aiohttp.ClientError, TimeoutError) as error:
            # Some of aiohttp's errors cannot be sent to the parent process.
            raise BenchmarkError(f"a stream failed: {error!r}") from None
        return totals

    async def _stream(self, session, prompt, new_tokens, start, end, totals):
        body = greedy(prompt, new_tokens) | {"stream": True}
        body["sampling_params"]["temperature"] = self.temperature
        received, last_at = 0, time.monotonic()
        async with session.post("/generate", json=body, raise_for_status=True) as reply:
            async for line in reply.content:
                if not line.startswith(b"data: {"):
                    continue
                chunk, now = _decode(line), time.monotonic()
                added = chunk.meta_info.completion_tokens - received
                if start <= now < end:
                    totals["tokens"] += added
                    if received:
                        totals.update(later_tokens=added, later_s=now - last_at)
                    else:
                        totals.update(first_chunks=1, first_s=now - last_at)
                received, last_at = received + added, now
        if received != new_tokens:
            raise BenchmarkError(f"a stream ended after {received} of {new_tokens} tokens")

        totals["replies"] += 1
        if not self.temperature:
            expected = continuation(self.vocab, prompt[-1], new_tokens)
            totals["wrong_replies"] += msgspec.json.decode(chunk.output_ids) != expected
        if (usage := chunk.meta_info).spec_verify_ct and last_at >= start:
            # The first token comes from the prefill, not from a round.
            totals.update(rounds=usage.spec_verify_ct, verified_tokens=received - 1)
            totals.update(proposed=usage.spec_num_proposed_drafts, accepted=usage.spec_num_correct_drafts)


def _decode(line):
    try:
        return msgspec.json.decode(line.removeprefix(b"data: "), type=_Chunk)
    except msgspec.DecodeError:
        raise BenchmarkError(f"a stream failed: {line.decode().strip()}") from None
