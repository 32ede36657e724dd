"""The long chaos run: python -m tests.chaos"""

import argparse
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.chaos.checker import overlaps, violations
from tests.chaos.faults import STAGES, run

parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
parser.add_argument("--store", choices=STAGES, action="append", help="default: each in turn")
parser.add_argument("--rounds", type=int, default=2, help="times through the faults (default: 2)")
parser.add_argument("--graphs", type=int, default=40, help="of five tasks each (default: 40)")
parser.add_argument("--switch-off", choices=["claim", "lease"], help="to see the checker fail")
options = parser.parse_args()

failed = False
for stage in options.store or STAGES:
    folder, began = Path(tempfile.mkdtemp(prefix="chaos-")), time.monotonic()
    evidence = run(
        stage, folder, graphs=options.graphs, rounds=options.rounds, switch_off=options.switch_off
    )
    statuses = Counter(str(record.status) for record in evidence.history)
    print(f"{stage}: {len(evidence.attempts):,} runs in {time.monotonic() - began:.0f} s")
    print("  records:", ", ".join(f"{n:,} {status}" for status, n in statuses.most_common()))
    print("  overlaps by a frozen holder:", sum(excused for *_, excused in overlaps(evidence)))
    found = violations(evidence)
    for kind, cases in found.items():
        print(f"  VIOLATION, {kind}: {len(cases):,}", *cases[:3], sep="\n    ")
    if found:
        failed = True
        print("  The logs are in", folder)
    else:
        print("  no violations")
        shutil.rmtree(folder)
sys.exit(failed)
