"""The other end of our TCP sockets, and the wire between, on this machine's loopback."""

import contextlib
import socket
import threading

import zmq
from zmq.utils.monitor import recv_monitor_message


def is_let_in(listener, connect, message):
    """Waits for the handshake's end, whichever it is. If the peer is let in, its message has arrived."""
    events = listener.socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
    connection = connect()
    connection.send(message)
    assert events.poll(10_000)
    has_joined = recv_monitor_message(events)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
    listener.socket.disable_monitor()
    events.close()
    assert listener.wait(10 if has_joined else 0.2) == has_joined
    connection.close()
    return has_joined


class Tap:
    """Passes connections on to a listener, and keeps what crosses them."""

    def __init__(self, address):
        self.seen, self.num_connections = bytearray(), 0
        self._port, self._ends = int(address.rpartition(":")[2]), []
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._server.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._ends.append(self._server)
        self.cut()

    def cut(self):
        ends, self._ends = self._ends, []
        for end in ends:
            with contextlib.suppress(OSError), end:
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = self._server.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                self._ends += ends
                self.num_connections += 1
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._pass_on, args=pair, daemon=True).start()

    def _pass_on(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.seen.extend(data)
                sink.sendall(data)
