import shutil

import pytest

from tests.studies.helpers import SWEEP, study


@pytest.fixture(scope="session")
def swept(tmp_path_factory):
    """The folder of SWEEP, and how its command ended. Do not change it."""
    folder = tmp_path_factory.mktemp("swept") / "study"
    ended = study("sweep", folder, SWEEP)
    assert ended.status == 0, ended.text
    return folder, ended


@pytest.fixture
def copy(swept, tmp_path):
    """A copy of that folder, in another place."""
    return shutil.copytree(swept[0], tmp_path / "copy")


@pytest.fixture
def out(tmp_path, monkeypatch):
    """Where a new study goes. Its parent is the working folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path / "out"
