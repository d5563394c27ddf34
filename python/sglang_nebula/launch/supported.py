"""Checks the user's flags, and names all their faults at once. One that we cannot honour is never ignored."""

import os
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from sglang_nebula.compat.flags import NEBULA_FIELDS, NebulaServerArgs, flag_name
from sglang_nebula.errors import LaunchError, refuse_launch
from sglang_nebula.launch.pooled_heads import block_depth, head_faults
from sglang_nebula.launch.refusals import flag_group, reason_to_refuse
from sglang_nebula.launch.settings import lease_rounds
from sglang_nebula.launch.stock import stock_faults

_NEED_A_DRAFT_MODEL = (
    "speculative_draft_",
    *(f"nebula_draft_{name}" for name in ("tp_size", "devices", "resources", "dtype", "kv_tokens", "prompt", "port")),
)
_NEED_THE_DRAFT_PORT = ("nebula_draft_priority", "nebula_draft_running_requests", "nebula_draft_share")
_NEED_RAY = ("nebula_draft_resources", "nebula_target_resources", "nebula_host")
_CHOOSE_GPUS = ("nebula_draft_devices", "nebula_target_devices", "base_gpu_id", "gpu_id_step", "numa_node")
_OF_A_PIPELINE = ("pp_size", "spexis_")
# A pipeline has one target and no drafter.
_OF_THE_POOLS = ("nebula_", "speculative_", "use_ray", "tokenizer_worker_num")
_OF_BOTH = (
    "nebula_target_devices",
    "nebula_target_batch",
    "nebula_length_",
    *(f"nebula_{name}_timeout" for name in ("heartbeat", "start", "outage")),
)
DEFAULT_DEPTH, ADAPTIVE_DEPTH = 4, 8  # for a fixed depth, and as the limit of one that is chosen
MAX_DEPTH = 32
_SHORTEST_TIMEOUT_S = 1  # two heartbeats


def given_flags(server_args: Any) -> dict[str, Any]:
    """The fields that the user set to something other than their default."""
    defaults = msgspec.structs.asdict(NebulaServerArgs(model_path=""))
    return {
        name: value
        for name, value in msgspec.structs.asdict(server_args).items()
        if value != defaults[name] and not name.startswith("_")
    }


def check_flags(server_args: Any, stock: str | None, head: str | None) -> None:
    """Refuse what cannot be honoured, before SGLang acts on it.

    `stock` names SGLang's algorithm if that is to run inside the targets, and `head` if its head is on the drafters.
    """
    refuse_launch(_value_faults("spec_mode", server_args.spec_mode))
    given = given_flags(server_args)
    faults = [*(stock_faults(stock, given) if stock else ()), *(head_faults(head, given) if head else ())]
    faults += [*_flag_faults(server_args, given, stock, head), *_combination_faults(server_args, given, stock, head)]
    refuse_launch([*faults, *(() if stock else _depth_faults(server_args, given, head))])


def _flag_faults(server_args: Any, given: dict[str, Any], stock: str | None, head: str | None) -> Iterator[str]:
    mode = server_args.spec_mode
    of_the_other_mode = _OF_A_PIPELINE if mode == "nebula" else _OF_THE_POOLS
    for name, value in given.items():
        is_for_sglang = flag_group(name) == "spec" and (
            stock or (head, name) == ("DFLASH", "speculative_dflash_block_size")
        )
        reason = None if is_for_sglang else reason_to_refuse(name, mode)
        if reason is None and name.startswith(of_the_other_mode) and not name.startswith(_OF_BOTH):
            reason = (
                f"it is for --spec-mode {'spexis' if mode == 'nebula' else 'nebula'}. Use that mode, or leave it out"
            )
        if reason:
            yield f"{flag_name(name)} is not supported with --spec-mode {mode}; {reason}"
            continue
        if name in NEBULA_FIELDS:
            yield from _value_faults(name, value)
        if server_args.nebula_drafter == "ngram" and name.startswith(_NEED_A_DRAFT_MODEL):
            yield f"{flag_name(name)} is for a draft model, and --nebula-drafter ngram has none: use model+ngram"
        if name in _NEED_THE_DRAFT_PORT and "nebula_draft_port" not in given:
            yield f"{flag_name(name)} needs --nebula-draft-port"
        if name in _NEED_RAY and "use_ray" not in given:
            yield f"{flag_name(name)} needs --use-ray"
        if name in _CHOOSE_GPUS and "use_ray" in given:
            yield f"with --use-ray, Ray chooses the GPUs: leave {flag_name(name)} out"


def _combination_faults(server_args: Any, given: dict[str, Any], stock: str | None, head: str | None) -> Iterator[str]:
    mode = server_args.spec_mode
    yield from _parallelism_faults(server_args)
    if server_args.tokenizer_worker_num > 1 and (server_args.api_key or server_args.admin_api_key):
        yield "SGLang checks no API key with a --tokenizer-worker-num above 1: leave one of them out"
    if server_args.nebula_lease_rounds == 1 and server_args.nebula_overlap == "on":
        yield "--nebula-overlap on needs leases of more than one round: raise --nebula-lease-rounds"
    if server_args.nebula_drafter == "model+ngram" and lease_rounds(given) == 1:
        yield "--nebula-drafter model+ngram needs leases of more than one round: raise --nebula-lease-rounds"
    yield from _timeout_faults("watchdog_timeout", server_args.watchdog_timeout)
    if server_args.nebula_length_aware == "off" and "nebula_length_predictor" in given:
        yield "--nebula-length-predictor has no use with --nebula-length-aware off: leave one of them out"
    needs_model = (
        mode == "nebula" and server_args.nebula_drafter != "ngram" and not stock and head not in ("EAGLE", "NEXTN")
    )
    if needs_model and not server_args.speculative_draft_model_path:
        yield "--spec-mode nebula needs a draft model: add --speculative-draft-model-path, or --nebula-drafter ngram"
    for name in ("model_path", "speculative_draft_model_path"):
        path = str(given.get(name))
        if path.startswith(("/", ".")) and not os.path.exists(path):
            yield f"{flag_name(name)} {path} does not exist: give a folder, or a name on the hub"
    if server_args.grammar_backend == "outlines":
        yield "--grammar-backend outlines cannot roll back proposals; use xgrammar or llguidance"


