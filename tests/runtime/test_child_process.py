import asyncio
import os

import pytest

from cronroute.errors import IsolationError
from cronroute.runtime.child_process import call_in_child


def repeat(parts, notes):
    return parts["text"] * 1_000_000


def exit_early(parts, notes):
    os._exit(0)


@pytest.mark.parametrize("has_memory_files", [True, False])
def test_a_large_answer_or_none_comes_back_on_any_system(monkeypatch, has_memory_files):
    if not has_memory_files:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    assert asyncio.run(call_in_child("a", repeat, {"text": "ab"})).result == "ab" * 1_000_000
    with pytest.raises(IsolationError, match="exited with 0 before the task ended"):
        asyncio.run(call_in_child("a", exit_early, {}))
