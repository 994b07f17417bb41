import pytest
from planting import planter


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """Adds the device PLANTED. Call it with (layer, damage, ...) for each fault."""
    return planter(monkeypatch, tmp_path)
