"""Adds the draft port to a deployment: a second HTTP server, and drafters that also answer its requests."""

from dataclasses import replace
from typing import Any

from sglang_nebula.compat.flags import resolved
from sglang_nebula.compat.hooks import install_hooks
from sglang_nebula.compat.machine import is_free_port
from sglang_nebula.draft_port import compat
from sglang_nebula.draft_port.settings import with_port
from sglang_nebula.errors import LaunchError
from sglang_nebula.launch.deployment import Deployment, Service
from sglang_nebula.launch.planning import longest_request, plan_deployment
from sglang_nebula.launch.refusals import flag_group
from sglang_nebula.launch.settings import scheduler_flags
from sglang_nebula.launch.supported import given_flags
from sglang_nebula.protocol.stage import DRAFT, Stage

_NUM_PROCESSES = 2  # its HTTP server and its detokenizer
_MODEL_FLAGS = {"model_path", "revision", "trust_remote_code", "download_dir", "json_model_override_args"}
# Of the main port's flags for serving, all apply here but those that describe the target, or a port.
_NOT_SHARED = (
    "port",
    "sidecar",
    "served_model_name",
    "tokenizer_path",
    "chat_template",
    "hf_chat_template_name",
    "completion_template",
    "preferred_sampling_params",
    "warmups",
    "tokenizer_worker_num",
    "detokenizer_worker_num",
)
_ALSO_SHARED = {"log_level", "log_level_http", "enable_priority_scheduling", "default_priority_value"}
_TARGETS_ONLY = ("tokenizer_path", "enable_metrics", "kv_events_config")


def plan_with_draft_port(server_args: Any, depth: int, ranks: dict[Stage, int]) -> Deployment:
    args, given = resolved(server_args), given_flags(server_args)
    if (port := args.nebula_draft_port) == args.port or not is_free_port(port):
        raise LaunchError(f"--nebula-draft-port {port} is not a free port, other than --port")
    install_hooks(compat.LAUNCHER_HOOKS)
    deployment = plan_deployment(server_args, depth, ranks, other_processes=_NUM_PROCESSES)
    plan = deployment.stages[DRAFT]
    if deployment.policy.recurrent_draft:
        raise LaunchError(
            "--nebula-draft-port needs a draft model without recurrent layers: its two roles share a pool"
        )

    # Half of a drafter's slots and rows are for each role. SGLang gives a pool a row for every two tokens at most.
    flags, half = plan.server_args, plan.pool_tokens // 2
    running = min(args.nebula_draft_running_requests, half // 2)
    rows = min(2 * max(flags["max_running_requests"], running), half)
    max_length = longest_request(flags, half - half % flags["page_size"], depth, "--nebula-draft-kv-tokens, halved,")
    scheduling = {
        name: value for name, value in scheduler_flags(DRAFT, args, given, depth).items() if name not in _TARGETS_ONLY
    }
    sizes = {"max_running_requests": rows, "cuda_graph_max_bs_decode": plan.max_batch}
    plan = replace(
        plan,
        function="sglang_nebula.draft_port.worker:run",
        server_args=flags | scheduling | sizes,
        max_length=max_length,
        max_batch=min(plan.max_batch, max(rows // 4, 1)),
    )

    shared = {
        name: value
        for name, value in given.items()
        if name in _ALSO_SHARED or (flag_group(name) == "serving" and not name.startswith(_NOT_SHARED))
    }
    front = shared | {name: value for name, value in flags.items() if name in _MODEL_FLAGS}
    front |= {"port": port, "context_length": max_length}
    policy = with_port(deployment.policy, args.nebula_draft_priority, args.nebula_draft_share)
    return replace(
        deployment,
        policy=replace(policy, draft_context=max_length),
        stages=deployment.stages | {DRAFT: plan},
        max_running_requests=deployment.max_running_requests + running,
        services={DRAFT: Service(compat.PROCESS_NAME, f"{compat.__name__}:run_front", front, running)},
    )
