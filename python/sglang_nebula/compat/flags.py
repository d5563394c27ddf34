"""SGLang's ServerArgs with our flags, for `launch_server`, `sglang serve`, `--config` and `sgl.Engine`."""

import argparse
import sys
from typing import Annotated, Any, Literal

from sglang.srt.arg_groups.arg_utils import Arg
from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view
from sglang.srt.server_args import ServerArgs

from sglang_nebula.compat.secrets import hide_in_command, hide_in_flags
from sglang_nebula.draft_port.settings import DRAFT_PRIORITY, DRAFT_SHARE
from sglang_nebula.errors import LaunchError, refuse_launch
from sglang_nebula.policy.router.supervisor import Limits
from sglang_nebula.policy.settings import MAX_RUNNING_REQUESTS


def _on_or_off(text: str) -> str:
    """YAML reads an unquoted `on` or `off` as a boolean, which SGLang passes on from `--config` as one of these."""
    return {"true": "on", "false": "off"}.get(text, text)


class NebulaServerArgs(ServerArgs):
    """Once this has replaced ServerArgs, SGLang derives a flag from each field."""

    spec_mode: Annotated[
        Literal["nebula", "spexis"] | None,
        Arg(help="Speculate with pools of draft and target workers (nebula), or inside a pipeline (spexis)."),
    ] = None
    nebula_drafter: Annotated[
        Literal["model", "ngram", "model+ngram"],
        Arg(help="Draft with a model, by n-gram lookup in each request's own tokens, or with both."),
    ] = "model"
    # Unset differs from a stated auto: without a placement, target workers that leave GPUs free leave them to drafters.
    nebula_draft_placement: Annotated[
        Literal["auto", "pool", "target"] | None,
        Arg(
            help="Draft on workers of their own (pool), inside each target (target), or inside targets that may also "
            "draft for each other (auto). Default: auto, which is pool with any flag for separate drafters."
        ),
    ] = None
    nebula_draft_workers: Annotated[int | None, Arg(help="Draft workers. Default: from the devices.")] = None
    nebula_target_workers: Annotated[int | None, Arg(help="Target workers. Default: from the devices.")] = None
    nebula_draft_tp_size: Annotated[int, Arg(help="The GPUs that each drafter spans, as --tp-size for a target.")] = 1
    nebula_draft_devices: Annotated[list[str] | None, Arg(help="The GPUs of each draft worker.")] = None
    nebula_target_devices: Annotated[list[str] | None, Arg(help="The GPUs of each target worker.")] = None
    nebula_draft_resources: Annotated[
        str | None, Arg(help="With --use-ray, the Ray resources of each drafter besides its GPUs, in JSON.")
    ] = None
    nebula_target_resources: Annotated[str | None, Arg(help="The same for each target.")] = None
    nebula_host: Annotated[
        str | None, Arg(help="With --use-ray, the address at which workers reach this machine. Default: loopback.")
    ] = None
    nebula_draft_batch: Annotated[int | None, Arg(help="A drafter's batch limit. Default: measured.")] = None
    nebula_target_batch: Annotated[int | None, Arg(help="A target's batch limit. Default: measured.")] = None
    nebula_draft_kv_tokens: Annotated[
        int | None, Arg(help="Tokens in each drafter's KV pool. Default: from the memory budget.")
    ] = None
    nebula_target_kv_tokens: Annotated[
        int | None, Arg(help="Tokens in each target's KV pool. Default: from the memory budget.")
    ] = None
    nebula_draft_dtype: Annotated[
        Literal["auto", "float16", "bfloat16", "float32"] | None,
        Arg(help="The draft model's dtype. Default: as --dtype."),
    ] = None
    nebula_draft_prompt_tokens: Annotated[
        int | None, Arg(help="Of a longer prompt, drafters see this many tokens of the head and tail. Default: all.")
    ] = None
    nebula_draft_port: Annotated[int | None, Arg(help="Also serve the draft model itself, on this port.")] = None
    nebula_draft_running_requests: Annotated[
        int, Arg(help="The most running requests of that port, beside --max-running-requests.")
    ] = MAX_RUNNING_REQUESTS
    nebula_draft_priority: Annotated[
        int, Arg(help="The most speculative batches before one of the draft port's. With 0, the oldest goes first.")
    ] = DRAFT_PRIORITY
    nebula_draft_share: Annotated[
        float, Arg(help="The share of a drafter's time, from 0 to 1, that the draft port gets if it wants it.")
    ] = DRAFT_SHARE
    nebula_depth: Annotated[
        Literal["adaptive", "fixed"],
        Arg(help="Choose each round's depth, from 0 to --speculative-num-steps, or always use that."),
    ] = "adaptive"
    nebula_selective: Annotated[
        Literal["auto", "on", "off"],
        Arg(
            help="Drop proposals that are not worth verifying. With auto, only if the depth is adaptive.",
            type_parser=_on_or_off,
        ),
    ] = "auto"
    nebula_overlap: Annotated[
        Literal["auto", "on", "off"],
        Arg(help="Draft while a target verifies. With auto, only when that is faster.", type_parser=_on_or_off),
    ] = "auto"
    nebula_profile: Annotated[
        str | None, Arg(help="A file from `sglang-nebula profile`. Default: measure at start-up.")
    ] = None
    nebula_lease_rounds: Annotated[
        int | str,
        Arg(
            help="The rounds after which a request returns to its stage's pool. With auto, only when a move pays.",
            type_parser=lambda text: int(text) if text.isdecimal() else text,
        ),
    ] = "auto"
    nebula_kv_restore: Annotated[
        Literal["missing", "full"], Arg(help="Restore only the KV that a worker lacks, or all of it each round.")
    ] = "missing"
    nebula_length_aware: Annotated[
        Literal["on", "off"],
        Arg(help="Delay a request when admitting it is predicted to cost more in retractions.", type_parser=_on_or_off),
    ] = "on"
    nebula_length_predictor: Annotated[
        str | None, Arg(help="A folder from `sglang-nebula train length`. Default: go by the lengths of past replies.")
    ] = None
    spexis_adapter: Annotated[
        str | None, Arg(help="A folder from `sglang-nebula train adapter`. Default: guess with the bare head.")
    ] = None
    spexis_drop_share: Annotated[
        float | None, Arg(help="The share of each step's guesses to drop, from 0 to 1. Default: from acceptance.")
    ] = None
    nebula_heartbeat_timeout: Annotated[
        float, Arg(help="Seconds of silence after which a worker is killed and restarted.")
    ] = Limits.silence_s
    nebula_start_timeout: Annotated[float, Arg(help="Seconds that a loading worker may go without progress.")] = (
        Limits.start_s
    )
    nebula_outage_timeout: Annotated[
        float, Arg(help="Seconds for which requests wait with no worker to answer them, before they get a 503.")
    ] = Limits.outage_s

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Any:
        server_args = super().from_cli_args(args)
        server_args._from_command_line = True
        return server_args

    @property
    def launch_command(self) -> str | None:
        command: str | None = super().launch_command
        return hide_in_command(command, self) if command and self._is_ours else command

    def resolved_dict(self) -> dict[str, Any]:
        """SGLang uses this only to show the flags."""
        flags: dict[str, Any] = super().resolved_dict()
        return hide_in_flags(flags, self) if self._is_ours else flags

    @property
    def _is_ours(self) -> bool:
        """The draft port's flags have no mode."""
        return bool(self.spec_mode) or hasattr(self, "_deployment")

    def resolve_once(self) -> None:
        if getattr(self, "_resolution_finished", False):
            return
        try:
            if self.spec_mode is None:
                self._refuse_stray_flags()
                super().resolve_once()
            else:
                # A server without --spec-mode should not pay for these imports.
                from sglang_nebula.launch.startup import prepare_launch

                prepare_launch(self, super().resolve_once)
        except LaunchError as error:
            if getattr(self, "_from_command_line", False):
                sys.exit(f"sglang-nebula: error: {error}")
            raise

    def _refuse_stray_flags(self) -> None:
        defaults = NebulaServerArgs(model_path="")
        stray = [name for name in NEBULA_FIELDS if getattr(self, name) != getattr(defaults, name)]
        refuse_launch(f"{flag_name(name)} needs --spec-mode {name.partition('_')[0]}" for name in stray)


NEBULA_FIELDS = tuple(NebulaServerArgs.__annotations__)


def resolved(server_args: Any) -> Any:
    """The flags as SGLang has resolved them. `server_args` itself keeps what the user gave."""
    return resolving_view(server_args)


def settle(server_args: Any, **values: object) -> None:
    """Give flags their resolved values."""
    declare_resolution(server_args, "nebula", **values)


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")
