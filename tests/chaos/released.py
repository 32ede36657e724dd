"""The code of the released version, from git's history."""

import os
import subprocess
from pathlib import Path

RELEASED = "3d05e64"
REPOSITORY = Path(__file__).parents[2]


def released_environment(folder):
    """Unpack that code in `folder`, and return the environment of a process that imports it.

    Start such a process with `python -P`, or the current directory would come first on its path.
    """
    code = Path(folder) / "released"
    if not code.exists():
        archive = subprocess.run(
            ["git", "archive", RELEASED, "cronroute"], cwd=REPOSITORY, capture_output=True
        )
        assert archive.returncode == 0, f"This needs commit {RELEASED}: `git fetch --unshallow`."
        code.mkdir()
        subprocess.run(["tar", "-x", "-C", code], input=archive.stdout, check=True)
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [code, REPOSITORY]))}
