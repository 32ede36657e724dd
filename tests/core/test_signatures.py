"""A task's one required parameter is `ctx`, unless its annotation says otherwise."""

from datetime import date
from functools import partial
from typing import Annotated, Any, Optional, Protocol

import pytest

from cronroute import Context, Task, ValidationError
from tests.support import run_one, virtual


def annotated(annotation):
    async def purge(days):
        return days

    purge.__annotations__ = {"days": annotation}
    return purge


class HasEnv(Protocol):
    env: Any


@pytest.mark.parametrize(
    "annotation",
    [int, "int", date, "date", list[str], int | None, Optional[str], Annotated[int, "days"]],  # noqa: UP045
    ids=str,
)
def test_a_parameter_that_is_no_context_is_refused(annotation):
    for fn in (annotated(annotation), partial(annotated(annotation))):
        with pytest.raises(ValidationError, match="purge needs days"):
            Task(fn)


@pytest.mark.parametrize(
    "annotation",
    [Context, Context[int], "Context[int]", Context | None, Any, object, HasEnv, "NotImported"],
    ids=str,
)
@virtual
async def test_a_parameter_that_may_be_a_context_gets_it(annotation):
    assert isinstance((await run_one(annotated(annotation))).result, Context)


@virtual
async def test_a_bound_argument_is_left_alone():
    assert (await run_one(partial(annotated(int), days=30))).result == 30
