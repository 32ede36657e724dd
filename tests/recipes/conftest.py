import shutil
from pathlib import Path

import pytest

from tests.hosts.cli.shell import Shell

RECIPES = Path(__file__).parents[2] / "examples" / "recipes"


@pytest.fixture
def sh(tmp_path):
    """A shell in a folder that holds a copy of the recipes."""
    shutil.copytree(RECIPES, tmp_path, dirs_exist_ok=True)
    shell = Shell(tmp_path)
    yield shell
    shell.close()
