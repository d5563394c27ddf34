"""A worker's outputs on their way to SGLang's detokenizer, and what a failover learns of them."""

from http import HTTPStatus
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from sglang.srt.managers.io_struct import BatchTokenIDOutput, PickleWrapper, unwrap_from_pickle, wrap_as_pickle
from sglang.srt.observability.req_time_stats import SchedulerReqTimeStats
from sglang.srt.utils.weight_versions import WeightVersionSpan

from sglang_nebula.compat.outputs import encode_other, encode_outputs
from sglang_nebula.protocol.leases import Progress, Resume
from sglang_nebula.protocol.routes import ROUTER
from sglang_nebula.protocol.stage import DRAFT, TARGET, Stage
from sglang_nebula.protocol.streams import Fence, Fenced, Finished, Forget, Label, Output, Sent
from sglang_nebula.protocol.tokens import pack
from sglang_nebula.router.relay import Relay

WORKER, LENGTH = "target-0/1", {"type": "length", "length": 3}
NOTHING = Sent(pack(), None)


def batch(*runs, **columns):
    """SGLang's record, with a row for each run of new tokens."""
    size = len(runs)
    alike = {
        **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens", "no_stop_trim"), True),
        **dict.fromkeys(("read_offsets", "prompt_tokens", "reasoning_tokens"), 0),
        **{"finished_reasons": None, "decoded_texts": "", "cached_tokens": 11, "retraction_counts": 12},
        **{"spec_verify_ct": 13, "spec_num_correct_drafts": 14, "spec_num_cap_tokens": 15},
        "spec_correct_drafts_histogram": [0, 16],
    }
    fields = dict.fromkeys(BatchTokenIDOutput.__struct_fields__) | {name: [each] * size for name, each in alike.items()}
    fields |= {name: list(map(pack, runs)) for name in ("output_ids", "decode_ids")}
    fields |= {"rids": [f"rid-{row}" for row in range(size)], "completion_tokens": list(map(len, runs))}
    fields["time_stats"] = wrap_as_pickle([SchedulerReqTimeStats() for _ in runs])
    return BatchTokenIDOutput(**fields | columns)


def resume(num_sent_tokens):
    return Resume(num_sent_tokens, 11, 12, 13, 14, 15, [0, 16])


class Wired(Relay):
    """`sent` has all that it sends, in order, each with the router's address or a detokenizer's stage."""

    def __init__(self):
        self.sent = []
        detokenizers = {
            stage: SimpleNamespace(send=lambda message, stage=stage: self.sent.append((stage, message)))
            for stage in Stage
        }
        super().__init__(SimpleNamespace(send_to=lambda *pair: self.sent.append(pair)), detokenizers)

    def output(self, requests, message, peer=WORKER, stage=TARGET):
        self.receive(peer, Output(stage, requests, encode_outputs(message)))

    def fence(self, *requests, generation=1):
        """What each request's client has."""
        self.receive(ROUTER, Fence("target-0", generation, {100 + request: request for request in requests}))
        address, answer = self.sent.pop()
        assert (address, type(answer)) == (ROUTER, Fenced)
        return [answer.sent[100 + request] for request in requests]


@pytest.fixture
def relay():
    return Wired()


@pytest.mark.parametrize("stage", [TARGET, DRAFT])
def test_a_batch_reaches_its_models_detokenizer_unchanged(relay, stage):
    logprobs = {
        "input_token_logprobs_val": [[None, -0.25], []],
        "input_token_logprobs_idx": [[1, 2], []],
        "output_token_logprobs_val": [[np.float32(-0.5), -1 / 3], None],
        "output_token_logprobs_idx": [[np.int64(5), 1 << 40], None],
        "output_top_logprobs_val": [[[-0.5, -float("inf")], [-1.0, -2.0]], None],
        "output_top_logprobs_idx": [[[5, 6], [7, 8]], None],
        "output_token_ids_logprobs_val": [[[-3.0], [-4.0]], None],
        "output_token_ids_logprobs_idx": [[[9], [9]], None],
        "http_worker_ipcs": ["first", "second"],
    }
    relay.output([1, 2], batch([5, 1 << 40], [7], **logprobs), stage=stage)
    ((address, message),) = relay.sent
    assert [type(each) for each in unwrap_from_pickle(message.time_stats)] == [SchedulerReqTimeStats] * 2
    message.time_stats = None
    assert (address, message) == (stage, batch([5, 1 << 40], [7], time_stats=None, **logprobs))


