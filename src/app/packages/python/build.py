"""Builds a package's tree inside a sealed turn, and reports the dependencies that went into it."""

from __future__ import annotations

import compileall
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path
from py_compile import PycInvalidationMode
from typing import Any

SOURCE, TREE, OWN, FILES = (Path("/tmp", name) for name in ("source", "tree", "own", "files"))
NEEDS = ("dependencies", "optionalDependencies")
MOUNTED_AT = "/pack"


def run(*command: str | Path) -> None:
    if subprocess.call(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, cwd="/tmp") != 0:
        sys.exit(1)


def pip(*arguments: str | Path) -> None:
    run(sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir", "--quiet", *arguments)


def normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def pin_of(file: Path) -> dict[str, str]:
    stem = re.sub(r"\.(tar\.\w+|tgz|zip)$", "", file.name)
    name, version = file.name.split("-")[:2] if file.suffix == ".whl" else stem.rsplit("-", 1)
    digest = hashlib.sha256()
    with file.open("rb") as content:
        while block := content.read(1 << 20):
            digest.update(block)
    return {"name": normal(name), "version": version, "sha256": digest.hexdigest()}


def requirement(pin: dict[str, str]) -> str:
    line = f"{pin['name']}=={pin['version']} --hash=sha256:{pin['sha256']}"
    # A lockfile's text must not become an option of pip's.
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]*==[\w.!+]+ --hash=sha256:[0-9a-f]{64}", line):
        sys.exit("the lockfile has a pinned dependency that is not a name, a version and a SHA-256")
    return line


def has_dependencies(wheel: Path) -> bool:
    with zipfile.ZipFile(wheel) as archive:
        return any(b"\nRequires-Dist:" in archive.read(it) for it in archive.namelist() if it.endswith("/METADATA"))


def install_with_pip(wanted: str | Path, pins: list[dict[str, str]] | None) -> list[dict[str, str]]:
    FILES.mkdir()
    if pins:
        Path("/tmp/pins.txt").write_text("\n".join(map(requirement, pins)))
        pip("download", "--no-deps", "--require-hashes", "--dest", FILES, "--requirement", "/tmp/pins.txt")
    elif pins is None and (isinstance(wanted, str) or has_dependencies(wanted)):
        pip("download", "--dest", FILES, wanted)
    files = sorted(file for file in FILES.iterdir() if not (OWN / file.name).exists())
    found = [pin_of(file) for file in files]
    if sources := [file for file in files if file.suffix != ".whl"]:
        pip("wheel", "--no-deps", "--wheel-dir", FILES, *sources)
    pip("install", "--no-index", "--only-binary=:all:", "--find-links", FILES, "--no-compile", "--target", TREE, wanted)
    return found


def build_with_python(job: dict[str, Any]) -> tuple[Any, list[str]]:
    pins, programs = [], []
    if server := job["server"]:
        pins = install_with_pip(f"{server['package']}=={server['version']}", job["pins"])
        own = (it for it in metadata.distributions(path=[str(TREE)]) if normal(it.name) == server["package"])
        programs = [point.name for it in own for point in it.entry_points if point.group == "console_scripts"]
        programs = programs or [file.name for file in TREE.glob("bin/*")]
    elif job["is_project"]:
        pip("wheel", "--no-deps", "--wheel-dir", OWN, SOURCE)
        pins = install_with_pip(next(OWN.iterdir()), job["pins"])
    else:
        shutil.copytree(SOURCE / "src" if (SOURCE / "src").is_dir() else SOURCE, TREE)
    # The tree is mounted read-only, so nothing can be compiled later.
    compileall.compile_dir(TREE, ddir=MOUNTED_AT, quiet=2, invalidation_mode=PycInvalidationMode.UNCHECKED_HASH)
    return pins, programs


def without_addresses(packages: dict[str, Any]) -> dict[str, Any]:
    """A mirror's address belongs in no lockfile, and a lockfile must not choose where npm goes."""
    return {path: {key: it for key, it in entry.items() if key != "resolved"} for path, entry in packages.items()}


def build_with_npm(job: dict[str, Any]) -> tuple[Any, list[str]]:
    if not shutil.which("npm"):
        sys.exit("the image has no npm; choose one that has, with `--image`")
    name, lock = job["server"]["package"], TREE / "package-lock.json"
    (TREE / "bin").mkdir(parents=True)
    (TREE / "package.json").write_text(json.dumps({"name": "tree", "dependencies": {name: job["server"]["version"]}}))
    if job["pins"]:
        lock.write_text(json.dumps({"lockfileVersion": 3, "packages": without_addresses(job["pins"])}))
    run("npm", "ci" if job["pins"] else "install", "--prefix", TREE, "--no-audit", "--no-fund", "--loglevel=error")
    pins = without_addresses(json.loads(lock.read_text())["packages"])
    wanted = (it for entry in pins.values() for kind in NEEDS for it in entry.get(kind, {}).values())
    aliases = {it.removeprefix("npm:").rpartition("@")[0] for it in wanted if it.startswith("npm:")}
    own, others = pins[f"node_modules/{name}"], (entry for path, entry in pins.items() if path)
    if (
        "name" in own
        or own["version"] != job["server"]["version"]
        or any("link" in it or ("name" in it and it["name"] not in aliases) for it in others)
    ):
        sys.exit("the lockfile's pins put one package in the place of another")
    programs = list(own.get("bin", {}))
    for program in programs:
        (TREE / "bin" / program).symlink_to(f"../node_modules/.bin/{program}")
    return pins, programs


def main() -> None:
    job = json.loads(sys.stdin.readline())
    os.environ["SOURCE_DATE_EPOCH"] = "1577836800"
    build = build_with_npm if job["server"] and job["server"]["manager"] == "npm" else build_with_python
    pins, programs = build(job)
    print(json.dumps({"result": {"pins": pins, "programs": sorted(programs)}}))


if __name__ == "__main__":
    main()
