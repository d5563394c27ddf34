"""The settings that the router and all workers share."""

from dataclasses import dataclass
from typing import Literal

from sglang_nebula.policy.costs import Curve, Load, choose_batch_limit
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage

Overlap = Literal["auto", "on", "off"]
DraftPlacement = Literal["auto", "pool", "target"]
# How a head drafts: a token in each pass, as EAGLE-3 and MTP do, or a whole block in one, as DFlash does.
HeadKind = Literal["chain", "block"]
USUAL_LAG = 2  # after a fully accepted round, a drafter lacks its last proposal and the target's own token
MAX_RUNNING_REQUESTS = 1024  # by default, for each model that has clients


@dataclass(frozen=True, kw_only=True)
class Policy:
    depth: int = 4  # the most proposals in a round
    adaptive: bool = False  # choose each round's depth, from 0 up
    selective: bool = False  # drop the proposals that are not worth verifying
    overlap: Overlap = "off"  # draft during verification
    stock_proposals: int = 0  # in each round, if one of SGLang's own drafters runs inside the targets
    head: HeadKind | None = None  # if the drafters run one, which reads the targets' hidden states
    looks_up: bool = False  # targets also search each request's own tokens for proposals
    adapter_slots: int = 0  # the LoRA adapters that a target holds on its device
    recurrent_draft: bool = False
    may_queue: bool = False  # a drafter inside a target may launch its drafts behind verifications that are running
    answering_stages: tuple[Stage, ...] = (TARGET,)  # those whose models have clients
    # `pool`: drafters are workers of their own. Otherwise each target holds one, which with `target` drafts only for
    # that target. With `auto`, the router may set some of them aside to draft for the others.
    draft_placement: DraftPlacement = "pool"
    draft_context: int = 1 << 31  # the most positions that a drafter can hold for one request
    draft_prompt: int = 1 << 31  # the most tokens of a prompt that a drafter sees
    prefill_chunk: int = 2048  # the most prefill tokens in one batch
    lease_rounds: int | None = None  # None: a lease lasts until a move pays
    restore_full: bool = False  # a device reuses no KV from an earlier lease
    plain_batch_limit: int | None = None  # of a target's batch without proposals
    # A request may wait for batch-mates for the sum of these, in units of the worker's time for a round of one
    # request. Any longer would cost a request more than being served alone costs the others.
    service_interval: float = 1.0
    slack: float = 0.1
    # In the same units: how early a batch that cannot be filled is prepared, to allow for a wrong prediction.
    lead: float = 0.25
    length_aware: bool = False  # delay an admission that is predicted to cost more in evictions

    @property
    def regroups_every_round(self) -> bool:
        """NebulaSD as published: the router forms every batch, and passes tokens from one lease to the next."""
        return self.lease_rounds == 1

    @property
    def drafts_use_arena(self) -> bool:
        """A recurrent state cannot be cut back to a prefix, and a head's KV is as quickly computed as restored."""
        return not (self.recurrent_draft or self.head)

    def skipped_by_drafter(self, prompt_length: int) -> range:
        """A head pairs each hidden state with the next token. Compression (SPECTRE) keeps a prompt's two ends."""
        first = self.draft_prompt // 4
        return range(1) if self.head else range(first, first + max(prompt_length - self.draft_prompt, 0))

    def batch_limits(self, stage: Stage, step: Curve, given: int | None, max_batch: int) -> tuple[int, int]:
        """A worker's most requests in a batch, and most tokens in its rounds. `max_batch` is at the full depth."""
        width = self.depth + 1
        full = given or choose_batch_limit(step, 1 if stage is DRAFT else width, max_batch)
        takes_more_if_shallow = self.adaptive and stage is not DRAFT and not given
        return full * width if takes_more_if_shallow else full, full * width


def round_load(stage: Stage, requests: int, depth: int, context_tokens: int = 0) -> Load:
    if stage is DRAFT:
        return Load(requests, context_tokens, steps=depth)
    return Load(requests, context_tokens, proposals=requests * depth)


def headroom(depth: int) -> int:
    """Device slots that a request may need past its committed tokens: a round in flight, then the next."""
    return 2 * depth + 1
