"""Scheduled tasks, right in every time zone and once per instant across a fleet."""
