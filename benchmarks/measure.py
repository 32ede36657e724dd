"""Times contenders in turn, so that a busy machine slows them all alike."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, field

ROUNDS = 7

Work = Callable[[], object]
Contender = Callable[[], Work]  # sets up, untimed, and gives the work to time


@dataclass
class Row:
    work: str
    ours: float
    peers: dict[str, float] = field(default_factory=dict)  # the first is the one to beat
    target: float | None = None
    unit: str = "s"

    @property
    def ratio(self) -> float:
        return next(iter(self.peers.values())) / self.ours

    def __str__(self) -> str:
        peers = [
            f"{name} {self._show(cost)} ({cost / self.ours:.3g}x)"
            for name, cost in self.peers.items()
        ]
        goal = (
            ""
            if self.target is None
            else f"{self.target:g}x" + " MISSED" * (self.ratio < self.target)
        )
        return f"| {self.work} | {self._show(self.ours)} | {', '.join(peers)} | {goal} |"

    def _show(self, cost: float) -> str:
        if self.unit != "s":
            return f"{cost:,.0f} {self.unit}"
        scale, unit = (1, "s") if cost >= 1 else (1e3, "ms") if cost >= 1e-3 else (1e6, "µs")
        return f"{cost * scale:.3g} {unit}"


def race(
    work: str,
    ours: Contender,
    peers: dict[str, Contender] | None = None,
    *,
    per: int = 1,
    target: float | None = None,
    rounds: int = ROUNDS,
) -> Row:
    """Each contender's best round, divided by `per`."""
    contenders = {"": ours, **(peers or {})}
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, set_up in contenders.items():
            run = set_up()
            gc.collect()
            began = time.perf_counter()
            run()
            best[name] = min(best[name], (time.perf_counter() - began) / per)
    return Row(work, best.pop(""), best, target)


def ready(work: Work) -> Contender:
    return lambda: work
