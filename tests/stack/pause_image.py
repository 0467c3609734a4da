"""Writes the image that holds a pod's namespaces open, as `docker save` would: pause_image.py NAME"""

import hashlib
import io
import json
import platform
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

SOURCE = """
#include <signal.h>
#include <unistd.h>
static void leave(int number) { _exit(number != SIGTERM); }
int main(void) { signal(SIGTERM, leave); for (;;) pause(); }
"""


def archive(files: dict[str, bytes]) -> bytes:
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))
    return out.getvalue()


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "pause")
        subprocess.run(["cc", "-static", "-xc", "-o", program, "-"], input=SOURCE.encode(), check=True)
        layer = archive({"pause": program.read_bytes()})
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Entrypoint": ["/pause"]},
        "rootfs": {"type": "layers", "diff_ids": ["sha256:" + hashlib.sha256(layer).hexdigest()]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [sys.argv[1]], "Layers": ["layer.tar"]}]
    files = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    sys.stdout.buffer.write(archive({**files, "layer.tar": layer}))


if __name__ == "__main__":
    main()
