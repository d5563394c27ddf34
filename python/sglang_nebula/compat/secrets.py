"""Hides keys and passwords wherever the flags are shown: in the log, `/server_info` and dumps."""

import re
from typing import Any

_HIDDEN = "<redacted>"
_SECRET = ("api_key", "admin_api_key", "ssl_keyfile_password")
# These hold JSON for another system, which may have its credentials.
_MAY_BE_SECRET = ("model_loader_extra_config", "hicache_storage_backend_extra_config")
_SIGN_OF_A_SECRET = re.compile(r"key|secret|passw|token|credential|auth", re.IGNORECASE)


def secrets_of(server_args: Any) -> dict[str, Any]:
    values = {name: getattr(server_args, name) for name in (*_SECRET, *_MAY_BE_SECRET)}
    return {
        name: value
        for name, value in values.items()
        if value and (name in _SECRET or _SIGN_OF_A_SECRET.search(str(value)))
    }


def hide_in_flags(flags: dict[str, Any], server_args: Any) -> dict[str, Any]:
    return flags | dict.fromkeys(secrets_of(server_args), _HIDDEN)


def hide_in_command(command: str, server_args: Any) -> str:
    """A command line, or a call of `sgl.Engine`. It goes by the values, since argparse takes abbreviated names."""
    for value in secrets_of(server_args).values():
        for text in (repr(value), str(value)):
            command = re.sub(rf"(?<=[ =]){re.escape(text)}(?=$|[ ,)])", _HIDDEN, command)
    return command
