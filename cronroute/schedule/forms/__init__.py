"""The forms that a schedule's text can take: cron fields, an interval, one time, or a list."""
