"""How often a server's proposals pass: the chance for each, given that those before it did."""

import json
import os
import urllib.error
import urllib.request
from bisect import bisect_left
from typing import Any, NamedTuple

from sglang_nebula.policy.worker.plans import tokens_per_round
from sglang_nebula.tools.sweep.errors import SweepError

_STEPS = 10_000


class Verdicts(NamedTuple):
    accepted: int
    rejected: int

    def since(self, before: "Verdicts") -> "Verdicts":
        return Verdicts(self.accepted - before.accepted, self.rejected - before.rejected)

    @property
    def acceptance(self) -> float | None:
        return self.accepted / sum(self) if sum(self) > 0 else None


def read_verdicts(url: str) -> Verdicts | None:
    """Only our servers count them."""
    try:
        totals = _get(f"{url}/nebula/status")["scheduler"]
        return Verdicts(totals["accepted"], totals["rejected"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def acceptance_of(verdicts: Verdicts | None, tokens: float | None, server_info: dict[str, Any]) -> float | None:
    """Where they are not counted, or are a tree's: that of a chain as deep, which yields as many `tokens` a round."""
    is_tree = (server_info.get("speculative_eagle_topk") or 1) > 1
    if verdicts and not is_tree:
        return verdicts.acceptance
    depth = (
        server_info.get("speculative_num_steps")
        if is_tree
        else (server_info.get("speculative_num_draft_tokens") or 1) - 1
    )
    if not (tokens and depth):
        return None
    return bisect_left(range(_STEPS), tokens, key=lambda step: tokens_per_round(step / _STEPS, depth)) / _STEPS


def acceptance_so_far(url: str) -> float:
    """Of all that a running server has served."""
    try:
        info = _get(f"{url}/server_info")
        lengths = [length for each in info["internal_states"] if (length := each.get("avg_spec_accept_length"))]
    except (OSError, ValueError, KeyError, TypeError) as error:
        hint = "; set OPENAI_API_KEY" if isinstance(error, urllib.error.HTTPError) and error.code in (401, 403) else ""
        raise SweepError(f"cannot read {url}/server_info: {error}{hint}") from error
    acceptance = acceptance_of(read_verdicts(url), sum(lengths) / len(lengths) if lengths else None, info)
    if acceptance is None:
        raise SweepError(f"{url} has not speculated yet: add --dataset, or let it serve some traffic first")
    return acceptance


def _get(url: str) -> Any:
    headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get("OPENAI_API_KEY")) else {}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, headers=headers), timeout=60) as reply:
        return json.load(reply)
