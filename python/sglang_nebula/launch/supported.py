"""Checks the user's flags. One that we cannot honour is refused by name, never ignored."""

import os
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from sglang_nebula.compat.flags import NEBULA_FIELDS, NebulaServerArgs, flag_name
from sglang_nebula.errors import LaunchError
from sglang_nebula.launch.pooled_heads import block_depth, check_head_flags
from sglang_nebula.launch.refusals import flag_group, reason_to_refuse
from sglang_nebula.launch.settings import lease_rounds
from sglang_nebula.launch.stock import check_stock_flags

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
    given, mode = given_flags(server_args), server_args.spec_mode
    _check_value("spec_mode", mode)
    if stock:
        check_stock_flags(stock, given)
    if head:
        check_head_flags(head, given)
    of_the_other_mode = _OF_A_PIPELINE if mode == "nebula" else _OF_THE_POOLS
    for name, value in given.items():
        is_for_sglang = flag_group(name) == "spec" and (
            stock or (head, name) == ("DFLASH", "speculative_dflash_block_size")
        )
        reason = None if is_for_sglang else reason_to_refuse(name, mode)
        if reason is None and name.startswith(of_the_other_mode) and not name.startswith(_OF_BOTH):
            reason = f"it is for --spec-mode {'spexis' if mode == 'nebula' else 'nebula'}"
        if reason:
            raise LaunchError(f"{flag_name(name)} is not supported with --spec-mode {mode}; {reason}")
        if name in NEBULA_FIELDS:
            _check_value(name, value)
        if server_args.nebula_drafter == "ngram" and name.startswith(_NEED_A_DRAFT_MODEL):
            raise LaunchError(f"{flag_name(name)} is for a draft model, and --nebula-drafter ngram has none")
        if name in _NEED_THE_DRAFT_PORT and "nebula_draft_port" not in given:
            raise LaunchError(f"{flag_name(name)} needs --nebula-draft-port")
        if name in _NEED_RAY and "use_ray" not in given:
            raise LaunchError(f"{flag_name(name)} needs --use-ray")
        if name in _CHOOSE_GPUS and "use_ray" in given:
            raise LaunchError(f"with --use-ray, Ray chooses the GPUs: leave {flag_name(name)} out")
    if not (isinstance(server_args.tp_size, int) and server_args.tp_size > 0):
        raise LaunchError(f"--tp-size must be a positive integer, not {server_args.tp_size!r}")
    _check_data_parallelism(server_args)
    if server_args.tokenizer_worker_num > 1 and (server_args.api_key or server_args.admin_api_key):
        raise LaunchError("SGLang checks no API key with a --tokenizer-worker-num above 1: leave one of them out")
    if server_args.nebula_lease_rounds == 1 and server_args.nebula_overlap == "on":
        raise LaunchError("--nebula-overlap on needs leases of more than one round: raise --nebula-lease-rounds")
    if server_args.nebula_drafter == "model+ngram" and lease_rounds(given) == 1:
        raise LaunchError("--nebula-drafter model+ngram needs leases of more than one round")
    _check_timeout("watchdog_timeout", server_args.watchdog_timeout)
    if server_args.nebula_length_aware == "off" and "nebula_length_predictor" in given:
        raise LaunchError("--nebula-length-predictor has no use with --nebula-length-aware off")
    needs_model = (
        mode == "nebula" and server_args.nebula_drafter != "ngram" and not stock and head not in ("EAGLE", "NEXTN")
    )
    if needs_model and not server_args.speculative_draft_model_path:
        raise LaunchError(
            "--spec-mode nebula needs a draft model: add --speculative-draft-model-path, or --nebula-drafter ngram"
        )
    for name in ("model_path", "speculative_draft_model_path"):
        path = str(given.get(name))
        if path.startswith(("/", ".")) and not os.path.exists(path):
            raise LaunchError(f"{flag_name(name)} {path} does not exist")
    if server_args.grammar_backend == "outlines":
        raise LaunchError("--grammar-backend outlines cannot roll back proposals; use xgrammar or llguidance")