def chain_depth(server_args: Any, head: str | None) -> int:
    """The most proposals in a round of our own."""
    if server_args.spec_mode == "spexis":
        return int(server_args.pp_size - 1)
    if head == "DFLASH":
        return block_depth(server_args)
    given = given_flags(server_args)
    width = given.get("speculative_num_draft_tokens")
    default = DEFAULT_DEPTH if given.get("nebula_depth") == "fixed" else ADAPTIVE_DEPTH
    return int(given.get("speculative_num_steps", default if width is None else width - 1))


def fits_the_pool(server_args: Any, head: str) -> bool:
    """Whether the flags allow this head on the drafters."""
    given = given_flags(server_args)
    return not (any(head_faults(head, given)) or any(_depth_faults(server_args, given, head)))


def _depth_faults(server_args: Any, given: dict[str, Any], head: str | None) -> Iterator[str]:
    if server_args.spec_mode == "spexis":
        if not (isinstance(server_args.pp_size, int) and server_args.pp_size > 1):
            yield f"--spec-mode spexis needs a --pp-size of 2 or more, not {server_args.pp_size!r}"
        elif isinstance(server_args.tp_size, int):
            yield from _node_faults(server_args)
        return
    if given.get("speculative_eagle_topk", 1) != 1 and not head:
        yield "--speculative-eagle-topk must be 1: a lookup proposes a chain, not a tree"
    try:
        depth = chain_depth(server_args, head)
    except LaunchError as error:
        yield str(error)
        return
    if not 1 <= depth <= MAX_DEPTH:
        yield f"--speculative-num-steps must be from 1 to {MAX_DEPTH}, not {depth}"
    if given.get("speculative_num_draft_tokens") not in (None, depth + 1):
        yield "--speculative-num-draft-tokens must be --speculative-num-steps plus 1"


def stated_targets(server_args: Any) -> int | None:
    """Without data-parallel attention, SGLang's `--dp-size` is a number of whole copies of the model."""
    is_copies = server_args.dp_size > 1 and not server_args.enable_dp_attention
    count: int | None = server_args.dp_size if is_copies else server_args.nebula_target_workers
    return count


def _node_faults(args: Any) -> Iterator[str]:
    ranks = args.pp_size * args.tp_size
    if not (isinstance(args.nnodes, int) and args.nnodes > 0 and ranks % args.nnodes == 0):
        yield f"--nnodes must divide the {ranks} ranks of --pp-size and --tp-size, and is {args.nnodes!r}"
        return
    if args.node_rank not in range(args.nnodes):
        yield f"--node-rank must be from 0 to {args.nnodes - 1}, not {args.node_rank!r}"
    if (args.nnodes > 1) != bool(args.dist_init_addr):
        yield "--dist-init-addr and an --nnodes above 1 need each other"


def _parallelism_faults(args: Any) -> Iterator[str]:
    sizes = {name: getattr(args, name) for name in ("tp_size", "dp_size")}
    if wrong := [name for name, size in sizes.items() if not (isinstance(size, int) and size > 0)]:
        yield from (f"{flag_name(name)} must be a positive integer, not {sizes[name]!r}" for name in wrong)
        return
    if args.nebula_target_workers not in (None, stated_targets(args)):
        yield "--dp-size and --nebula-target-workers both set the number of targets: leave one out"
    replicas = args.dp_size if args.enable_dp_attention else args.attn_dp_size or 1
    if args.tp_size % replicas:
        yield f"data-parallel attention cannot divide --tp-size {args.tp_size} into {replicas} groups; use a multiple"


def _value_faults(name: str, value: Any) -> Iterator[str]:
    """`sgl.Engine` takes its arguments without argparse's checks."""
    hint = get_type_hints(NebulaServerArgs)[name]
    kind = hint if get_origin(hint) in (Literal, None) else get_args(hint)[0]
    if get_origin(kind) is Literal and value not in get_args(kind):
        yield f"{flag_name(name)} must be one of {', '.join(get_args(kind))}, not {value!r}"
    also = {"nebula_draft_priority": "0 or ", "nebula_lease_rounds": "auto or "}.get(name, "")
    if kind is int and not (isinstance(value, int) and value >= (name != "nebula_draft_priority")):
        yield f"{flag_name(name)} must be {also}a positive integer, not {value!r}"
    if name in ("spexis_drop_share", "nebula_draft_share"):
        if not (isinstance(value, int | float) and 0 <= value <= 1):
            yield f"{flag_name(name)} must be from 0 to 1, not {value!r}"
    elif kind is float:
        yield from _timeout_faults(name, value)


def _timeout_faults(name: str, value: Any) -> Iterator[str]:
    if not (isinstance(value, int | float) and value >= _SHORTEST_TIMEOUT_S):
        yield f"{flag_name(name)} must be at least {_SHORTEST_TIMEOUT_S} s, not {value!r}"
