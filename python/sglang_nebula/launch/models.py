"""One stage's model as the launcher plans for it: its workers' flags, and what it takes of their memory."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sglang_nebula.cluster.budget import GIB, Footprint
from sglang_nebula.compat.configs import (
    footprint,
    has_only_full_attention,
    has_sliding_window,
    load_config,
    most_dispatched_tokens,
)
from sglang_nebula.compat.flags import flag_name
from sglang_nebula.compat.layouts import keeps_checkpoints_apart, layout_of, with_head
from sglang_nebula.errors import LaunchError
from sglang_nebula.kv.layout import Kept, LayerGroup, Layout
from sglang_nebula.launch.settings import plain_backend
from sglang_nebula.profiles.architecture import STATE_RATIO, STATES_CACHED, WINDOW_RATIO
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage

_STATES_DRAFTING = 2  # its own and a spare copy


def read_model(stage: Stage, args: Any, given: dict[str, Any], flags: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Its config, and `flags` with those that depend on it."""
    config = load_config(flags)
    if stage is DRAFT and getattr(config.hf_config, "quantization_config", None) is None:
        flags = flags | {"quantization": args.speculative_draft_model_quantization}  # by default, the target's
    if config.is_hybrid_swa and not config.full_attention_layer_ids:  # an arena is indexed by a layer that keeps all
        flags = flags | {"disable_hybrid_swa_memory": True}
    if stage is DRAFT and has_only_full_attention(config):
        # Our rounds are fastest with pages of one token, which the newest backends do not have.
        flags = {"attention_backend": plain_backend(args, given)} | flags
    if stage is TARGET and has_sliding_window(config) and args.device != "cpu":
        flags = flags | _backend_for_windows(args, given)
    if stage is TARGET and (is_apart := keeps_checkpoints_apart(config, args)) is not None:
        # Otherwise the radix cache copies a request's own state, which the next step must not have moved on.
        strategy = {"mamba_radix_cache_strategy": "extra_buffer" if is_apart else "no_buffer"}
        flags = flags | strategy | ({} if is_apart else {"disable_overlap_schedule": True})
    return load_config(flags), flags


def _backend_for_windows(args: Any, given: dict[str, Any]) -> dict[str, str]:
    """In a verification, SGLang's FlashInfer backend lets the later tokens see further back than their window."""
    names = "attention_backend", "prefill_attention_backend", "decode_attention_backend"
    for name in (each for each in names if given.get(each) == "flashinfer"):
        raise LaunchError(f"{flag_name(name)} flashinfer cannot verify a sliding window exactly: use triton or fa3")
    may_be_chosen = args.attention_backend == "flashinfer" or "use_ray" in given
    return {"attention_backend": "triton"} if may_be_chosen and "attention_backend" not in given else {}


@dataclass(frozen=True)
class PlannedModel:
    stage: Stage
    config: Any
    flags: dict[str, Any]
    ranks: int
    width: int  # of a verification
    head: Any = None  # the config of the model of one of SGLang's own drafters, inside this one's workers
    feature_bytes: int = 0  # of each token on each rank, for a head on the drafters

    @property
    def replicas(self) -> int:
        """With data-parallel attention, the groups of ranks that each have requests of their own."""
        return int(self.flags.get("attn_dp_size", 1))

    @cached_property
    def layout(self) -> Layout:
        own = layout_of(self.config, self.flags, ranks := self.ranks // self.replicas)
        if self.feature_bytes:
            return replace(own, groups=(*own.groups, LayerGroup(Kept.ALL, 1, self.feature_bytes)))
        return own if self.head is None else with_head(own, self.head, self.flags, ranks)

    @property
    def num_arenas(self) -> int:
        return self.ranks // self.replicas if self.layout.is_split else 1

    @property
    def slot_bytes(self) -> int:
        """Of device memory, for each token that a pool holds. Sliding-window layers have rows for only a share."""
        ratio = self.flags.get("swa_full_tokens_ratio") or WINDOW_RATIO
        return self.layout.bytes_of(Kept.ALL) + int(self.layout.bytes_of(Kept.WINDOW) * ratio)

    @property
    def request_bytes(self) -> int:
        """Of recurrent state, for each request that can run. A verification notes the state after each token."""
        return self.layout.bytes_of(Kept.STATE) * (self._num_states + self.width * (self.stage is TARGET))

    @property
    def offloaded_bytes(self) -> int:
        """Of one rank's weights, which stay in host memory."""
        flags, weights = self.flags, self._whole.weight_bytes // self.ranks
        if (group := flags.get("offload_group_size", -1)) > 0:
            return int(weights * min(flags.get("offload_num_in_group", 1) / group, 1))
        return min(int(flags.get("cpu_offload_gb", 0) * GIB), weights)

    @property
    def weight_bytes(self) -> int:
        """On one rank's device. A head that runs alone has a copy of the target's embeddings."""
        config = self.config
        borrowed = config.vocab_size * config.hidden_size * config.dtype.itemsize if config.is_draft_model else 0
        return int(self._whole.weight_bytes // self.ranks - self.offloaded_bytes + borrowed)

    def footprint(self, requested_tokens: int | None) -> Footprint:
        """Recurrent state takes a fixed room if the user has sized it, and otherwise grows with the pool."""
        fixed = self._stated_rows * self.request_bytes
        token_bytes = self.slot_bytes + (0 if fixed else self._state_bytes_per_token)
        sizes = Footprint(self.weight_bytes + fixed, token_bytes, requested_tokens, self.ranks)
        return replace(sizes, host_token_bytes=self.num_arenas * self.layout.token_bytes, replicas=self.replicas)

    def most_rows(self, pool_tokens: int) -> int:
        """SGLang gives a pool one row for every two tokens at most, and each row needs its recurrent state."""
        most = pool_tokens // 2
        if dispatched := most_dispatched_tokens(self.flags):  # a pass has a token for each row, or a chain with state
            most = min(most, dispatched * self.ranks // self.replicas // (self.width if self.request_bytes else 1))
        if not self.request_bytes:
            return most
        return min(self._stated_rows or max(pool_tokens * self._state_bytes_per_token // self.request_bytes, 1), most)

    def row_flags(self, rows: int) -> dict[str, Any]:
        """SGLang divides these among the replicas."""
        flags = {"max_running_requests": rows * self.replicas}
        if self.request_bytes:
            flags["max_mamba_cache_size"] = max(rows, self._stated_rows) * self._num_states * self.replicas
        return flags | ({"disable_radix_cache": True} if self.request_bytes and self.stage is DRAFT else {})

    @cached_property
    def _whole(self) -> Footprint:
        return footprint(self.config, self.flags, None)

    @property
    def _num_states(self) -> int:
        return STATES_CACHED if self.stage is TARGET else _STATES_DRAFTING

    @property
    def _stated_rows(self) -> int:
        stated = self.flags.get("max_mamba_cache_size")
        return max(stated // self.replicas // self._num_states, 1) if stated else 0

    @property
    def _state_bytes_per_token(self) -> int:
        ratio = self.flags.get("mamba_full_memory_ratio") or STATE_RATIO
        return int(self.slot_bytes * ratio) if self.request_bytes else 0
