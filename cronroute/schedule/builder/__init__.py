"""`cron()`: an expression written in steps."""

from cronroute.schedule.builder.start import cron

__all__ = ["cron"]
