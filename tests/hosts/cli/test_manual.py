import doctest
import re
from pathlib import Path

PAGE = (Path(__file__).parents[3] / "docs" / "cli.md").read_text()


def test_the_page_can_be_followed_in_an_empty_folder(sh):
    sh.write("jobs.py", re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    sessions = "".join(re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL))
    steps = re.split(r"^\$ ", sessions, flags=re.MULTILINE)[1:]
    assert steps
    for step in steps:
        command, _, shown = step.partition("\n")
        printed = sh(f"exec 2>&1; {command}").stdout
        assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed
