"""The exceptions. Each has the stable code that a receipt would."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._results import Completed


class Error(Exception):
    """A refusal or a failure. One about a file in the sandbox is also Python's own error for that."""

    def __init__(self, code: str, message: str, fix: str | None = None, retryable: bool = False) -> None:
        super().__init__(message)
        self.code = code
        """A name that never changes, such as `image_missing`."""
        self.message = message
        self.fix = fix
        self.retryable = retryable
        """Whether another try could succeed with nothing changed."""
        self.receipt: dict[str, Any] | None = None
        """That of the turn which it ended or refused."""

    def __str__(self) -> str:
        return f"{self.message}; {self.fix} [{self.code}]" if self.fix else f"{self.message} [{self.code}]"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.message), vars(self)


class CommandFailed(Error):
    """With `check=True`, for a command whose status isn't 0."""

    def __init__(self, completed: Completed) -> None:
        how = "reached its time limit" if completed.timed_out else f"exited {completed.exit_code}"
        code = "timed_out" if completed.timed_out else "command_failed"
        name, text = ("stderr", completed.stderr) if completed.stderr else ("stdout", completed.stdout)
        # `repr` escapes what a terminal would obey.
        super().__init__(code, f"the command {how}, and its {name} ends with {text[-500:]!r}")
        self.completed = completed

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.completed,), vars(self)


class FileNotFound(Error, FileNotFoundError):
    errno = errno.ENOENT


class PermissionDenied(Error, PermissionError):
    errno = errno.EACCES


class IsADirectory(Error, IsADirectoryError):
    errno = errno.EISDIR


class NotADirectory(Error, NotADirectoryError):
    errno = errno.ENOTDIR


_KINDS: dict[str, type[Error]] = {
    "file_not_found": FileNotFound,
    "command_not_found": FileNotFound,
    "permission_denied": PermissionDenied,
    "is_a_directory": IsADirectory,
    "not_a_directory": NotADirectory,
}


def error_from(described: dict[str, Any]) -> Error:
    kind = _KINDS.get(described["code"], Error)
    # As `subprocess` tells them apart.
    if described["code"] == "command_not_executable" and "there is no directory" in described["message"]:
        kind = FileNotFound
    elif described["code"] == "command_not_executable" and "ermission denied" in described["message"]:
        kind = PermissionDenied
    return kind(**described)


def has_ended() -> Error:
    return Error("turn_ended", "the sandbox is closed", "start another")
