"""Errors that are the user's to fix."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class LaunchError(ValueError):
    """The server cannot start as asked. The message has one line for each fault."""


class UnsupportedError(ValueError):
    """A request needs something that neither `--spec-mode` has. SGLang answers a ValueError with a 400."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"{feature} is not supported with --spec-mode")


def refuse_launch(faults: Iterable[str]) -> None:
    """With all of them, if there are any."""
    if lines := list(dict.fromkeys(faults)):
        raise LaunchError(
            lines[0] if len(lines) == 1 else "\n  ".join([f"the flags have {len(lines)} faults:", *lines])
        )


@contextmanager
def as_launch_error(context: str) -> Iterator[None]:
    """Turn a library's failure, of whatever type and length, into one line."""
    try:
        yield
    except Exception as error:
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise LaunchError(f"{context}: {reason}") from error
