"""Match a tick, order the tasks, wrap them, report. It knows no store and no rule for events."""
