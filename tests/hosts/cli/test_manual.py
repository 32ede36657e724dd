import doctest
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[3] / "docs"


@pytest.mark.parametrize(("name", "app"), [("cli.md", "jobs.py"), ("operating.md", "nightly.py")])
def test_the_page_can_be_followed_in_an_empty_folder(sh, name, app):
    page = (DOCS / name).read_text()
    sh.write(app, re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    sessions = "".join(re.findall(r"```console\n(.*?)```", page, re.DOTALL))
    steps = re.split(r"^\$ ", sessions, flags=re.MULTILINE)[1:]
    assert steps
    for step in steps:
        command, _, shown = step.partition("\n")
        printed = sh(f"exec 2>&1; {command}").stdout
        assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed
