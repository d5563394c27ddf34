"""Token ids as a packed array, which costs one memory copy to send however long it is."""

from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    Tokens = array[int]
else:
    Tokens = array

TOKEN_BYTES = 8


def pack(tokens: Iterable[int] = ()) -> Tokens:
    return array("q", tokens)


def encode_tokens(value: Any) -> object:
    """A msgspec `enc_hook`. Any other sequence that msgpack does not know goes as a list."""
    return value.tobytes() if isinstance(value, array) else list(value)


def decode_tokens(kind: type, value: object) -> Tokens:
    """A msgspec `dec_hook`."""
    if kind is not array or not isinstance(value, bytes):
        raise TypeError(f"expected the bytes of a {kind.__name__}")
    return array("q", value)
