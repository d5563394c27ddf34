"""Errors that are the user's to fix."""


class LaunchError(ValueError):
    """The server cannot start as asked. The message is one line."""


class UnsupportedError(ValueError):
    """A request needs something that `--spec-mode nebula` lacks. SGLang answers a ValueError with a 400."""

    def __init__(self, feature: str) -> None:
        super().__init__(f"{feature} is not supported with --spec-mode nebula")
