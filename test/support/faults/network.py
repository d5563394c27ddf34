"""Virtual time, processes that can freeze or die, and the links between them."""

import heapq
import math
from collections import defaultdict
from functools import cache
from itertools import count
from types import SimpleNamespace

from sglang_nebula.cluster.sockets import Socket

_MOST_STEPS_AT_ONCE = 200


class Clock:
    def __init__(self):
        self.now = 0.0
        self._events, self._order = [], count()

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (max(time, self.now), next(self._order), action, arguments))

    def after(self, seconds, action, *arguments):
        self.at(self.now + seconds, action, *arguments)

    def run_until(self, is_done):
        while not is_done():
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)


class Process:
    """Its loop takes a `step` when something has happened to it, and at the time that the last step returned."""

    incoming = None  # the type of the messages that it takes

    def __init__(self, world):
        self.world, self.clock, self.rng = world, world.clock, world.rng
        self.is_dead = False
        self.frozen_until = 0.0
        self._due = []
        self._wake_at = math.inf
        self._stepped_at, self._num_steps = 0.0, 0

    @property
    def is_frozen(self):
        return self.clock.now < self.frozen_until

    def post(self, action, *arguments):
        """It does this before its next step."""
        self._due.append((action, arguments))
        self.wake(self.clock.now)

    def post_at(self, time, action, *arguments):
        self.clock.at(time, self.post, action, *arguments)

    def wake(self, time):
        if (time := max(time, self.clock.now, self.frozen_until)) < self._wake_at:
            self._wake_at = time
            self.clock.at(time, self._turn, time)

    def receive(self, sender, message):
        raise NotImplementedError

    def step(self, now):
        return math.inf

    def _turn(self, now):
        if now != self._wake_at or self.is_dead:
            return
        self._wake_at = math.inf
        if self.is_frozen:
            self.wake(now)
            return
        self._num_steps, self._stepped_at = self._num_steps + 1 if now == self._stepped_at else 0, now
        assert self._num_steps < _MOST_STEPS_AT_ONCE, f"progress: {self} spins"
        due, self._due = self._due, []
        for action, arguments in due:
            action(*arguments)
        self.wake(self.step(now))


@cache
def _codec(incoming):
    return Socket(SimpleNamespace(), incoming)


class Network:
    """Each link keeps its order, and has a speed of its own, so that links race."""

    def __init__(self, clock, rng, latency_s):
        self._clock, self._rng = clock, rng
        self._latency_s = defaultdict(lambda: latency_s * rng.choice([0.1, 1, 1, 3]))
        self._free_at = defaultdict(float)
        self.num_in_flight = 0  # other than heartbeats

    def stall(self, seconds):
        """One of the links that have been used."""
        link = self._rng.choice(list(self._free_at))
        self._free_at[link] = max(self._free_at[link], self._clock.now + seconds)

    def send(self, sender, receiver, message, channel="work"):
        codec, link = _codec(receiver.incoming), (sender, receiver, channel)
        decoded = codec.decode([codec.encode(message)])
        assert decoded is not None, f"typed messages: {receiver} cannot decode {message}"
        self._free_at[link] = max(self._free_at[link], self._clock.now + self._latency_s[link] * self._rng.random())
        self.num_in_flight += channel == "work"
        self._clock.at(self._free_at[link], self._deliver, link, decoded, self._clock.now)

    def _deliver(self, link, message, sent_at):
        sender, receiver, channel = link
        self.num_in_flight -= channel == "work"
        # A process takes with it what it has not yet put on the wire.
        if sent_at <= getattr(sender, "last_heard_from", math.inf):
            receiver.post(receiver.receive, sender, message)
