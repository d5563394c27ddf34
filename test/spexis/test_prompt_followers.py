import pytest
from sglang.srt.managers.schedule_batch import Req

from sglang_nebula.spexis.compat.commit import LiveRequest
from sglang_nebula.spexis.compat.followers import Followers

PROMPT = list(range(100))


def req(tokens=PROMPT, **fields):
    made = object.__new__(Req)
    defaults = {"extra_key": None, "cache_salt": None, "priority": None, "dllm_config": None, "return_logprob": False}
    vars(made).update(defaults, origin_input_ids=tokens, prefix_len=0, **fields)
    return made


def led():
    followers = Followers()
    followers.prefilling.add(LiveRequest(req(), None))
    return followers


@pytest.mark.parametrize(
    ("waiting", "follows"),
    [
        (req([*PROMPT[:50], 0, 0]), True),
        (req([*PROMPT[:49], 0, 0]), False),
        (req([7, *PROMPT[1:]]), False),
        (req(cache_salt="other tenant"), False),
        (req(priority=5), False),
        (req(return_logprob=True, logprob_start_len=0), False),
    ],
    ids=["half", "less", "another start", "salted", "urgent", "scored"],
)
def test_a_request_waits_only_for_a_prefix_that_it_can_use(waiting, follows):
    assert led().among([waiting]) == [waiting] * follows


def test_a_request_follows_only_once():
    followers, waiting = led(), [req()]
    assert followers.among(waiting) == waiting
    followers.prefilling = led().prefilling
    assert followers.among(waiting) == []
