"""Holds a request back while another prefills much of its prompt.

The host cache learns of a prompt when it has been written back. Without this, a burst of requests with one system
prompt would have it computed by every target.
"""

from sglang_nebula.policy.router.records import Request
from sglang_nebula.protocol.leases import BLOCK_TOKENS

_Key = tuple[int, bytes]  # a rank, and the hash of a prefix


class Followers:
    """A follower shares half of what its leader has to compute. It follows only once, so it cannot starve."""

    def __init__(self) -> None:
        self._by_key: dict[_Key, list[Request]] = {}
        self._leaders: dict[Request, _Key] = {}

    def follows(self, request: Request, num_cached_tokens: int) -> bool:
        """Whether a newly admitted request should wait. If not, later ones may wait for it."""
        tokens, hashes, first = request.tokens, request.lane.hashes, num_cached_tokens // BLOCK_TOKENS + 1
        for block in range(first, (len(tokens) - 1) // BLOCK_TOKENS + 1) if request.reuses_prompt else ():
            if (followers := self._by_key.get((request.rank, hashes.before(block, tokens)))) is not None:
                followers.append(request)
                return True
        if (halfway := (num_cached_tokens + len(tokens)) // 2 // BLOCK_TOKENS) >= first:
            key = request.rank, hashes.before(halfway, tokens)
            if key not in self._by_key:
                self._leaders[request], self._by_key[key] = key, []
        return False

    def release(self, leader: Request) -> list[Request]:
        """Its prompt is on the host, or will not be soon. Returns those that followed it."""
        key = self._leaders.pop(leader, None)
        return self._by_key.pop(key) if key else []
