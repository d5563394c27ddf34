"""One point of a sweep: SGLang's serving benchmark at one load, against one server."""

import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import NamedTuple

from msgspec import Struct

from sglang_nebula.tools.prompts import Exchange
from sglang_nebula.tools.sweep.errors import SweepError
from sglang_nebula.tools.sweep.servers import last_line

DEFAULT_NEW_TOKENS = 128
# SGLang passes over some records for their length, so it gets more than it needs.
_SPARE_PROMPTS = 4


class Level(NamedTuple):
    """A load: so many clients, or else Poisson arrivals at a rate."""

    requests: int
    clients: int | None = None
    rate: float | None = None

    def __str__(self) -> str:
        return f"{self.rate:g}/s" if self.clients is None else str(self.clients)


def default_requests(clients: int | None, rate: float | None) -> int:
    """Four from each client, or half a minute of arrivals."""
    return max(4 * clients if clients else math.ceil(30 * (rate or 0)), 16)


class Point(Struct, frozen=True, kw_only=True):
    server: str
    clients: int | None
    rate: float | None
    requests: int
    tokens_per_s: float  # of output
    requests_per_s: float
    mean_time_to_first_token_ms: float
    p99_time_to_first_token_ms: float
    mean_time_per_token_ms: float
    p99_time_per_token_ms: float
    mean_latency_ms: float


@dataclass(frozen=True, kw_only=True)
class Traffic:
    exchanges: list[Exchange] | None = None  # None: random tokens
    prompt_tokens: int = 128  # of random prompts
    new_tokens: int | None = None  # None: as many as each reply has
    chat_template: bool = True
    flush_cache: bool = True
    seed: int = 0
    more_flags: Sequence[str] = ()

    def measure(self, server: str, url: str, level: Level, log: Path) -> Point:
        with tempfile.TemporaryDirectory() as folder:
            # The benchmark's own result holds the server's flags, keys included, so it is not kept.
            output = Path(folder, "result")
            flags = [*self._flags(level, Path(folder, "prompts.json")), "--base-url", url, "--output-file", output]
            command = [sys.executable, "-m", "sglang.benchmark.serving", *map(str, flags), *self.more_flags]
            with log.open("w") as stream:
                if subprocess.run(command, stdout=stream, stderr=stream, check=False).returncode or not output.exists():
                    raise SweepError(f"the benchmark failed with: {last_line(log)} (see {log})")
            result = json.loads(output.read_text())
        # SGLang counts a refused stream as completed, with all of its tokens. It has no first token, though.
        if failed := level.requests - min(result["completed"], sum(map(bool, result["ttfts"]))):
            raise SweepError(
                f"{failed} of {level.requests} requests failed or were not sent (see {log}); to leave out a file's "
                "longest records, add --bench-args='--sharegpt-context-len TOKENS'"
            )
        return Point(
            server=server,
            **level._asdict(),
            tokens_per_s=result["output_throughput"],
            requests_per_s=result["request_throughput"],
            mean_time_to_first_token_ms=result["mean_ttft_ms"],
            p99_time_to_first_token_ms=result["p99_ttft_ms"],
            mean_time_per_token_ms=result["mean_tpot_ms"],
            p99_time_per_token_ms=result["p99_tpot_ms"],
            mean_latency_ms=result["mean_e2e_latency_ms"],
        )

    def _flags(self, level: Level, prompts: Path) -> list[object]:
        flags: list[object] = ["--backend", "sglang", "--num-prompts", level.requests, "--seed", self.seed]
        flags += ["--max-concurrency", level.clients] if level.clients else ["--request-rate", level.rate]
        flags += [
            "--ready-check-timeout-sec",
            10,
            "--disable-tqdm",
            "--output-details",
            *["--flush-cache"] * self.flush_cache,
        ]
        new_tokens = self.new_tokens or DEFAULT_NEW_TOKENS
        if self.exchanges is None:
            lengths = ["--random-input-len", self.prompt_tokens, "--random-output-len", new_tokens]
            return [*flags, "--dataset-name", "random-ids", *lengths, "--random-range-ratio", 1, "--tokenize-prompt"]
        count = min(_SPARE_PROMPTS * level.requests, len(self.exchanges))
        _write_sharegpt(Random(self.seed).sample(self.exchanges, count), prompts)
        flags += [
            "--dataset-name",
            "sharegpt",
            "--dataset-path",
            prompts,
            *["--apply-chat-template"] * self.chat_template,
        ]
        return flags if self.new_tokens is None else [*flags, "--sharegpt-output-len", new_tokens]


def _write_sharegpt(exchanges: list[Exchange], path: Path) -> None:
    """As SGLang reads it. It wants a reply even where it is told how many tokens to ask for."""
    records = [{"conversations": [{"value": prompt}, {"value": reply or ""}]} for prompt, reply in exchanges]
    path.write_text(json.dumps(records))
