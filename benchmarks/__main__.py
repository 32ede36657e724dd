"""Prints each part's figures as a Markdown table."""

import argparse
import platform
import random
from importlib import import_module
from pathlib import Path

from benchmarks.chart import chart

PARTS = ("schedules", "ticks", "postgres", "stored", "serving", "interfaces", "operating", "growth")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="new by default")
parser.add_argument("--chart", type=Path, help="write the headline ratios to this SVG file")
options = parser.parse_args()

print(f"Seed {options.seed}, Python {platform.python_version()}, {platform.machine()}")
measured = []
for part in options.parts or PARTS:
    print(f"\n## {part.title()}\n")
    print("| Work | cronroute | Peer (ratio) | Goal |\n| --- | --- | --- | --- |")
    for row in import_module(f"benchmarks.{part}").rows(random.Random(options.seed)):
        print(row, flush=True)
        measured.append(row)
if options.chart:
    options.chart.write_text(chart(measured))
