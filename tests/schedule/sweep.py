"""Every zone's clock changes from 2000 to 2040 against the oracle, then the tests at full size.

Run it with `make sweep`. With `--quick`, a change that several zones share (the same instant and
offsets) is checked in only one of them, and the tests aren't run.
"""

import argparse
import os
import random
import subprocess
import sys
from datetime import datetime
from itertools import pairwise
from zoneinfo import ZoneInfo, available_timezones

from cronroute.schedule import parse_cron
from cronroute.schedule.search.changes import changes
from tests.schedule import forms_oracle, oracle, sizes

REACH = 26 * 3600  # past the day either side of a change, where the shortcuts take over


def check_change(zone, change, rng):
    """The number of searches made around one change, and the disagreements."""
    start, end = change - REACH, change + REACH
    clock = oracle.read_clock(zone, start, end)
    old, new = datetime.fromtimestamp(change - 60, zone), datetime.fromtimestamp(change, zone)
    shift = abs(int((new.utcoffset() - old.utcoffset()).total_seconds()))
    expressions = [
        "*/30 * * * *",
        "15 0-23 * * *",
        f"{old.minute} {old.hour} * * *",
        f"{new.minute} {new.hour} * * *",
        f"{(old.minute + 1) % 60} {(old.hour + (old.minute == 59)) % 24} * * *",
        oracle.expression_near(rng, zone, change),
        oracle.expression_near(rng, zone, change),
    ]
    distances = (0, 0.5, 1, shift // 2, shift - 1, shift, shift + 1, 86400)
    probes = {change + sign * distance for distance in distances for sign in (-1, 1)}
    expressions += [forms_oracle.form_near(rng, zone, change, kind) for kind in forms_oracle.KINDS]
    faults = []
    for text in expressions:
        expected = forms_oracle.runs(text, zone, clock, start, end)
        schedule = parse_cron(text, timezone=zone)
        found = oracle.disagreements(schedule, expected, start, end, probes)
        found += forms_oracle.miscounts(schedule, expected, rng, start, end, probes)
        faults += [(zone.key, text, *fault) for fault in found]
    return len(expressions) * len(probes) * 2, faults


def check_zones(quick):
    """Whether any zone disagrees with the oracle."""
    checked = set()
    zones = sorted(available_timezones() - {"localtime"})
    change_count = searches = fault_count = 0
    for zone in map(ZoneInfo, zones):
        instants = oracle.clock_changes(zone, 2000, 2040)
        faults = []
        listed = changes(zone, range(2000, 2041))
        if instants != [change[0] for change in listed]:
            faults.append((zone.key, "the list of changes differs"))
        if any(b - a <= 6 * 86400 for a, b in pairwise(instants)):
            faults.append((zone.key, "two changes within six days"))
        wanted = [change for change in listed if not (quick and change in checked)]
        checked.update(wanted)
        for change, _, _ in wanted:
            count, found = check_change(zone, change, random.Random(f"{zone.key} {change}"))
            searches += count
            faults += found
        for fault in faults[:5]:
            print(*fault, flush=True)
        change_count += len(wanted)
        fault_count += len(faults)
    print(
        f"{len(zones)} zones, {change_count:,} changes, {searches:,} searches, "
        f"{fault_count} disagreements"
    )
    return bool(fault_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    failed = check_zones(quick)
    if failed or quick:
        return failed
    tests = ["tests/schedule", "tests/testing/test_strategies.py"]
    environment = os.environ | {sizes.VARIABLE: "1"}
    return subprocess.call([sys.executable, "-m", "pytest", "--quiet", *tests], env=environment)


if __name__ == "__main__":
    sys.exit(main())
