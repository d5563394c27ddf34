"""An emulated network: it passes one TCP connection on, with every byte delayed in both directions."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue


def relay(endpoint: str, delay_s: float) -> str:
    """Returns an endpoint to connect to in place of `endpoint`."""
    host, port = endpoint.removeprefix("tcp://").split(":")
    listener = socket.create_server((host, 0))

    def join() -> None:
        with listener:
            near, far = listener.accept()[0], socket.create_connection((host, int(port)))
        for source, sink in ((near, far), (far, near)):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            in_flight: SimpleQueue[tuple[float, bytes]] = SimpleQueue()
            _in_background(_collect, source, in_flight, delay_s)
            _in_background(_deliver, in_flight, sink)

    relayed = f"tcp://{host}:{listener.getsockname()[1]}"
    _in_background(join)
    return relayed


def _in_background(function: Callable[..., None], *args: object) -> None:
    threading.Thread(target=function, args=args, daemon=True).start()


def _collect(source: socket.socket, in_flight: SimpleQueue[tuple[float, bytes]], delay_s: float) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            in_flight.put((time.monotonic() + delay_s, data))


def _deliver(in_flight: SimpleQueue[tuple[float, bytes]], sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while True:
            due, data = in_flight.get()
            time.sleep(max(due - time.monotonic(), 0.0))
            sink.sendall(data)
