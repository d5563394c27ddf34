"""The router's index of one host arena: which block holds which tokens, and which blocks may be reused.

Committed KV never changes, so blocks are only appended to. A block can be read as far as it is valid even while its
writer goes on. The arena is a cache: a request that finds no free block runs all the same, and is recomputed if it
moves.

Two kinds of model need more. A worker may have freed a sliding window's KV before it was written back, so a prefix is
of use only where the window before its end has no gap. A recurrent model goes on only from a snapshot of its state,
which a lease leaves in blocks of its own when it ends.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from dataclasses import dataclass, field
from hashlib import blake2b

from sglang_nebula.protocol.leases import BLOCK_TOKENS, HostKv
from sglang_nebula.protocol.tokens import TOKEN_BYTES, Tokens
from sglang_nebula.protocol.workers import Needs


class PrefixHashes:
    """For each block of one token sequence, a hash of all that comes before it."""

    __slots__ = ("_hashes",)

    def __init__(self, namespace: str) -> None:
        self._hashes = [blake2b(namespace.encode(errors="surrogatepass"), digest_size=16).digest()]

    def before(self, block: int, tokens: Tokens) -> bytes:
        hashes = self._hashes
        while len(hashes) <= block:
            end = len(hashes) * BLOCK_TOKENS
            hashes.append(blake2b(hashes[-1] + tokens[end - BLOCK_TOKENS : end].tobytes(), digest_size=16).digest())
        return hashes[block]

    def of_state(self, tokens: Tokens) -> bytes:
        """A name for the state after all these tokens but the last."""
        block = (len(tokens) - 1) // BLOCK_TOKENS
        rest = tokens[block * BLOCK_TOKENS : -1].tobytes()
        return blake2b(self.before(block, tokens) + rest, digest_size=16, person=b"state").digest()

    def truncate(self, num_tokens: int) -> None:
        del self._hashes[num_tokens // BLOCK_TOKENS + 1 :]


@dataclass(eq=False, slots=True)
class Block:
    id: int
    prefix: bytes = b""
    content: bytes = b""  # the tokens whose KV is valid
    writer: str | None = None  # the worker that wrote it last, whose device probably has it too
    has_writer: bool = False
    users: int = 0
    gap: int = 0  # this many of its first tokens may lack the KV of sliding-window layers


@dataclass(slots=True)
class Match:
    whole: list[Block] = field(default_factory=list)
    partial: Block | None = None
    num_tokens: int = 0
    worker: str | None = None  # one that is likely to have a good part of the tokens on its device
    state: list[Block] = field(default_factory=list)  # a snapshot after all of `num_tokens`


@dataclass(eq=False, slots=True)
class Reservation:
    """One lease's blocks. None is reused until its worker can no longer touch it."""

    blocks: list[Block]
    num_host_tokens: int
    first_own: int  # the blocks before this one are shared, and full
    borrowed: Block | None = None
    num_borrowed_tokens: int = 0
    state: list[Block] = field(default_factory=list)
    num_state_tokens: int = 0
    epoch: int = 0  # of the cache

    def describe(self) -> HostKv:
        borrowed = self.borrowed.id if self.borrowed else 0
        blocks, state = [block.id for block in self.blocks], [block.id for block in self.state]
        return HostKv(blocks, self.num_host_tokens, borrowed, self.num_borrowed_tokens, state, self.num_state_tokens)


