import pytest

from tests.hosts.cli.shell import Shell


@pytest.fixture
def sh(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    shell.close()