def chain_depth(server_args: Any, head: str | None) -> int:
    """The most proposals in a round of our own."""
    given = given_flags(server_args)
    if server_args.spec_mode == "spexis":
        if not (isinstance(server_args.pp_size, int) and server_args.pp_size > 1):
            raise LaunchError(f"--spec-mode spexis needs a --pp-size of 2 or more, not {server_args.pp_size!r}")
        _check_nodes(server_args)
        return server_args.pp_size - 1
    if given.get("speculative_eagle_topk", 1) != 1:
        raise LaunchError("--speculative-eagle-topk must be 1: a lookup proposes a chain, not a tree")

    width = given.get("speculative_num_draft_tokens")
    default = DEFAULT_DEPTH if given.get("nebula_depth") == "fixed" else ADAPTIVE_DEPTH
    depth: int = given.get("speculative_num_steps", default if width is None else width - 1)
    depth = block_depth(server_args) if head == "DFLASH" else depth
    if not 1 <= depth <= MAX_DEPTH:
        raise LaunchError(f"--speculative-num-steps must be from 1 to {MAX_DEPTH}, not {depth}")
    if width not in (None, depth + 1):
        raise LaunchError("--speculative-num-draft-tokens must be --speculative-num-steps plus 1")
    return depth


def stated_targets(server_args: Any) -> int | None:
    """Without data-parallel attention, SGLang's `--dp-size` is a number of whole copies of the model."""
    is_copies = server_args.dp_size > 1 and not server_args.enable_dp_attention
    count: int | None = server_args.dp_size if is_copies else server_args.nebula_target_workers
    return count


def _check_nodes(args: Any) -> None:
    ranks = args.pp_size * args.tp_size
    if not (isinstance(args.nnodes, int) and args.nnodes > 0 and ranks % args.nnodes == 0):
        raise LaunchError(f"--nnodes must divide the {ranks} ranks of --pp-size and --tp-size, and is {args.nnodes!r}")
    if args.node_rank not in range(args.nnodes):
        raise LaunchError(f"--node-rank must be from 0 to {args.nnodes - 1}, not {args.node_rank!r}")
    if (args.nnodes > 1) != bool(args.dist_init_addr):
        raise LaunchError("--dist-init-addr and an --nnodes above 1 need each other")


def _check_data_parallelism(args: Any) -> None:
    if not (isinstance(args.dp_size, int) and args.dp_size > 0):
        raise LaunchError(f"--dp-size must be a positive integer, not {args.dp_size!r}")
    if args.nebula_target_workers not in (None, stated_targets(args)):
        raise LaunchError("--dp-size and --nebula-target-workers both set the number of targets: leave one out")
    replicas = args.dp_size if args.enable_dp_attention else args.attn_dp_size or 1
    if args.tp_size % replicas:
        raise LaunchError(f"data-parallel attention cannot divide --tp-size {args.tp_size} into {replicas} groups")


def _check_value(name: str, value: Any) -> None:
    """`sgl.Engine` takes its arguments without argparse's checks."""
    if name == "nebula_lease_rounds" and not (isinstance(value, int) and value > 0):
        raise LaunchError(f"{flag_name(name)} must be auto or a positive integer, not {value!r}")
    hint = get_type_hints(NebulaServerArgs)[name]
    kind = hint if get_origin(hint) in (Literal, None) else get_args(hint)[0]
    if get_origin(kind) is Literal and value not in get_args(kind):
        raise LaunchError(f"{flag_name(name)} must be one of {', '.join(get_args(kind))}, not {value!r}")
    least = int(name != "nebula_draft_priority")
    if kind is int and not (isinstance(value, int) and value >= least):
        raise LaunchError(f"{flag_name(name)} must be {'' if least else '0 or '}a positive integer, not {value!r}")
    if name in ("spexis_drop_share", "nebula_draft_share"):
        if not (isinstance(value, int | float) and 0 <= value <= 1):
            raise LaunchError(f"{flag_name(name)} must be from 0 to 1, not {value!r}")
    elif kind is float:
        _check_timeout(name, value)


def _check_timeout(name: str, value: Any) -> None:
    if not (isinstance(value, int | float) and value >= _SHORTEST_TIMEOUT_S):
        raise LaunchError(f"{flag_name(name)} must be at least {_SHORTEST_TIMEOUT_S} s, not {value!r}")
