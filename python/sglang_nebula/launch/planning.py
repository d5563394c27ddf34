"""Turns the user's flags and the machine's memory into the Deployment of `--spec-mode nebula`."""

import logging
import math
from collections.abc import Container
from dataclasses import replace
from functools import partial
from typing import Any, cast

from sglang_nebula.cluster.budget import MIN_TOKENS, PROCESS_BYTES, Footprint, Placement
from sglang_nebula.compat.algorithm import NAME
from sglang_nebula.compat.configs import can_split, check_split, check_tokenizers, footprint, load_head_config
from sglang_nebula.compat.flags import resolved
from sglang_nebula.compat.machine import memory_saver_environment
from sglang_nebula.draft import lookup
from sglang_nebula.errors import LaunchError
from sglang_nebula.kv.dma import CHUNK_BYTES
from sglang_nebula.launch import pooled_heads, ray_cluster
from sglang_nebula.launch.deployment import Deployment, StagePlan, WorkerPlan
from sglang_nebula.launch.devices import (
    checked_gpus,
    gpu_reserve,
    gpu_room,
    numa_nodes,
    place_workers,
    plan_workers,
    usable_gpus,
)
from sglang_nebula.launch.draft_placement import plan_with_best_placement
from sglang_nebula.launch.heads import plan_predictor
from sglang_nebula.launch.models import PlannedModel, read_model
from sglang_nebula.launch.settings import (
    host_room,
    lease_rounds,
    limits,
    model_flags,
    prefill_chunk,
    scheduler_flags,
    settle_budget,
)
from sglang_nebula.launch.stock import num_proposals
from sglang_nebula.launch.supported import DEFAULT_DEPTH, given_flags
from sglang_nebula.policy.costs import Profile
from sglang_nebula.policy.settings import MAX_RUNNING_REQUESTS, USUAL_LAG, DraftPlacement, Overlap, Policy, headroom
from sglang_nebula.profiles.format import ProfileError, load_profile
from sglang_nebula.profiles.scaling import model_of, stage_costs
from sglang_nebula.protocol.stage import Stage

logger = logging.getLogger(__name__)

# The largest batches that are profiled and captured, unless the user sets a limit.
_MAX_BATCH = {"cuda": {Stage.DRAFT: 256, Stage.TARGET: 64}, "cpu": {Stage.DRAFT: 16, Stage.TARGET: 16}}


def plan_deployment(
    server_args: Any, depth: int, ranks: dict[Stage, int], other_processes: int = 0, head: str | None = None
) -> Deployment:
    """`server_args` has been resolved by SGLang. `ranks` has the size of each stage's workers.

    Host memory is set aside for `other_processes` too. `head` names the algorithm of one on the drafters.
    """
    args = resolved(server_args)
    plan = partial(_plan_placed, server_args, depth, ranks, other_processes, head)
    if head or args.speculative_algorithm != NAME:
        return plan("pool" if head else "target")
    return plan_with_best_placement(args, given_flags(server_args), len(checked_gpus(args)), ranks[Stage.TARGET], plan)


