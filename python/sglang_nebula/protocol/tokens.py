"""Token ids as a packed array, which costs one memory copy to send however long it is."""

from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    Tokens = array[int]
else:
    Tokens = array

TOKEN_BYTES = 8


def pack(tokens: Iterable[int] = ()) -> Tokens:
    return array("q", tokens)
