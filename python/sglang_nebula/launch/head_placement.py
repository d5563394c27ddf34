"""Whether a head runs on drafters, or in SGLang's own drafter inside each target."""

import logging
from typing import Any

from sglang_nebula.errors import LaunchError
from sglang_nebula.launch.devices import usable_gpus, visible_gpus
from sglang_nebula.launch.pooled_heads import KINDS
from sglang_nebula.launch.supported import chain_depth, fits_the_pool, given_flags, stated_targets
from sglang_nebula.policy.costs import CostModel
from sglang_nebula.policy.settings import MAX_RUNNING_REQUESTS, Policy
from sglang_nebula.policy.worker.plans import Plans, tokens_per_round
from sglang_nebula.policy.worker.speculation import HEAD_KEEPS
from sglang_nebula.policy.worker.throughput import Peer, Throughput
from sglang_nebula.profiles.format import PairProfile, ProfileError, load_profile
from sglang_nebula.profiles.scaling import model_of, stage_costs
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage
from sglang_nebula.protocol.workers import Ready

logger = logging.getLogger(__name__)

_OF_A_POOL = tuple(f"nebula_draft_{name}" for name in ("workers", "devices", "resources", "batch", "kv_tokens"))
_ACCEPTANCE, _CONTEXT = 0.75, 1024  # of a typical request
_LEAST, _MARGIN = 0.97, 1.05  # that a pool must keep under every load, and gain under some


def runs_in_pool(args: Any, algorithm: str) -> bool:
    """Without a flag that decides it, only if the costs in `--nebula-profile` say that a pool is faster."""
    given, placement = given_flags(args), args.nebula_draft_placement
    if algorithm not in KINDS or placement == "target" or args.nebula_drafter == "ngram":
        return False
    needs_ours = args.nebula_drafter == "model+ngram" or args.nebula_overlap == "on"
    if placement == "pool" or needs_ours or any(name in given for name in _OF_A_POOL):
        return True
    if "nebula_profile" not in given or args.use_ray:
        return False
    try:
        profile = load_profile(args.nebula_profile)
    except ProfileError as error:
        raise LaunchError(str(error)) from error
    if profile.head is None or profile.target.devices != args.tp_size:
        raise LaunchError(f"--nebula-profile {args.nebula_profile} is not of a head and a target of this --tp-size")
    if not fits_the_pool(args, algorithm):
        return False
    policy = Policy(depth=chain_depth(args, algorithm), head=KINDS[algorithm], adaptive=True)
    num_gpus = len(usable_gpus(args, len(visible_gpus())))
    most = args.max_running_requests or MAX_RUNNING_REQUESTS
    gains = pool_gains(profile, policy, num_gpus, stated_targets(args), most)
    logger.info(
        "nebula: a pool is predicted to give %.2fx to %.2fx of heads inside the targets", min(gains), max(gains)
    )
    return min(gains) >= _LEAST and max(gains) >= _MARGIN


def pool_gains(profile: PairProfile, policy: Policy, num_gpus: int, stated: int | None, most: int) -> list[float]:
    """The rate of the pool that a server would launch over that of heads inside, from `most` requests down to one."""
    size = profile.target.devices
    inside, targets = stated or num_gpus // size, stated or (num_gpus - max(num_gpus // 4, 1)) // size
    if targets < 1 or (drafters := num_gpus - targets * size) < 1:
        return [0.0]
    together = Throughput({stage: _peers(profile, policy, stage, range(inside)) for stage in Stage})
    places = {TARGET: range(targets), DRAFT: range(targets, targets + drafters)}
    apart = Throughput({stage: _peers(profile, policy, stage, places[stage]) for stage in Stage})
    tokens = tokens_per_round(_ACCEPTANCE, policy.depth)
    return [
        Plans(policy, apart, load, _CONTEXT, kept=HEAD_KEEPS).best(_ACCEPTANCE).tokens_per_s
        / (tokens * together.rounds_per_s(load, _CONTEXT, policy.depth, policy.depth, waits=False))
        for load in (max(most >> halvings, 1) for halvings in range(most.bit_length()))
    ]


def _peers(profile: PairProfile, policy: Policy, stage: Stage, devices: range) -> list[Peer]:
    costs = stage_costs(profile, stage)
    batch_limit, token_limit = policy.batch_limits(stage, costs.step, None, MAX_RUNNING_REQUESTS)
    sizes = batch_limit, model_of(profile, stage).kv_tokens, MAX_RUNNING_REQUESTS, 1
    return [Peer(Ready(stage, *sizes, costs, token_limit, (str(each),)), CostModel(costs)) for each in devices]