def _plan_placed(
    server_args: Any,
    depth: int,
    ranks: dict[Stage, int],
    other_processes: int,
    head: str | None,
    placement: DraftPlacement,
) -> Deployment:
    args, given = resolved(server_args), given_flags(server_args)
    visible = checked_gpus(args)
    lookups = (args.nebula_draft_workers or 1) if args.nebula_drafter == "ngram" else 0
    is_stock = args.speculative_algorithm != NAME
    modelled = {stage: size for stage, size in ranks.items() if stage is Stage.TARGET or not (lookups or is_stock)}
    separate = modelled if placement == "pool" else {Stage.TARGET: ranks[Stage.TARGET]}  # those with processes
    flags = {stage: model_flags(stage, args, given) for stage in modelled}
    flags[Stage.TARGET] |= scheduler_flags(Stage.TARGET, args, given, depth)
    rooms, ray = [gpu_room(gpu, args.mem_fraction_static) for gpu in range(len(visible))], None
    if "use_ray" in given:
        paths = {stage: flags[stage]["model_path"] for stage in modelled}
        reserve = gpu_reserve(args.mem_fraction_static) if visible and "mem_fraction_static" not in given else 0
        ray = ray_cluster.lay_out(args, modelled, paths, rooms, reserve_bytes=reserve, wants_cpu="device" in given)
        placements, rooms, visible = ray.placements, ray.rooms, list(map(str, range(len(ray.rooms))))
    else:
        placements = place_workers(args, len(visible), separate)
    configs: dict[Stage, Any] = {}
    for stage in reversed(modelled):
        configs[stage], flags[stage] = (
            pooled_heads.read_head(head, args, given, flags[stage], configs[Stage.TARGET], depth)
            if head and stage is Stage.DRAFT
            else read_model(stage, args, given, flags[stage])
        )
    if Stage.DRAFT in modelled and not (head or args.skip_tokenizer_init):
        check_tokenizers(args)
    inside = []
    if placement != "pool" and not is_stock:
        size, is_one_group = ranks[Stage.TARGET], flags[Stage.TARGET].get("attn_dp_size", 1) == 1
        modelled[Stage.DRAFT] = size if can_split(configs[Stage.DRAFT], size) and is_one_group else 1  # or each has all
        inside = [Placement(Stage.DRAFT, each.gpu, has_process=False) for each in placements]
        if args.enable_memory_saver:  # its weights are released with the target's, and nobody else would restore them
            flags[Stage.DRAFT] |= {"enable_memory_saver": True, "enable_weights_cpu_backup": True}

    models = {
        stage: PlannedModel(stage, configs[stage], flags[stage], size, depth + 1) for stage, size in modelled.items()
    }
    if is_stock and args.speculative_algorithm not in ("NGRAM", "UNO"):
        models[Stage.TARGET] = replace(models[Stage.TARGET], head=load_head_config(flags[Stage.TARGET], args))
    if head:
        head_plan, models[Stage.TARGET] = pooled_heads.plan_head(head, configs[Stage.DRAFT], models[Stage.TARGET])
    for model in models.values():
        check_split(model.config, model.ranks // model.replicas)
    footprints = {stage: each.footprint(getattr(args, f"nebula_{stage}_kv_tokens")) for stage, each in models.items()}
    wholes = {stage: footprint(configs[stage], flags[stage], None) for stage in modelled}
    costs = _profiled_costs(args, wholes, modelled, separate) if args.nebula_profile and not is_stock else {}
    host_bytes = host_room(args, given)
    other_processes += args.tokenizer_worker_num + args.detokenizer_worker_num - 2
    host_bytes -= (lookups + other_processes) * PROCESS_BYTES
    host_bytes += ray.ranks_elsewhere * PROCESS_BYTES if ray else 0
    host_bytes -= sum(models[each.stage].offloaded_bytes for each in placements)
    arena_tokens, gpu_names = given.get("max_total_tokens"), ray.gpu_names if ray else ()
    budget = settle_budget(given, [*placements, *inside], footprints, host_bytes, rooms, arena_tokens, gpu_names)
    if budget.arena_tokens < MIN_TOKENS:
        raise LaunchError(f"--max-total-tokens must be at least {MIN_TOKENS}")

    # SGLang allows one request for every two tokens at most.
    num_targets = sum(each.stage is Stage.TARGET for each in placements) // ranks[Stage.TARGET]
    # SGLang has a default for one Scheduler with a drafter of its own.
    default = num_targets * args.max_running_requests if args.max_running_requests else MAX_RUNNING_REQUESTS
    max_running = min(given.get("max_running_requests") or default, budget.arena_tokens // 2)
    context = configs[Stage.TARGET].context_len
    stages = {
        stage: _plan_stage(model, args, context, budget.pool_tokens[stage], max_running, costs.get(stage))
        for stage, model in models.items()
    }
    if is_stock:
        stages[Stage.TARGET] = _with_stock_drafter(stages[Stage.TARGET], models[Stage.TARGET], max_running, num_targets)
    if inside:
        stages[Stage.TARGET] = replace(stages[Stage.TARGET], function="sglang_nebula.colocated.main:run")
    workers = plan_workers(placements, visible, separate, stages_apart=args.nebula_overlap == "on" and not lookups)
    if args.enable_memory_saver:
        saving = memory_saver_environment()
        workers = [replace(each, environment=each.environment | saving) for each in workers]
    if ray:
        workers = list(map(ray_cluster.for_any_node, workers))
    if lookups:
        stages[Stage.DRAFT] = _plan_lookup(args, stages[Stage.TARGET], len(workers), max_running)
        workers += [WorkerPlan(stage=Stage.DRAFT, devices=(), environment={"CUDA_VISIBLE_DEVICES": ""})] * lookups
    if args.nebula_draft_prompt_tokens and args.nebula_draft_prompt_tokens + depth >= stages[Stage.DRAFT].max_length:
        raise LaunchError(
            f"--nebula-draft-prompt-tokens must leave room for output in the {stages[Stage.DRAFT].max_length} tokens "
            "that a drafter holds of one request"
        )
    drafting, verifying = (
        {name for each in workers if each.stage is stage for name in each.devices} for stage in Stage
    )
    if args.nebula_overlap == "on" and (shared := drafting & verifying):
        raise LaunchError(f"--nebula-overlap on needs the stages on separate devices, but both use {min(shared)}")
    adaptive, restore_full = args.nebula_depth == "adaptive", args.nebula_kv_restore == "full"
    recurrent_draft = Stage.DRAFT in models and models[Stage.DRAFT].request_bytes > 0
    head_kind = pooled_heads.KINDS[head] if head else None
    obstacles = {
        "a draft with recurrent layers": recurrent_draft,
        "data-parallel attention": models[Stage.TARGET].replicas > 1,
        "DFlash, which has no hidden states of its own to go on from": head_kind == "block",
    }
    overlap, looks_up = _overlap(args, obstacles), args.nebula_drafter == "model+ngram"
    is_serial = flags[Stage.TARGET]["disable_overlap_schedule"]
    deployment = Deployment(
        policy=Policy(
            depth=depth,
            stock_proposals=num_proposals(args) if is_stock else 0,
            adaptive=adaptive,
            selective=adaptive if args.nebula_selective == "auto" else args.nebula_selective == "on",
            overlap=overlap,
            recurrent_draft=recurrent_draft,
            head=head_kind,
            looks_up=looks_up,
            adapter_slots=args.max_loras_per_batch,
            # A queued draft needs SGLang's overlap loop, and leaves no time for selection or a lookup.
            may_queue=not (overlap == "off" or args.nebula_selective == "on" or looks_up or is_serial),
            # A worker that only drafted for others would have to keep its replicas in step for nothing.
            draft_placement="target" if inside and models[Stage.TARGET].replicas > 1 else placement,
            draft_context=stages[Stage.DRAFT].max_length if Stage.DRAFT in stages else 0,
            draft_prompt=args.nebula_draft_prompt_tokens or Policy.draft_prompt,
            prefill_chunk=prefill_chunk(args),
            length_aware=args.nebula_length_aware == "on",
            lease_rounds=lease_rounds(given),
            restore_full=restore_full,
            plain_batch_limit=args.nebula_target_batch,
        ),
        limits=limits(args),
        stages=stages,
        workers=workers,
        gpus={} if ray else dict(zip(visible, rooms, strict=True)),
        arena_tokens=budget.arena_tokens,
        max_running_requests=max_running,
        target_vocab_size=configs[Stage.TARGET].vocab_size,
        services={},
        ray=ray.plan if ray else None,
        predictor=plan_predictor(args, configs[Stage.TARGET], None),
        avoided_gpus=frozenset(() if ray else set(visible) - {visible[gpu] for gpu in usable_gpus(args, len(visible))}),
        numa_nodes=numa_nodes(args, visible),
    )
    return pooled_heads.with_head_workers(deployment, head_plan) if head else deployment


def _overlap(args: Any, obstacles: dict[str, bool]) -> Overlap:
    """Whether drafts may be made during a verification."""
    obstacle = next((name for name, is_there in obstacles.items() if is_there), None)
    if obstacle and args.nebula_overlap == "on":
        raise LaunchError(f"--nebula-overlap on is not supported with {obstacle}")
    return "off" if obstacle else cast(Overlap, args.nebula_overlap)


def _spare_slots(flags: dict[str, Any], depth: int) -> int:
    """For the rounds in flight and for rounding to pages. Each branch of a tree has pages of its own."""
    page, branches = flags["page_size"], flags.get("speculative_eagle_topk") or 1
    pages = branches * -(-(page - 1 + flags["speculative_num_steps"]) // page) if min(page, branches) > 1 else 1
    return int(max(headroom(depth), 2 * pages * page))


def longest_request(flags: dict[str, Any], pool_tokens: int, depth: int, size_flag: str) -> int:
    """That a pool holds."""
    spare = _spare_slots(flags, depth)
    if pool_tokens < (least := max(MIN_TOKENS, 2 * spare)):
        raise LaunchError(f"{size_flag} must be at least {least} in whole pages, not {pool_tokens}")
    return int(min(flags["context_length"], pool_tokens - spare))


def _with_stock_drafter(plan: StagePlan, model: PlannedModel, max_running: int, num_targets: int) -> StagePlan:
    """All of a target's running requests are one batch, for which SGLang chooses the graphs."""
    rows = max(min(-(-max_running // num_targets // model.replicas), model.most_rows(plan.pool_tokens)), 1)
    graphs = {"cuda_graph_max_bs_decode": model.flags.get("cuda_graph_max_bs_decode")}
    flags = plan.server_args | model.row_flags(rows) | graphs
    return replace(
        plan, function="sglang_nebula.stock.main:run", server_args=flags, max_batch=min(plan.max_batch, rows)
    )


def _plan_lookup(args: Any, target: StagePlan, num_targets: int, max_running: int) -> StagePlan:
    """Its pool only limits the tokens that it keeps, so it has room for all that the targets hold."""
    pages = -(-target.pool_tokens * num_targets // lookup.PAGE_SIZE) + max_running
    return StagePlan(
        function="sglang_nebula.draft.lookup:run",
        server_args={},
        ranks=1,
        weight_bytes=0,
        token_bytes=0,
        pool_tokens=pages * lookup.PAGE_SIZE,
        spare_pages=0,
        max_length=target.max_length,
        max_batch=_MAX_BATCH["cuda"][Stage.DRAFT],
        batch_limit=args.nebula_draft_batch,
        costs=lookup.COSTS,
    )


def _profiled_costs(
    args: Any, footprints: dict[Stage, Footprint], ranks: dict[Stage, int], separate: Container[Stage]
) -> dict[Stage, Profile]:
    """Models are told apart by their sizes, since a path differs from machine to machine.

    A draft model inside a target is split as that is. If the profile has it split otherwise, it measures itself.
    """
    try:
        profile = load_profile(args.nebula_profile)
    except ProfileError as error:
        raise LaunchError(str(error)) from error
    mismatch = f"--nebula-profile {args.nebula_profile} does not match"
    if profile.device != args.device:
        raise LaunchError(f"{mismatch}: it is for {profile.device}, and this server runs on {args.device}")
    for stage, actual in footprints.items():
        stored = model_of(profile, stage)
        if stored.devices != ranks[stage] and stage in separate:
            raise LaunchError(f"{mismatch}: its {stage} spans {stored.devices} devices, and a worker {ranks[stage]}")
        if stored.kv_bytes_per_token != actual.token_bytes or not math.isclose(
            stored.weight_bytes, actual.weight_bytes, rel_tol=0.02
        ):
            raise LaunchError(
                f"{mismatch}: its {stage}, {stored.model}, has {stored.weight_bytes:,} bytes of weights and "
                f"{stored.kv_bytes_per_token:,} of KV a token, but this one has {actual.weight_bytes:,} and "
                f"{actual.token_bytes:,}; the model or its dtype differs"
            )
    logger.info("nebula: costs start from the %s", profile.describe())
    return {stage: stage_costs(profile, stage) for stage in ranks if model_of(profile, stage).devices == ranks[stage]}


def _plan_stage(
    model: PlannedModel, args: Any, context: int, pool_tokens: int, max_running: int, costs: Profile | None
) -> StagePlan:
    stage, depth = model.stage, model.width - 1
    flags = {"page_size": 1} | model.flags | {"context_length": min(context, model.config.context_len)}
    pool_tokens -= pool_tokens % flags["page_size"]
    max_length = longest_request(flags, pool_tokens, depth, f"--nebula-{stage}-kv-tokens")
    # A decode pass has a row for each token, and cannot have more than the pool. A recurrent model's has one each.
    most_rows, width = model.most_rows(pool_tokens), 1 if model.request_bytes else depth + 1
    is_head = model.config.is_draft_model  # which computes every accepted token again, from the target's states
    rows_per_request = min(USUAL_LAG, width) if stage is Stage.DRAFT and not is_head else width
    fitting = most_rows // rows_per_request
    batch_limit = getattr(args, f"nebula_{stage}_batch")
    # Where the depth is chosen, the largest batches need not be of the deepest rounds.
    is_shallower = args.nebula_depth == "adaptive" and not is_head
    most = most_rows // min(rows_per_request, DEFAULT_DEPTH + 1) if is_shallower else fitting
    if (batch_limit or 0) > most:
        raise LaunchError(f"--nebula-{stage}-batch can be {most} at most, for a pool of {pool_tokens} tokens")
    max_batch = min(batch_limit or min(_MAX_BATCH[args.device][stage], max_running), fitting)
    if args.nebula_kv_restore == "full" or args.nebula_lease_rounds != "auto":
        rows_per_request = width  # a restored draft lacks its whole last verdict
    pass_rows = min(max_batch * rows_per_request, most_rows)
    # A lookahead's forks need rows beside those of the requests.
    num_rows = min(max(max_running + (max_batch if stage is Stage.DRAFT else 0), pass_rows), most_rows)
    sizes = model.row_flags(num_rows) | {
        "tp_size": model.ranks,
        "max_total_tokens": pool_tokens,
        "chunked_prefill_size": args.chunked_prefill_size,
        # The budget has already set memory aside, so `max_total_tokens` alone decides.
        "mem_fraction_static": 0.99,
    }
    measures = stage is Stage.TARGET and args.device != "cpu" and not args.nebula_target_kv_tokens
    return StagePlan(
        function=f"sglang_nebula.{stage}.main:run",
        server_args={"cuda_graph_max_bs_decode": max_batch if "speculative_algorithm" in flags else pass_rows}
        | flags
        | sizes,
        ranks=model.ranks,
        weight_bytes=model.weight_bytes,
        token_bytes=model.layout.token_bytes,
        pool_bytes=pool_tokens * model.slot_bytes + num_rows * model.request_bytes,
        pool_tokens=pool_tokens,
        spare_pages=min(max(CHUNK_BYTES // model.layout.token_bytes, 1), pool_tokens // 2),
        max_length=max_length,
        max_batch=max_batch,
        batch_limit=batch_limit,
        costs=costs,
        num_arenas=model.num_arenas,
        slot_bytes=model.slot_bytes if measures else None,
        spare_slots=_spare_slots(flags, depth),
    )
