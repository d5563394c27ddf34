"""What `plan` has found, for people and in JSON."""

import math
from pathlib import Path
from typing import Any

import msgspec

from sglang_nebula.protocol.stage import DRAFT
from sglang_nebula.tools.cli.options import table
from sglang_nebula.tools.plan.candidates import KINDS, Kind
from sglang_nebula.tools.plan.commands import launch_command, pipeline_flags, server_command
from sglang_nebula.tools.plan.fleet import ONE_MACHINE
from sglang_nebula.tools.plan.parallel import Question
from sglang_nebula.tools.plan.search import Found
from sglang_nebula.tools.plan.splits import compare_splits
from sglang_nebula.tools.plan.trials import Trial
from sglang_nebula.tools.sim.scenario import Scenario

NAMES: dict[Kind, str] = {
    "plain": "Plain decoding",
    "colocated": "Stock speculation",
    "pipelined": "Plain pipeline",
    "auto": "Adaptive speculation",
    "pooled": "Pooled speculation",
    "spexis": "Speculating pipeline",
}
_BASELINES: tuple[Kind, ...] = ("plain", "colocated")
_LATENCIES = ("time_per_token_ms", "p99_time_per_token_ms", "time_to_first_token_ms", "p99_time_to_first_token_ms")


class Report:
    def __init__(
        self, question: Question, found: dict[Kind, Found], adapter: Path | None, knows_acceptance: bool
    ) -> None:
        self._question, self._found, self._adapter, self._knows_acceptance = question, found, adapter, knows_acceptance
        self._fleet, self._goal = question.space.fleet, question.goal
        self._best = {kind: best for kind in KINDS if (best := found[kind].best)}
        competing = [each for kind, each in self._best.items() if kind != "spexis" or adapter]
        self._ranked = sorted(competing, key=lambda each: -each.score)
        self.winner = self._ranked[0] if self._ranked else None

    @property
    def basis(self) -> str:
        workload = self._goal.workload
        return (
            f"Simulated on {self._fleet.describe()}, from the {self._fleet.profile.describe()}: "
            f"{workload.prompt_tokens:,}-token prompts, {workload.new_tokens:,} new tokens, "
            f"acceptance {workload.acceptance:.2f}."
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "method": "simulated",
            "profile": self._fleet.profile.describe(),
            "winner": self.winner and self.winner.candidate.kind,
            "acceptance": self._goal.workload.acceptance,
            **{kind: self._describe(self._best[kind]) if kind in self._best else None for kind in KINDS},
            "split": self._split(),
            "notes": self._notes(),
        }

    def as_text(self) -> str:
        sections = [f"{self._verdict()}\n{self.basis}"]
        if self.winner:
            rows = list(map(self._row, self._ranked))
            sections += [
                f"  {self._command(self.winner)}",
                table([list(rows[0]), *(list(row.values()) for row in rows)]),
            ]
        sections += [f"{NAMES[each.candidate.kind]}:\n  {self._command(each)}" for each in self._ranked[1:]]
        return "\n\n".join([*sections, "\n".join(self._notes())]).rstrip()

    def _verdict(self) -> str:
        goal, winner = self._goal, self.winner
        if winner is None:
            tried = [
                each.nearest
                for kind, each in self._found.items()
                if each.nearest and (kind != "spexis" or self._adapter)
            ]
            if not any(goal.limits) or not tried:
                return "No deployment keeps up with this load."
            nearest = min(tried, key=lambda each: max(goal.limits.shares(each.summary))).summary
            return (
                f"No deployment keeps to {goal.limits.describe()}. The nearest takes "
                f"{nearest.time_per_token_ms:,.1f} ms a token, with p99s of "
                f"{nearest.p99_time_per_token_ms:,.1f} ms a token and "
                f"{nearest.p99_time_to_first_token_ms:,.0f} ms to the first."
            )
        name, asked = NAMES[winner.candidate.kind], goal.workload.rate
        if not winner.keeps_up:
            return f"No deployment keeps up with {asked:,.3g} requests/s. {name} comes nearest."
        others = [
            each for kind in _BASELINES if (each := self._best.get(kind)) and each is not winner and each.keeps_up
        ]
        margins = " and ".join(
            f"{winner.score / each.score:.2f}x {NAMES[each.candidate.kind].lower()}" for each in others
        )
        if goal.seeks_rate:
            figure = f"{winner.rate:,.1f} requests/s within {goal.limits.describe()}"
        elif goal.is_open:
            figure = f"{winner.score:,.1f} tokens/s for each request at {asked:,.3g} requests/s"
        else:
            figure = f"{winner.tokens_per_s:,.0f} tokens/s"
        verdict = f"{name} wins, with {figure}{f': {margins}' if margins else ''}."
        if goal.seeks_rate and asked and winner.rate:
            verdict += f" That is {'enough for' if winner.rate >= asked else 'LESS than'} your {asked:,.3g} requests/s."
        return verdict

    def _notes(self) -> list[str]:
        fleet, workload, notes = self._fleet, self._goal.workload, []
        for kind in (each for each in KINDS if each not in self._best):
            if nearest := self._found[kind].nearest:
                is_slow = max(self._goal.limits.shares(nearest.summary)) > 1
                failure = f"to {self._goal.limits.describe()}" if is_slow else "up with this load"
                notes.append(f"{NAMES[kind]}: none keeps {failure}.")
            elif kind not in ("pipelined", "spexis"):
                notes.append(f"{NAMES[kind]}: none fits these devices and this load.")
        if short := [NAMES[kind].lower() for kind in self._best if self._found[kind].stopped_short]:
            notes.append(f"The search stopped short of the limits, so these can take more: {', '.join(short)}.")
        if behind := [NAMES[each.candidate.kind].lower() for each in self._ranked if not each.keeps_up]:
            notes.append(f"These fall behind the arrivals: {', '.join(behind)}.")
        if (
            (spexis := self._best.get("spexis"))
            and not self._adapter
            and spexis.score > (self.winner.score if self.winner else 0)
        ):
            notes.append(
                f"A speculating pipeline of {spexis.layout.pp_size} stages would be better, at "
                f"{spexis.tokens_per_s:,.0f} tokens/s and {spexis.summary.time_per_token_ms:,.1f} ms a token, if an "
                "adapter reached "
                f"--guess-accuracy {self._question.guess_accuracy:g}. Train one, and name it with --spexis-adapter."
            )
        if not self._knows_acceptance:
            notes.append(
                "The acceptance is assumed. Measure it with `profile --dataset`, `profile --server` or `sweep`."
            )
        if fleet.profile.origin != "estimated" and any(
            each.candidate.profile.origin == "estimated" for each in self._ranked
        ):
            notes.append("Costs on other GPUs, or on another number of them, are ESTIMATED.")
        if fleet.size > (fleet.profile.parallel_workers or fleet.size):
            notes.append(
                f"The profile's machine has cores for {fleet.profile.parallel_workers} of these workers. More get in "
                "each other's way, and will be slower than this: profile and serve with a lower OMP_NUM_THREADS."
            )
        if len(fleet.cards) > 1:
            notes.append("GPUs are numbered in the order of --devices. No deployment has targets on two kinds of card.")
        if fleet.size > ONE_MACHINE:
            notes.append("The commands take all GPUs to be in one machine. For several, see docs/deployment.md.")
        if workload.draft_load:
            aside = math.ceil(workload.draft_load) * fleet.profile.draft.devices
            notes.append(f"Only a pool shares its draft. The others set {aside} of the devices aside to serve it.")
        if own := "pooled" in self._best and self._best["pooled"].summary.own:
            notes.append(f"In the pool, the draft model's own requests take {own.time_per_token_ms:,.1f} ms a token.")
        return notes

    def _row(self, trial: Trial) -> dict[str, str]:
        layout, summary, kind = trial.layout, trial.summary, trial.candidate.kind
        workers, depth, batch = f"{layout.target_workers}T", str(self._scenario(trial).depth), "-"
        if layout.is_pipeline:
            workers, depth = f"{layout.pp_size} stages", "-"
        elif layout.draft_workers:
            workers = f"{layout.draft_workers}D+{workers}"
        elif kind in _BASELINES:
            workers = f"{(layout.max_running or 1) // (layout.target_batch or 1)}T"
        if kind == "pooled":
            batch = f"{self._scenario(trial).batch_limit(DRAFT)}/{layout.target_batch}"
        row = {
            "": NAMES[kind],
            "workers": workers,
            "TP": str(_tp_size(trial)),
            "depth": f"0-{depth}" if layout.adaptive_depth else depth,
            "batch": batch,
            "running": str(layout.max_running),
            **({"requests/s": f"{trial.rate:,.1f}"} if self._goal.seeks_rate else {}),
            "tokens/s": f"{trial.tokens_per_s:,.0f}",
            "ms/token (p99)": f"{summary.time_per_token_ms:,.1f} ({summary.p99_time_per_token_ms:,.1f})",
            "first, ms (p99)": f"{summary.time_to_first_token_ms:,.0f} ({summary.p99_time_to_first_token_ms:,.0f})",
        }
        return row | ({"tokens/$": f"{bought:,.0f}"} if (bought := self._tokens_per_dollar(trial)) else {})

    def _describe(self, trial: Trial) -> dict[str, Any]:
        layout, summary = trial.layout, trial.summary
        settings = ("draft_workers", "target_workers", "draft_batch", "target_batch", "max_running", "overlap")
        return {
            **{name: getattr(layout, name) for name in settings},
            **({"draft_workers": 0, "depth": 0} if layout.is_pipeline else {"depth": self._scenario(trial).depth}),
            "tp_size": _tp_size(trial),
            "pp_size": layout.pp_size if layout.is_pipeline else 1,
            "target_devices": list(trial.candidate.target_gpus),
            "draft_devices": list(trial.candidate.draft_gpus),
            "tokens_per_s": trial.tokens_per_s,
            "rounds_per_s": trial.scale * summary.rounds_per_s,
            "requests_per_s": trial.rate,
            "keeps_up": trial.keeps_up,
            **{name: getattr(summary, name) for name in _LATENCIES},
            "tokens_per_dollar": self._tokens_per_dollar(trial),
            "command": self._command(trial),
        }

    def _split(self) -> dict[str, Any] | None:
        """The ways to put one target on all devices, by a cost model that leaves prefill out."""
        fleet, goal, cards = self._fleet, self._goal, self._fleet.cards[0]
        sizes = (
            fleet.target_sizes(cards)
            if fleet.profile.target.architecture
            else sorted({1, 2, 4, 8, fleet.profile.target.devices})
        )
        profile = fleet.costs(cards, fleet.profile.target.devices, cards)
        if not (profile and 1 < len(cards.gpus) <= ONE_MACHINE and profile.device == "cuda"):
            return None
        settings = fleet.interconnect, self._question.guess_accuracy, goal.limits.time_per_token
        if not (estimates := compare_splits(profile, len(cards.gpus), sizes, goal.workload, *settings)):
            return None
        guessing = self._best["spexis"].layout.pp_size if self._adapter and "spexis" in self._best else None
        usable = [each for each in estimates if not each.method.endswith("SP") or each.stages == guessing]
        best = (usable or estimates)[0]
        flags = pipeline_flags(best.stages, best.tp_size, best.method.endswith("SP"), self._adapter)
        flags |= {"spexis-drop-share": 0 if best.method == "SP" else None}
        flags |= {"max-running-requests": best.running if goal.limits.time_per_token and not goal.is_open else None}
        options, command = msgspec.to_builtins(estimates), server_command(profile, flags)
        return {"method": "estimated", "winner": best.method, "command": command, "options": options}

    def _scenario(self, trial: Trial) -> Scenario:
        return Scenario(trial.candidate.profile, trial.layout, self._goal.workload)

    def _command(self, trial: Trial) -> str:
        return launch_command(trial, self._fleet, self._adapter)

    def _tokens_per_dollar(self, trial: Trial) -> float | None:
        """Of the GPUs that it uses."""
        dollars = self._fleet.dollars_an_hour(trial.candidate.gpus)
        return dollars and 3600 * trial.tokens_per_s / dollars


def _tp_size(trial: Trial) -> int:
    return trial.layout.tp_size if trial.layout.is_pipeline else trial.candidate.profile.target.devices
