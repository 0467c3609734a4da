"""A model's shell command, with its stderr in its stdout."""

# The inner shell gets the command, so that its own complaints are merged too.
MERGING = 'exec 2>&1; command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1"'


def merged(command: str) -> list[str]:
    return ["sh", "-c", MERGING, "sh", command]
