import pytest

from tests.helpers.nightly import create_shop


@pytest.fixture
def shop(cli, tmp_path, monkeypatch):
    return create_shop(cli, tmp_path, monkeypatch)
