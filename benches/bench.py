"""Measures agentnode beside its baselines: bench.py AGENTNODE TARGET_DIR [PART...]

Prints a table, and writes bench.json and bench.svg into TARGET_DIR. Exits 1 if a row misses its target.
"""

from __future__ import annotations

import json
import math
import sys
import tempfile
from html import escape
from pathlib import Path
from typing import Any

import cluster
import growth
import landing
import live
import native
import programs
import rows
import steps
from measure import Machine

SPEED = [rows.start_up, rows.tool, rows.model_call, rows.download, rows.workspace, rows.many]
OTHERS = [growth.memory, growth.growth, landing.landing, live.live, live.setup, cluster.cluster]
PARTS = {part.__name__: part for part in (*native.PARTS, *programs.PARTS, *steps.PARTS, *SPEED, *OTHERS)}
HEAD = "| Work | Median | p99 | Baseline | Median | p99 | Ratio | Target | |\n|---|--:|--:|---|--:|--:|--:|--:|---|"


def line(row: dict[str, Any]) -> str:
    def figures(prefix: str) -> str:
        median, p99 = (
            f"{it:,.0f}" if it >= 100 else f"{it:.3g}" for it in (row[prefix + "median"], row[prefix + "p99"])
        )
        return f"{median} {row['unit']} | {p99 if row['samples'] > 1 and not row['at_least'] else ''}"

    target = f"{'≥' if row['at_least'] else '≤'} {row['target']}"
    cells = (row["work"], figures(""), row["baseline"], figures("baseline_"), f"{row['ratio']:.3f}", target)
    return f"| {' | '.join(cells)} | {'met' if row['met'] else 'MISSED'} |"


def chart(summaries: list[dict[str, Any]]) -> str:
    """For each row, agentnode's cost as a bar, where the baseline's is 1. The scale is logarithmic."""
    left, decade, step = 340, 130, 26
    height, marks = step * len(summaries) + 50, []

    def x(ratio: float) -> float:
        return left + decade * max(0, math.log10(ratio) + 2)

    for place, row in enumerate(summaries):
        ratio, target = (1 / it if row["at_least"] else it for it in (row["ratio"], row["target"]))
        y = 30 + place * step
        marks += [
            f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{escape(row["work"].replace("`", ""))}</text>',
            f'<rect x="{left}" y="{y}" width="{x(ratio) - left:.1f}" height="18" fill="#2a78b5"/>',
            f'<path d="M{x(target):.1f} {y - 2}v22" stroke="#c2410c" stroke-width="2"/>',
            f'<text x="{max(x(ratio), x(target)) + 6:.1f}" y="{y + 13}">{ratio:.2g}</text>',
        ]
    legend = "the baseline is 1, on a logarithmic scale; red marks the target"
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="800" height="{height}" font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            f'<path d="M{x(1):.1f} 22v{height - 40}" stroke="#888" stroke-dasharray="3"/>',
            f'<text x="790" y="16" text-anchor="end">{legend}</text>',
            *marks,
            "</svg>\n",
        ]
    )


def main() -> int:
    binary, target = (Path(word).resolve() for word in sys.argv[1:3])
    summaries, charted = [], []
    print(HEAD, flush=True)
    for name in sys.argv[3:] or [name for name in PARTS if name != "cluster"]:
        with tempfile.TemporaryDirectory() as root:
            machine = Machine(binary, target / "state/images.json", Path(root))
            if PARTS[name] in native.PARTS:
                machine.use_native_engine()
            try:
                for row in PARTS[name](machine, target):
                    summaries.append(row.summary() | {"part": name})
                    charted += summaries[-1:] if PARTS[name] in native.PARTS else []
                    print(line(summaries[-1]), flush=True)
            finally:
                machine.close()
    (target / "bench.json").write_text(json.dumps(summaries, indent=2) + "\n")
    (target / "bench.svg").write_text(chart(charted))
    return int(not all(row["met"] for row in summaries))


if __name__ == "__main__":
    sys.exit(main())
