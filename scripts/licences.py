"""Fails if a crate in the binary has no permissive licence, and otherwise prints every crate's notices."""

import json
import re
import subprocess
import sys
from pathlib import Path

PERMISSIVE = {"0BSD", "Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "ISC", "MIT", "Unicode-3.0", "Unlicense", "Zlib"}


def cargo(words: str) -> str:
    return subprocess.run(["cargo", *words.split(), "--locked"], check=True, stdout=subprocess.PIPE, text=True).stdout


def is_permissive(expression: str) -> bool:
    required = expression.replace(" WITH LLVM-exception", "").split(" AND ")
    return all(PERMISSIVE & {name.strip("() ") for name in re.split(" OR |/", choice)} for choice in required)


def main() -> None:
    linked = {tuple(line.split()[:2]) for line in cargo("tree --edges normal --prefix none").splitlines()}
    for crate in json.loads(cargo("metadata --format-version 1 --filter-platform host-tuple"))["packages"]:
        if (crate["name"], f"v{crate['version']}") not in linked:
            continue
        if not is_permissive(crate["license"] or ""):
            sys.exit(f"{crate['name']} has the licence {crate['license']}, which is not in {__file__}")
        print(f"==== {crate['name']} {crate['version']}: {crate['license']}\n")
        for file in sorted(Path(crate["manifest_path"]).parent.iterdir()):
            if file.is_file() and file.name.upper().startswith(("LICEN", "COPYING", "NOTICE", "UNLICENSE")):
                print(file.read_text(errors="replace"))


if __name__ == "__main__":
    main()
