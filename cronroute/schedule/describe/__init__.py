"""A schedule in words."""

from cronroute.schedule.describe.sentence import describe

__all__ = ["describe"]
