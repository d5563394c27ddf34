"""Stand-ins that let SGLang's Scheduler run with no model, and hand out the stages' slots."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.tp_worker import TpModelWorker
from sglang.srt.mem_cache.allocator import TokenToKVPoolAllocator
from sglang.srt.mem_cache.memory_pool import KVCache
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.model_runner_components.layer_setup import ModelLayerInfo

from sglang_nebula.cluster.budget import GIB
from sglang_nebula.compat.moving import slot_table_on_host
from sglang_nebula.launch.deployment import Deployment
from sglang_nebula.protocol.stage import TARGET
from sglang_nebula.spexis.slots import FilledSlots


class PoolDescription(KVCache):
    """What SGLang reports about the KV pools. They are on the stages, so this has no buffers."""

    get_key_buffer = get_value_buffer = get_kv_buffer = set_kv_buffer = None

    def __init__(self, deployment: Deployment, dtype: torch.dtype) -> None:
        super().__init__(deployment.arena_tokens, 1, dtype, layer_num=0, device="cpu", enable_memory_saver=False)
        plan = deployment.stages[TARGET]
        self._num_bytes = deployment.arena_tokens * plan.ranks * plan.token_bytes
        self.mem_usage = self._num_bytes / GIB

    def get_kv_size_bytes(self) -> int:
        return self._num_bytes


class SlotAllocator(TokenToKVPoolAllocator):
    """SGLang frees slots on release, on eviction, and when the prefix cache finds duplicates. All come through here."""

    def __init__(self, pool: PoolDescription, filled: FilledSlots) -> None:
        self._filled = filled
        super().__init__(pool.size, pool.dtype, "cpu", pool, need_sort=False)

    def free(self, free_index: torch.Tensor) -> None:
        if slots := free_index.tolist():
            self._filled.discard(slots)
            super().free(torch.tensor(slots, dtype=torch.int64))

    def clear(self) -> None:
        self._filled.clear()
        super().clear()


class LiveBatch(ScheduleBatch):
    """SGLang's running batch, reduced to its list of requests. Admission, abort and pause all read that."""

    def filter_batch(self, keep_indices: Sequence[int]) -> None:
        self.reqs: list[Any] = [self.reqs[index] for index in keep_indices]


class HeadlessRunner(ModelRunner):
    canary_manager = attn_backend = decode_cuda_graph_runner = sliding_window_size = None
    prefill_aware_swa = False
    preloaded_weights_bytes = weight_load_mem_usage = 0

    def __init__(self, deployment: Deployment, filled: FilledSlots, **kwargs: Any) -> None:
        self._deployment = deployment
        self._filled = filled
        super().__init__(**kwargs)

    def initialize(self) -> None:
        """In place of loading a model."""
        config, deployment = self.model_config, self._deployment
        self.init_memory_saver_adapter()
        self.model = torch.nn.Module()
        self.dtype = self.kv_cache_dtype = config.dtype
        layers = config.num_hidden_layers
        self.layer_info = ModelLayerInfo(start_layer=0, end_layer=layers, num_effective_layers=layers)
        self.max_total_num_tokens = deployment.arena_tokens
        self.max_running_requests = deployment.max_running_requests
        longest = min(config.context_len, deployment.arena_tokens)
        self.req_to_token_pool = slot_table_on_host(self.max_running_requests, longest)
        self.token_to_kv_pool = PoolDescription(deployment, config.dtype)
        self.token_to_kv_pool_allocator = SlotAllocator(self.token_to_kv_pool, self._filled)
        self.init_ngram_embedding_manager()

    @property
    def logical_max_total_num_tokens(self) -> int:
        return self._deployment.arena_tokens

    def _not_needed(self, *args: Any, **kwargs: Any) -> None:
        """There is no model to prepare or check."""

    alloc_memory_pool = init_attention_backends = init_cuda_graphs = prewarm_sampling = _not_needed
    account_preloaded_weights = check_quantized_moe_compatibility = _not_needed


class HeadlessWorker(TpModelWorker):
    def __init__(self, deployment: Deployment, filled: FilledSlots, **kwargs: Any) -> None:
        self._deployment = deployment
        self._filled = filled
        super().__init__(**kwargs)

    def _init_model_runner(self) -> None:
        self._model_runner = HeadlessRunner(
            self._deployment,
            self._filled,
            model_config=self.model_config,
            mem_fraction_static=1.0,
            gpu_id=self.gpu_id,
            nccl_port=self.nccl_port,
            server_args=self.server_args,
        )

    def get_pad_input_ids_func(self) -> None:
        return None

    def get_worker_info(self) -> tuple[Any, ...]:
        """A request must fit in the stages' pools, as well as in the context."""
        info = list(super().get_worker_info())
        excess = max(info[4] - (self._deployment.stages[TARGET].max_length - 1), 0)
        info[4:6] = [max_req_len - excess for max_req_len in info[4:6]]  # in all, and of the prompt
        return tuple(info)
