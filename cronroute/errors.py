"""Every error that cronroute raises."""


class CronrouteError(Exception):
    """The base of every error in this package."""


class ValidationError(CronrouteError, ValueError):
    """An argument or a set of tasks that can't work."""


class InvalidCron(ValidationError):
    """An expression that can't be read, or can't be written in a dialect."""


class NoMoreRuns(CronrouteError):
    """A schedule has no run left in the direction asked."""


class MissingDependency(CronrouteError, ImportError):
    """A feature needs a package that isn't installed."""
