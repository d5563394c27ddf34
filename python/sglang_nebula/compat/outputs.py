"""SGLang's batch of outputs as typed msgpack. It may come from another machine, so it is never a pickle."""

from http import HTTPStatus
from typing import Any

import msgspec
import numpy as np
from sglang.srt.managers.io_struct import BatchTokenIDOutput, unwrap_from_pickle, wrap_as_pickle
from sglang.srt.observability.req_time_stats import SchedulerReqTimeStats
from sglang.srt.utils.weight_versions import WeightVersionSpan

from sglang_nebula.policy.labels import Labels
from sglang_nebula.protocol.leases import Resume
from sglang_nebula.protocol.tokens import Tokens, decode_tokens, encode_tokens, pack

_TimeStats = dict[str, float | bool | None]


def encode_other(value: Any) -> object:
    """Besides tokens, SGLang's logprobs hold NumPy's arrays, and its scalars and torch's."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.str, value.tobytes()
    return value.item() if hasattr(value, "item") else encode_tokens(value)


def decode_other(kind: type, value: Any) -> object:
    if kind is np.ndarray:
        shape, dtype, data = value
        return np.frombuffer(data, dtype).reshape(shape)
    return decode_tokens(kind, value)


_ENCODER = msgspec.msgpack.Encoder(enc_hook=encode_other)
_DECODER = msgspec.msgpack.Decoder(tuple[BatchTokenIDOutput, list[_TimeStats]], dec_hook=decode_other)


def encode_outputs(outputs: Any) -> bytes:
    for index, count in enumerate(outputs.completion_tokens if outputs.output_token_logprobs_val else ()):
        if not count:  # a request for no tokens gets the distribution of the next one, but no choice from it
            outputs.output_token_logprobs_val[index], outputs.output_token_logprobs_idx[index] = [], []
    times = [each.__getstate__() for each in unwrap_from_pickle(outputs.time_stats)]
    outputs.time_stats = None
    return _ENCODER.encode((outputs, times))


class Outputs:
    """One batch, decoded. Raises ValueError if it is malformed."""

    def __init__(self, body: bytes) -> None:
        self.message, times = _DECODER.decode(body)
        if self.message.customized_info or self.message.time_stats:
            raise ValueError("an output holds a pickle")
        self.message.time_stats = wrap_as_pickle(list(map(_time_stats, times)))
        for reason in filter(None, self.message.finished_reasons):
            if reason.get("status_code"):
                reason["status_code"] = HTTPStatus(reason["status_code"])

    def is_last(self, index: int) -> bool:
        return self.message.finished_reasons[index] is not None

    def tokens(self, index: int) -> Tokens:
        return pack(self.message.output_ids[index])

    def label(self, index: int, labels: Labels, request: int) -> None:
        """Of a last row. A target's SGLang knows only the version that it was launched with."""
        (whole,) = self.message.weight_versions[index]
        self.message.weight_versions[index] = [
            WeightVersionSpan(version=version, start=start, end=end)
            for version, start, end in labels.spans(request, whole.version, whole.end)
        ]

    def resume(self, index: int) -> Resume:
        """As it stands once the client has this row."""
        message = self.message
        hidden_states = message.output_hidden_states[index] if message.output_hidden_states else None
        return Resume(
            message.completion_tokens[index],
            message.cached_tokens[index],
            message.retraction_counts[index],
            message.spec_verify_ct[index],
            message.spec_num_correct_drafts[index],
            message.spec_num_cap_tokens[index],
            message.spec_correct_drafts_histogram[index],
            hidden_states=_ENCODER.encode(hidden_states) if hidden_states else b"",
        )


def _time_stats(state: _TimeStats) -> Any:
    stats = SchedulerReqTimeStats.__new__(SchedulerReqTimeStats)
    if state:
        stats.__setstate__(state)
    return stats
