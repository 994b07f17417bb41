import pytest
from serving import local_server


@pytest.fixture
def models(tmp_path):
    return tmp_path / "models"


@pytest.fixture
def client(models):
    with local_server(models) as client:
        yield client
