"""What a reader has on the status page: the filter, the rows shown, and what is open in them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from starlette.exceptions import HTTPException

PAGE_SIZE = 50
MOST_OPEN = 200
STATES = ("failing", "overdue", "paused", "running")


class Panel(NamedTuple):
    """An open row: a task's, or one of its stored schedules'."""

    task: str
    schedule_id: str = ""
    runs_before: str = ""  # the cursor of this page of history
    schedules_after: str = ""  # the last id on the page of stored schedules before this one
    search: str = ""  # what those ids start with


@dataclass(frozen=True)
class View:
    """The first three come from the address. The page sends the others when it refreshes."""

    search: str
    show: str
    page: int
    shown: list[str] | None
    """The tasks on the screen, which keep their places. None asks for them to be sorted anew."""
    panels: dict[tuple[str, str], Panel]

    @classmethod
    def read(cls, query: Mapping[str, str], sent: Any) -> Self:
        """Raises a 400 if `sent`, the body of a refresh, isn't what the page sends."""
        try:
            shown = sent.get("shown")
            shown = None if shown is None else list(dict.fromkeys(map(str, shown[:PAGE_SIZE])))
            panels = [
                Panel(**{name: str(value) for name, value in panel.items()})
                for panel in sent.get("open", [])[:MOST_OPEN]
            ]
        except (AttributeError, KeyError, TypeError):
            raise HTTPException(400, "This isn't a view of the status page. Reload it.") from None
        page, show = query.get("page", "")[:9], query.get("show", "")
        return cls(
            search=query.get("q", "").strip(),
            show=show if show in STATES else "",
            page=max(1, int(page)) if page.isdecimal() else 1,
            shown=shown,
            panels={(panel.task, panel.schedule_id): panel for panel in panels},
        )
