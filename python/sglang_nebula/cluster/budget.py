"""One memory budget for weights, device pools and host arenas, settled before anything is loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sglang_nebula.protocol.stage import Stage

GIB = 1 << 30
MIN_TOKENS = 64
# An interpreter with SGLang imported. The server has three of them besides its workers.
PROCESS_BYTES = GIB * 5 // 4
_FRONT_END_PROCESSES = 3
# SGLang's reserve for activations covers one model. A further one on the device brings graphs, perhaps a CUDA context,
# and with FlashInfer 1.85 GiB of buffers.
SHARED_GPU_BYTES = GIB * 5 // 2
# The most for all arenas by default. Every worker pins all of its stage's as it starts, which takes a while.
DEFAULT_ARENA_BYTES = 32 * GIB
# The most of a GPU's KV memory for a drafter inside a target. A load that fills the target seldom gains from drafts.
INNER_DRAFT_SHARE = 0.25
# By default drafters get GPUs of their own if the targets that are left then hold this many times as much KV in all.
POOL_KV_GAIN = 1.5


class BudgetError(ValueError):
    pass


@dataclass(frozen=True)
class Footprint:
    """Of one rank of a worker."""

    weight_bytes: int
    token_bytes: int  # of device memory, for each token that its pool holds
    requested_tokens: int | None = None  # the user's size for each worker's pool
    ranks: int = 1
    host_token_bytes: int | None = None  # in the arenas of all ranks, if not `ranks * token_bytes`
    replicas: int = 1  # groups of its ranks that hold different tokens


@dataclass(frozen=True)
class Placement:
    """Of one rank. Those of a worker are listed together."""

    stage: Stage
    gpu: int | None  # None is the CPU
    has_process: bool = True  # a drafter inside a target has none of its own


@dataclass(frozen=True)
class Budget:
    pool_tokens: dict[Stage, int]  # of each worker
    arena_tokens: int


def split_memory(
    placements: Sequence[Placement],
    footprints: Mapping[Stage, Footprint],
    *,
    host_bytes: int,
    gpu_bytes: Mapping[int, int],
    arena_tokens: int | None,
    cpu_pool_tokens: int,
    gpu_names: Sequence[str] = (),
) -> Budget:
    """Size whatever the user has not. `gpu_bytes` is each device's room for weights and KV.

    Models that share a device get equal numbers of tokens, up to `INNER_DRAFT_SHARE`. A CPU pool is held to
    `cpu_pool_tokens`, as it is carved from the same memory as the arena, and so a larger one saves only a copy.
    """
    on_cpu = [footprints[each.stage] for each in placements if each.gpu is None]
    host_room = host_bytes - (sum(each.has_process for each in placements) + _FRONT_END_PROCESSES) * PROCESS_BYTES
    host_token_bytes = sum(each.host_token_bytes or each.ranks * each.token_bytes for each in footprints.values())
    arena = Footprint(0, host_token_bytes, arena_tokens)
    host_share = _equal_share("the host", host_room, [*on_cpu, arena])

    def size_pools(footprints: Mapping[Stage, Footprint]) -> dict[Stage, int]:
        shares = {None: min(host_share, cpu_pool_tokens)} | {
            gpu: _gpu_share(
                gpu_names[gpu] if gpu_names else f"GPU {gpu}",
                room,
                [footprints[each.stage] for each in placements if each.gpu == gpu],
            )
            for gpu, room in gpu_bytes.items()
        }
        return {
            stage: footprint.requested_tokens or min(shares[each.gpu] for each in placements if each.stage is stage)
            for stage, footprint in footprints.items()
        }

    pool_tokens = size_pools(footprints)
    is_inside = any(each.gpu is not None and not each.has_process for each in placements)
    if is_inside and not any(each.requested_tokens for each in footprints.values()):
        draft, target = footprints[Stage.DRAFT], footprints[Stage.TARGET]
        tokens = inner_draft_tokens(pool_tokens[Stage.DRAFT], draft.token_bytes, target.token_bytes)
        pool_tokens = size_pools({**footprints, Stage.DRAFT: replace(draft, requested_tokens=max(tokens, MIN_TOKENS))})
    if arena_tokens is None:
        host_room -= sum(
            footprints[each.stage].weight_bytes + pool_tokens[each.stage] * footprints[each.stage].token_bytes
            for each in placements
            if each.gpu is None
        )
        # Twice what the targets hold leaves a prefix cache. Pinned memory cannot be swapped: take half at most.
        useful = 2 * sum(pool_tokens[each.stage] for each in placements if each.stage is Stage.TARGET)
        useful //= footprints[Stage.TARGET].ranks // footprints[Stage.TARGET].replicas
        most_bytes = min(host_room // (2 if gpu_bytes else 1), DEFAULT_ARENA_BYTES)
        arena_tokens = max(min(useful, most_bytes // arena.token_bytes), MIN_TOKENS)
    return Budget(pool_tokens, arena_tokens)


def inner_draft_tokens(equal_tokens: int, draft_token_bytes: int, target_token_bytes: int) -> int:
    """For a drafter inside a target, on a GPU that has room for `equal_tokens` of each."""
    return int(equal_tokens * min(INNER_DRAFT_SHARE * (1 + target_token_bytes / draft_token_bytes), 1))


def _gpu_share(name: str, room: int, tenants: Sequence[Footprint]) -> int:
    return _equal_share(name, room - (len(tenants) - 1) * SHARED_GPU_BYTES, tenants)


def _equal_share(name: str, room: int, tenants: Sequence[Footprint]) -> int:
    """The tokens that each tenant without a requested size can have."""
    weights = sum(each.weight_bytes for each in tenants)
    requested = sum((each.requested_tokens or 0) * each.token_bytes for each in tenants)
    flexible = sum(each.token_bytes for each in tenants if each.requested_tokens is None)
    least_kv = requested + MIN_TOKENS * flexible
    if weights + least_kv > room:
        raise BudgetError(
            f"too little memory on {name}: weights need {weights / GIB:.2f} GiB and KV at least "
            f"{least_kv / GIB:.2f} GiB, but {max(room, 0) / GIB:.2f} GiB is left after each process's overhead"
        )
    return (room - weights - requested) // max(flexible, 1)