def test_flat_logprobs_and_timings_arrive_too(relay):
    table, stats = np.arange(6, dtype=np.float32).reshape(2, 3), SchedulerReqTimeStats()
    stats.has_timing_data, stats.forward_entry_time = True, 12.5
    relay.output([1], batch([5], input_top_logprobs_val_flat=[table], time_stats=wrap_as_pickle([stats])))
    ((_, message),) = relay.sent
    np.testing.assert_array_equal(message.input_top_logprobs_val_flat[0], table, strict=True)
    assert unwrap_from_pickle(message.time_stats)[0].forward_entry_time == pytest.approx(12.5)


def test_a_request_for_no_tokens_gets_no_chosen_logprob(relay):
    columns = {"output_token_logprobs_val": [[-1.0], [-2.0]], "output_token_logprobs_idx": [[4], [5]]}
    relay.output([1, 2], batch([], [5], **columns))
    ((_, message),) = relay.sent
    assert (message.output_token_logprobs_val, message.output_token_logprobs_idx) == ([[], [-2.0]], [[], [5]])


def test_the_router_hears_of_an_end_before_the_client_and_the_record_goes(relay):
    abort = {"type": "abort", "message": "no", "status_code": HTTPStatus.BAD_REQUEST, "err_type": None}
    relay.output([1, 2, 3], batch([4], [5], [6]))
    relay.output([3, 2, 1], batch([7], [8], [], finished_reasons=[LENGTH, None, abort]))
    _, to_router, (_, message) = relay.sent
    assert to_router == (ROUTER, Finished([3, 1], [pack([6, 7]), pack([4])]))
    assert message.finished_reasons == [LENGTH, None, abort]
    assert message.finished_reasons[2]["status_code"] is HTTPStatus.BAD_REQUEST
    assert relay.fence(1, 2, 3) == [NOTHING, Sent(pack([5, 8]), resume(1)), NOTHING]


def test_a_fence_tells_what_each_client_has_and_silences_that_generation_alone(relay):
    relay.output([1, 2], batch([5, 6], [9]))
    relay.output([1], batch([7], completion_tokens=[3]))
    assert relay.fence(1, 2, 3) == [Sent(pack([5, 6, 7]), resume(3)), Sent(pack([9]), resume(1)), NOTHING]
    relay.sent.clear()
    relay.output([1, 2], batch([0], [0], finished_reasons=[None, LENGTH]))
    relay.receive(WORKER, Progress([], []))
    assert relay.sent == []

    relay.output([1], batch([8], completion_tokens=[4]), peer="target-0/2")
    relay.output([2], batch([3], completion_tokens=[2]), peer="target-1/1")
    relay.receive("target-0/2", Progress([], []))
    assert [address for address, _ in relay.sent] == [TARGET, TARGET, ROUTER]
    assert relay.fence(1, 2, generation=2) == [Sent(pack([5, 6, 7, 8]), resume(4)), Sent(pack([9, 3]), resume(2))]


def test_only_the_router_fences_and_forgets_and_only_a_worker_has_outputs(relay):
    relay.output([1, 2], batch([5], [6]))
    relay.receive("target-1/1", Fence("target-0", 1, {}))
    relay.receive("target-1/1", Forget([1]))
    relay.receive(ROUTER, Forget([2]))
    relay.output([1], batch([0]), peer="no generation")
    relay.output([1], batch([7]))
    assert [address for address, _ in relay.sent] == [TARGET, TARGET]
    assert relay.fence(1, 2) == [Sent(pack([5, 7]), resume(1)), NOTHING]


