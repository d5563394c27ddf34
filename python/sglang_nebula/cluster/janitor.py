"""Removes files after their owners have gone, even by SIGKILL."""

import subprocess
from collections.abc import Iterable

# In the background of a session of its own, where killing the server's tree or group does not reach it.
_SCRIPT = """trap '' HUP INT TERM; exec 3<&0; (read -r _ <&3; rm -rf -- "$@") &"""


def remove_at_end_of(pipe: int, paths: Iterable[str]) -> None:
    """Remove the absolute `paths` once every process has closed the writing end of `pipe`."""
    subprocess.run(
        ["sh", "-c", _SCRIPT, "nebula-janitor", *paths],
        stdin=pipe,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
        check=True,
    )
