"""A backend for deepagents. Its file tools need `python3` in the image."""

from __future__ import annotations

from deepagents.backends import CompositeBackend
from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from .. import Error, Sandbox
from ._shell import merged

FILE_ERRORS = {
    "file_not_found": "file_not_found",
    "permission_denied": "permission_denied",
    "is_a_directory": "is_directory",
    "not_a_directory": "invalid_path",
    "usage": "invalid_path",
}


class AgentnodeBackend(BaseSandbox):
    """Works in `sandbox`, which stays yours to close. `timeout` is for a command that names none."""

    def __init__(self, sandbox: Sandbox, *, timeout: int = 30 * 60, max_output: int = 10 << 20) -> None:
        self.sandbox = sandbox
        self._timeout = timeout
        self._max_output = max_output

    @property
    def id(self) -> str:
        return self.sandbox.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        limit = self._timeout if timeout is None else timeout
        try:
            done = self.sandbox.exec(merged(command), timeout=limit or None, max_output=self._max_output)
        except Error as error:
            # The model wrote a command that can't be started, and can write another.
            if error.code not in ("usage", "command_not_executable"):
                raise
            return ExecuteResponse(output=str(error), exit_code=126)
        note = f"\nThe command was killed after {limit} seconds." if done.timed_out else ""
        return ExecuteResponse(output=done.stdout + note, exit_code=done.exit_code, truncated=done.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        responses = []
        for path, content in files:
            try:
                self.sandbox.write_file(_whole(path), content)
                responses.append(FileUploadResponse(path=path))
            except Error as error:
                responses.append(FileUploadResponse(path=path, error=FILE_ERRORS.get(error.code, str(error))))
        return responses

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        responses = []
        for path in paths:
            try:
                responses.append(FileDownloadResponse(path=path, content=self.sandbox.read_file(_whole(path))))
            except Error as error:
                responses.append(FileDownloadResponse(path=path, error=FILE_ERRORS.get(error.code, str(error))))
        return responses


def backend_for(sandbox: Sandbox, *, timeout: int = 30 * 60, max_output: int = 10 << 20) -> CompositeBackend:
    """For `create_deep_agent`, which would otherwise save long results and old messages in the read-only root."""
    backend = AgentnodeBackend(sandbox, timeout=timeout, max_output=max_output)
    return CompositeBackend(default=backend, routes={}, artifacts_root="/tmp")


def _whole(path: str) -> str:
    if not path.startswith("/"):
        raise Error("usage", "deepagents takes only absolute paths")
    return path
