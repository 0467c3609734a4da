"""Puts the binary into the wheel. `scripts/dist.sh` names one that is built; otherwise cargo builds it."""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


# Its type parameters differ between releases of hatchling.
class Binary(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        here = Path(self.root)
        binary = os.environ.get("WHEEL_BINARY") or compiled(here)
        platform = os.environ.get("WHEEL_PLATFORM") or sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["tag"] = f"py3-none-{platform}"
        build_data["pure_python"] = False
        # Another package may replace `agentnode`, so the binary has a name of its own.
        build_data["shared_scripts"] = {binary: "agentnode-sandbox", str(here / "python/agentnode.sh"): "agentnode"}
        if notices := os.environ.get("WHEEL_NOTICES"):
            build_data["extra_metadata"] = {notices: "THIRD-PARTY-LICENSES"}


def compiled(project: Path) -> str:
    if not shutil.which("cargo"):
        raise RuntimeError("building agentnode from its source needs Rust 1.95 or later; install that, or use a wheel")
    profile = os.environ.get("WHEEL_PROFILE", "release")
    command = ["cargo", "build", "--locked", f"--profile={profile}", "--message-format=json-render-diagnostics"]
    messages = subprocess.run(command, cwd=project, check=True, stdout=subprocess.PIPE, text=True).stdout
    built: list[str] = [path for line in messages.splitlines() if (path := json.loads(line).get("executable"))]
    return built[-1]