class HostCache:
    def __init__(self, num_tokens: int) -> None:
        self.needs, self.page_size = Needs(), 1  # of the workers, once one has joined
        self._capacity = num_tokens // BLOCK_TOKENS
        self._epoch = 0  # counts the times that it has been cleared
        self._blocks: list[Block] = []
        self._empty: list[Block] = []
        self._unused: OrderedDict[Block, None] = OrderedDict()  # cached, the least recently used first
        self._by_prefix: dict[bytes, list[tuple[bytes, int]]] = {}  # contents and ids, sorted

    @property
    def num_used_tokens(self) -> int:
        return (len(self._blocks) - len(self._empty) - len(self._unused)) * BLOCK_TOKENS

    @property
    def num_evictable_tokens(self) -> int:
        return len(self._unused) * BLOCK_TOKENS

    def match(self, hashes: PrefixHashes, tokens: Tokens) -> Match:
        """The longest cached prefix, to the token. It leaves out the last token, whose logits are needed."""
        match, limit = Match(), len(tokens) - 1
        while self._by_prefix and match.num_tokens < limit:
            if not (siblings := self._by_prefix.get(hashes.before(len(match.whole), tokens))):
                break
            wanted = tokens[match.num_tokens : min(match.num_tokens + BLOCK_TOKENS, limit)].tobytes()
            # In a sorted list, the longest common prefix is with a neighbour.
            place = bisect_left(siblings, (wanted,))
            neighbours = siblings[max(place - 1, 0) : place + 1]
            count, block_id = max((_num_common(wanted, content), each) for content, each in neighbours)
            match.num_tokens += count
            if count < BLOCK_TOKENS:
                match.partial = self._blocks[block_id] if count else None
                break
            match.whole.append(self._blocks[block_id])
        match.worker = match.whole[-1].writer if match.whole else None
        if self.needs.window:
            self._end_after_whole_window(match)
        if self.needs.state_pages and match.num_tokens == limit:
            found = self._by_prefix.get(hashes.of_state(tokens), [])
            match.state = [self._blocks[each] for _, each in found] if len(found) == self._num_state_blocks else []
        return match

    def reserve(self, match: Match) -> Reservation:
        reservation = Reservation(match.whole[:], len(match.whole) * BLOCK_TOKENS, len(match.whole))
        reservation.epoch = self._epoch
        for block in match.whole:
            self._use(block)
        if partial := match.partial:
            self._use(partial)
            count = match.num_tokens % BLOCK_TOKENS
            if len(partial.content) == count * TOKEN_BYTES and not partial.has_writer:
                partial.has_writer = True
                reservation.blocks.append(partial)
                reservation.num_host_tokens += count
            else:
                reservation.borrowed, reservation.num_borrowed_tokens = partial, count
        if self.needs.state_pages:
            self._reserve_state(reservation, match)
        return reservation

    def grow(self, reservation: Reservation, num_tokens: int) -> list[int]:
        """Add blocks for that many tokens in all, as far as there are any. Returns their ids."""
        added = []
        while len(reservation.blocks) * BLOCK_TOKENS < num_tokens and (block := self._take_block()):
            block.users, block.has_writer = 1, True
            reservation.blocks.append(block)
            added.append(block.id)
        return added

    def publish(
        self,
        reservation: Reservation,
        hashes: PrefixHashes,
        tokens: Tokens,
        num_host_tokens: int,
        worker: str,
        window_gap: int = 0,
    ) -> None:
        """The copies of these positions have ended, so other requests may read them."""
        end = min(num_host_tokens, len(reservation.blocks) * BLOCK_TOKENS)
        if end <= reservation.num_host_tokens or reservation.epoch != self._epoch:
            return
        for index in range(reservation.num_host_tokens // BLOCK_TOKENS, -(-end // BLOCK_TOKENS)):
            block = reservation.blocks[index]
            block.gap = max(block.gap if block.content else 0, min(window_gap - index * BLOCK_TOKENS, BLOCK_TOKENS))
            self._unindex(block)
            block.prefix, block.writer = hashes.before(index, tokens), worker
            block.content = tokens[index * BLOCK_TOKENS : min((index + 1) * BLOCK_TOKENS, end)].tobytes()
            insort(self._by_prefix.setdefault(block.prefix, []), (block.content, block.id))
        reservation.num_host_tokens = end

    def publish_state(self, reservation: Reservation, hashes: PrefixHashes, tokens: Tokens) -> None:
        """Its snapshot has seen all these tokens but the last. It is cached as blocks are, until a lease takes it."""
        if (name := hashes.of_state(tokens)) in self._by_prefix or reservation.epoch != self._epoch:
            return
        for index, block in enumerate(reservation.state):
            block.prefix, block.content = name, index.to_bytes(TOKEN_BYTES, "big")
            self._by_prefix.setdefault(name, []).append((block.content, block.id))

    def release(self, reservation: Reservation) -> None:
        """Later blocks are released first, and so evicted first: they are useless without the earlier ones."""
        for block in reservation.blocks[reservation.first_own :]:
            block.has_writer = False
        for block in filter(None, (*reservation.state, reservation.borrowed, *reversed(reservation.blocks))):
            block.users -= 1
            if not block.users and block.content:
                self._unused[block] = None
            elif not block.users:
                self._empty.append(block)
        reservation.blocks, reservation.borrowed, reservation.state = [], None, []

    def clear(self) -> None:
        """Forget all contents. Blocks that a worker may still write stay reserved, but are never published."""
        self._epoch += 1
        for block in self._blocks:
            block.content = b""
        self._by_prefix.clear()
        self._empty += self._unused
        self._unused.clear()

    @property
    def _num_state_blocks(self) -> int:
        return -(-self.needs.state_pages // BLOCK_TOKENS)

    def _end_after_whole_window(self, match: Match) -> None:
        usable = gap_end = 0
        for index, block in enumerate(filter(None, (*match.whole, match.partial))):
            gap_end = index * BLOCK_TOKENS + block.gap if block.gap else gap_end
            end = min((index + 1) * BLOCK_TOKENS, match.num_tokens)
            usable = end if gap_end <= self.needs.window_start(end, self.page_size) else usable
        if usable < match.num_tokens:
            match.whole, match.partial, match.num_tokens = match.whole[: usable // BLOCK_TOKENS], None, usable

    def _reserve_state(self, reservation: Reservation, match: Match) -> None:
        """The lease reads the snapshot that it goes on from, and later writes its own over it."""
        for block in match.state:
            self._use(block)
            self._unindex(block)
        reservation.state, reservation.num_state_tokens = match.state, match.num_tokens if match.state else 0
        room = len(self._empty) + len(self._unused) + self._capacity - len(self._blocks)
        while len(reservation.state) < self._num_state_blocks <= room and (taken := self._take_block()):
            taken.users = 1
            reservation.state.append(taken)

    def _use(self, block: Block) -> None:
        if not block.users:
            del self._unused[block]
        block.users += 1

    def _take_block(self) -> Block | None:
        if self._empty:
            return self._empty.pop()
        if len(self._blocks) < self._capacity:
            self._blocks.append(Block(len(self._blocks)))
            return self._blocks[-1]
        if not self._unused:
            return None
        block, _ = self._unused.popitem(last=False)
        self._unindex(block)
        return block

    def _unindex(self, block: Block) -> None:
        if block.content:
            siblings = self._by_prefix[block.prefix]
            del siblings[bisect_left(siblings, (block.content, block.id))]
            if not siblings:
                del self._by_prefix[block.prefix]
            block.content = b""


def _num_common(first: bytes, second: bytes) -> int:
    """The number of tokens with which both begin."""
    shortest = min(len(first), len(second)) // TOKEN_BYTES
    if not (difference := int.from_bytes(first, "little") ^ int.from_bytes(second, "little")):
        return shortest
    return min(((difference & -difference).bit_length() - 1) // (8 * TOKEN_BYTES), shortest)
