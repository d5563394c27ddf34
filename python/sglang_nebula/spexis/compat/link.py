"""Hidden states from one stage to the next, on SGLang's groups of ranks."""

import warnings
from collections import deque
from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import PPProxyTensors
from sglang.srt.runtime_context import get_parallel

_USUAL = ["hidden_states", "residual"]


class Link:
    """SGLang first sends a description of the tensors, and each part of that waits for a round trip.

    Every stage knows a pass's size. So once the first pass has shown the usual two tensors, they go as one message.
    """

    def __init__(self) -> None:
        warnings.filterwarnings("ignore", "The given buffer is not writable")  # from SGLang's own send
        self._stages, self._peers = get_parallel().pp_group, get_parallel().attn_tp_group
        self._sends_one = False
        self._incoming: torch.Tensor | None = None  # of no tokens
        # No more steps are in flight than there are stages, so older sends have arrived.
        self._sends: deque[list[Any]] = deque([] for _ in range(self._stages.world_size))

    def send(self, output: Any, num_tokens: int) -> torch.Tensor:
        """It does not wait. Returns the residual stream."""
        # A graph's output is padded, and its next replay would overwrite it under the send.
        tensors = {name: tensor[:num_tokens] for name, tensor in output.tensors.items()}
        for work, _ in self._sends.popleft():
            work.wait()
        if self._sends_one:
            both = torch.stack([tensors.pop(name) for name in _USUAL])
            assert not tensors, "a pass has more to hand on than the first had"
            part = both.view(self._peers.world_size, -1)[self._peers.rank_in_group]
            self._sends.append([(torch.distributed.isend(part, self._stages.next_rank, self._group(part)), both)])
            return both[0] + both[1]
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        sends = self._stages.send_tensor_dict(tensors, all_gather_group=self._peers, async_send=True)
        self._sends.append([(each.work, each.payload) for each in sends])
        self._sends_one = self._is_usual(tensors)
        states: torch.Tensor = tensors["hidden_states"] + tensors.get("residual", 0)
        return states

    def receive(self, num_tokens: int) -> Any:
        """None on the first stage."""
        if self._stages.is_first_rank:
            return None
        if (like := self._incoming) is None:
            tensors = self._stages.recv_tensor_dict(all_gather_group=self._peers)
            self._incoming = tensors["residual"][:0].clone() if self._is_usual(tensors) else None
            return PPProxyTensors(tensors)
        part = like.new_empty(2 * num_tokens * like.shape[1] // self._peers.world_size)
        torch.distributed.recv(part, self._stages.prev_rank, self._group(part))
        both = self._peers.all_gather(part, dim=0).view(2, num_tokens, -1)
        return PPProxyTensors(dict(zip(_USUAL, both, strict=True)))

    def _is_usual(self, tensors: dict[str, torch.Tensor]) -> bool:
        if list(tensors) != _USUAL:
            return False
        states, residual = tensors.values()
        is_alike = (states.shape, states.dtype) == (residual.shape, residual.dtype)
        return is_alike and states.dim() == 2 and states.shape[1] % self._peers.world_size == 0

    def _group(self, tensor: torch.Tensor) -> Any:
        return self._stages.cpu_group if tensor.is_cpu else self._stages.device_group
