"""Installs packages from conda-forge: conda.py DIR SPEC...

Debian's Python is too old for some agents, and conda-forge's runs on any image that has glibc.
"""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def main(directory: str, *specs: str) -> None:
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, directory, show_progress=False)


asyncio.run(main(*sys.argv[1:]))
# Now and then, rattler's threads crash an interpreter that is shutting down.
os._exit(0)
