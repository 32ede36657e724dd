import tomllib
from pathlib import Path
from pkgutil import resolve_name

from cronroute import CronHandler, Task

tables = tomllib.loads(Path(__file__).with_name("schedules.toml").read_text("utf-8"))

handler = CronHandler(
    {name: Task(resolve_name(table.pop("run")), **table) for name, table in tables.items()}
)
