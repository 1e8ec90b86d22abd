import warnings

import pytest

from growrl.surgery import LeftAloneWarning


@pytest.fixture(autouse=True)
def _no_left_alone_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", LeftAloneWarning)
        yield


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.safetensors"
