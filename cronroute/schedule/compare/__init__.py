"""Questions about several schedules at once."""

from cronroute.schedule.compare.cover import propose_triggers
from cronroute.schedule.compare.overlap import (
    ever_together,
    first_uncovered,
    together_only_part_of_year,
)

__all__ = ["ever_together", "first_uncovered", "propose_triggers", "together_only_part_of_year"]
