"""What comes back from a sandbox. It is the sandbox's word, and not to be trusted."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from ._errors import CommandFailed


@dataclass(frozen=True, repr=False)
class Completed:
    """How a command ended, and what it wrote."""

    exit_code: int
    """The command's own; 128+n after signal n; or 124 after a limit."""
    stdout_bytes: bytes
    stderr_bytes: bytes
    timed_out: bool = False
    """Whether its `timeout` ended it."""
    truncated: bool = False
    """Whether a stream was longer than `max_output`, and lost its start."""
    limit: str | None = None
    """The turn's limit that ended it: `time`, `memory`, `disk`, `budget` or `breaker`."""

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    def check(self) -> None:
        """Raises `CommandFailed` unless it exited 0."""
        if self.exit_code:
            raise CommandFailed(self)

    def __repr__(self) -> str:
        shown = f"exit_code={self.exit_code}, stdout={self.stdout[-200:]!r}, stderr={self.stderr[-200:]!r}"
        return f"{type(self).__name__}({shown})"


@dataclass(frozen=True)
class Output:
    """A piece of a command's output, as it came."""

    stream: Literal["stdout", "stderr"]
    data: bytes
    text: str = field(repr=False)
    """The same as UTF-8. A character that is split comes whole, with its last byte."""


@dataclass(frozen=True)
class FileInfo:
    path: str
    size: int
    mode: int
    """As `os.stat` gives it."""
    modified: datetime
    is_dir: bool
    """Also for a link to a directory."""
    link_target: str | None

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


@dataclass(frozen=True)
class Change:
    """A file of the workspace that a turn changed."""

    path: str
    status: Literal["added", "modified", "deleted"]
    sensitive: bool
    """Whether your machine would run or obey it by itself."""
    lines_added: int | None
    """`None` for a binary file."""
    lines_removed: int | None
