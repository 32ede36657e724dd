"""An outcome that is settled without running the task."""

from typing import NamedTuple

from cronroute.core.report import Status, explain


class Verdict(NamedTuple):
    status: Status
    reason: str
    error: BaseException | None = None

    @classmethod
    def failure(cls, error: BaseException, prefix: str = "") -> "Verdict":
        return cls(Status.FAILED, prefix + explain(error), error)


class Settled(BaseException):
    """Carries a verdict out through the middleware, to which it is no error."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict
