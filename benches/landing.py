"""What a large history costs a turn, and a large merge an apply."""

from __future__ import annotations

import os
import statistics
from collections.abc import Iterator
from pathlib import Path

from measure import Machine, Row
from rows import make_repository

COMMIT = "git -c user.name=b -c user.email=b@localhost -c gc.auto=0 commit -qm"
CHANGED_LINES = 50_000
BLOB_MEGABYTES = 200


def merge(machine: Machine, _: Path) -> Iterator[Row]:
    """The turn changes every other line of a file, and the user its first."""
    lines = (f"old {number} is the number of this line\nkept {number}\n" for number in range(CHANGED_LINES))
    base = "first\nbetween\n" + "".join(lines)
    ours = base.replace("first", "the user's", 1)
    versions = {"ours": ours, "base": base, "theirs": base.replace("old", "new")}
    for name, text in versions.items():
        (machine.root / name).write_text(text)
    file = machine.project / "file"
    file.write_text(base)
    machine.run(["sh", "-ec", f"git init -q; git add -A; {COMMIT} all"])
    machine.agentnode("run", "--workspace=.", "--", "sed", "-i", "s/old/new/", "file")
    file.write_text(ours)

    row = Row(f"`apply` with a merge, {CHANGED_LINES:,} changed lines", "`git merge-file`", "ms", 2)
    for _round in range(16):
        (machine.root / "ours").write_text(ours)
        row.theirs.append(
            machine.milliseconds(lambda: machine.run(["git", "-C", machine.root, "merge-file", *versions]))
        )
        row.ours.append(machine.milliseconds(lambda: machine.agentnode("apply")))
        assert file.read_text() == (machine.root / "ours").read_text() != ours, "the two merges differ"
        machine.agentnode("undo")
    # The first round only warms the caches.
    del row.ours[0], row.theirs[0]
    yield row


def history(machine: Machine, _: Path) -> Iterator[Row]:
    """Two repositories with the same files and commits, but for the size of a file that was deleted."""
    small, large = machine.another("without"), machine.another("with")
    for on, size in ((small, 1), (large, BLOB_MEGABYTES * 10**6)):
        make_repository(on, 100)
        (on.project / "blob").write_bytes(os.urandom(size))
        on.run(["sh", "-ec", f"git add blob; {COMMIT} add; git rm -q blob; {COMMIT} remove; git gc -q"])
    peaks: dict[Machine, list[float]] = {small: [], large: []}

    def turn(on: Machine) -> None:
        on.run(["/usr/bin/time", "-f%M", f"-o{on.root}/peak", on.binary, "run", "--workspace=.", "--", "true"])
        peaks[on].append(int((on.root / "peak").read_text()) / 1000)

    try:
        row = Row(f"A second turn, {BLOB_MEGABYTES} MB blob in the history", "without the blob", "ms", 1.5)
        yield machine.interleave(row, 7, lambda: turn(large), lambda: turn(small))
        ours, theirs = ([statistics.median(peaks[on][1:])] for on in (large, small))
        yield Row(row.work, row.baseline, "MB", row.target, ours=ours, theirs=theirs)
    finally:
        small.close()
        large.close()


def landing(machine: Machine, tools: Path) -> Iterator[Row]:
    yield from merge(machine, tools)
    yield from history(machine, tools)
