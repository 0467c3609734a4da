"""Finds our binary. `PATH` and the name `agentnode` are no use, since two other packages have that command."""

import functools
import os
from pathlib import Path

from ._errors import Error

PACKAGE = "agentnode-sandbox"


def find_binary() -> str:
    return os.environ.get("AGENTNODE_BINARY") or _installed()


@functools.cache
def _installed() -> str:
    # Importing this takes longer than starting a sandbox.
    from importlib import metadata

    site = Path(__file__).parent.parent
    # `pip install --target` puts it here, and records another place.
    places = [site / "bin" / PACKAGE]
    for installed in metadata.distributions(name=PACKAGE):
        places += [Path(file.locate()) for file in installed.files or [] if file.name == PACKAGE]
    for place in places:
        if place.is_file():
            return str(place.resolve())
    raise Error("not_installed", "the agentnode binary is missing", f"install {PACKAGE} again, or set AGENTNODE_BINARY")
