"""ZeroMQ's CURVE: frames are encrypted, and each end proves that it holds its secret key."""

import logging

import zmq
from zmq.auth.thread import ThreadAuthenticator

logger = logging.getLogger(__name__)


class Authenticator:
    """Guards the endpoints that a socket binds from now on. By itself, CURVE would let in any key."""

    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self.admitted: dict[str, bytes] = {}  # a public key for each worker
        self._thread = ThreadAuthenticator(socket.context)
        self._thread.configure_curve_callback(credentials_provider=self)
        self._thread.start()
        self.public_key, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_server = True

    def callback(self, domain: str, key: bytes) -> bool:
        """The authenticator's thread asks this about each peer."""
        if not (is_admitted := key in self.admitted.copy().values()):
            logger.warning("Refused a connection with a key that no current worker has")
        return is_admitted

    def close(self) -> None:
        self._thread.stop()


def prove_identity(socket: zmq.Socket[bytes], server_key: bytes, secret_key: bytes) -> None:
    """Before it connects."""
    socket.curve_serverkey = server_key
    socket.curve_secretkey, socket.curve_publickey = secret_key, zmq.curve_public(secret_key)