def versions(relay, request, num_tokens):
    """End its reply on a target that has not been fenced."""
    spans = [[WeightVersionSpan(version="launch", start=0, end=num_tokens)]]
    relay.output([request], batch([], finished_reasons=[LENGTH], weight_versions=spans), peer="target-1/1")
    return [(each.version, each.start, each.end) for each in relay.sent[-1][1].weight_versions[0]]


@pytest.mark.parametrize(
    ("starts", "num_tokens", "expected"),
    [
        ([], 9, [("launch", 0, 9)]),
        ([("b", 0)], 9, [("b", 0, 9)]),
        ([("b", 0)], 0, [("b", 0, 0)]),
        ([("b", 3), ("b", 5), ("c", 7)], 9, [("launch", 0, 3), ("b", 3, 7), ("c", 7, 9)]),
        ([("b", 3), ("launch", 3)], 9, [("launch", 0, 9)]),
        ([("b", 9)], 9, [("launch", 0, 9)]),
        ([("b", 3), ("c", 7), ("d", 2)], 9, [("launch", 0, 2), ("d", 2, 9)]),
    ],
    ids=["never", "before it", "no tokens", "around a move", "and back", "at its end", "a failover loses tokens"],
)
def test_a_reply_is_labelled_by_where_each_weight_version_began(relay, starts, num_tokens, expected):
    for version, start in starts:
        relay.receive(WORKER, Label(version, {1: start}))
    assert versions(relay, 1, num_tokens) == expected


def test_labels_outlast_a_fence_and_end_with_their_request(relay):
    relay.receive(WORKER, Label("b", {1: 2, 2: 2}))
    relay.fence(1)
    relay.receive(WORKER, Label("stale", {1: 3}))
    relay.receive(ROUTER, Forget([2]))
    assert versions(relay, 1, 4) == [("launch", 0, 2), ("b", 2, 4)]
    assert versions(relay, 1, 4) == versions(relay, 2, 4) == [("launch", 0, 4)]


def raw(**columns):
    message = batch([0], [0], **{"time_stats": None} | columns)
    return msgspec.msgpack.encode((message, [{}, {}]), enc_hook=encode_other)


MALFORMED = {
    "empty": lambda: b"",
    "cut short": lambda: raw()[:-9],
    "another type": lambda: msgspec.msgpack.encode({"rids": []}),
    "half a token": lambda: raw(output_ids=[b"1234", b"1234"]),
    "a number for tokens": lambda: raw(output_ids=[8, 8]),
    "a pickle": lambda: raw(customized_info=PickleWrapper(b"x")),
    "pickled timings": lambda: raw(time_stats=PickleWrapper(b"x")),
    "no such status": lambda: raw(finished_reasons=[None, {"type": "abort", "status_code": 7}]),
    "an array of objects": lambda: raw(input_top_logprobs_val_flat=[([1], "|O", b"12345678"), None]),
    "no counts": lambda: raw(spec_verify_ct=None),
    "a short column": lambda: raw(completion_tokens=[1]),
    "a short column after an end": lambda: raw(finished_reasons=[LENGTH]),
}


@pytest.mark.parametrize("kind", MALFORMED)
def test_a_malformed_body_is_dropped_whole_and_the_relay_goes_on(relay, caplog, kind):
    relay.output([1, 2], batch([5], [6]))
    relay.receive(WORKER, Output(TARGET, [1, 2], MALFORMED[kind]()))
    assert "Dropped a malformed output of worker target-0" in caplog.text
    relay.receive(WORKER, Output(TARGET, [1, 2], raw()))
    assert [address for address, _ in relay.sent] == [TARGET, TARGET]
    assert [each.output.tolist() for each in relay.fence(1, 2)] == [[5, 0], [6, 0]]
