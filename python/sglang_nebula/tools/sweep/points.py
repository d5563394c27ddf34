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

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sglang_nebula.tools.dataset.records import Record
from sglang_nebula.tools.sweep.acceptance import acceptance_of, read_verdicts
from sglang_nebula.tools.sweep.errors import SweepError
from sglang_nebula.tools.sweep.servers import last_line

DEFAULT_NEW_TOKENS = 128
RECORDS, TOKENS_A_ROUND = "records.json", "tokens_a_round.json"  # in the benchmark's folder
# The benchmark may be told to pass over long records, so it gets more than it needs.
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
    # Of a server that speculated.
    tokens_per_round: float | None = None  # plain steps included
    acceptance: float | None = None


@dataclass(frozen=True, kw_only=True)
class Traffic:
    records: list[Record] | None = None  # None: random tokens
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
            flags = [*self._flags(level, Path(folder, RECORDS)), "--base-url", url, "--output-file", output]
            command = [
                sys.executable,
                "-m",
                "sglang_nebula.tools.sweep.compat",
                folder,
                *map(str, flags),
                *self.more_flags,
            ]
            before = read_verdicts(url)
            with log.open("w") as stream:
                if subprocess.run(command, stdout=stream, stderr=stream, check=False).returncode or not output.exists():
                    raise SweepError(f"the benchmark failed with: {last_line(log)} (see {log})")
            result, noted = json.loads(output.read_text()), Path(folder, TOKENS_A_ROUND)
            tokens_per_round = json.loads(noted.read_text()) if noted.exists() else None
        verdicts = before and (after := read_verdicts(url)) and after.since(before)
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
            tokens_per_round=tokens_per_round,
            acceptance=acceptance_of(verdicts, tokens_per_round, result.get("server_info") or {}),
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
        if self.records is None:
            lengths = ["--random-input-len", self.prompt_tokens, "--random-output-len", new_tokens]
            return [*flags, "--dataset-name", "random-ids", *lengths, "--random-range-ratio", 1, "--tokenize-prompt"]
        chosen = Random(self.seed).sample(self.records, min(_SPARE_PROMPTS * level.requests, len(self.records)))
        prompts.write_bytes(
            msgspec.json.encode([replace(each, is_raw=each.is_raw or not self.chat_template) for each in chosen])
        )
        return flags if self.new_tokens is None else [*flags, "--sharegpt-output-len", new_tokens]
