import pytest
from planting import planter
from stateful import quirk_setter


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """Adds the device PLANTED. Call it with (layer, damage, ...) for each fault."""
    return planter(monkeypatch, tmp_path)


@pytest.fixture
def quirk(monkeypatch, tmp_path):
    """Adds the device FICKLE. Call it with a layer's name and the conditions under which that layer is wrong."""
    return quirk_setter(monkeypatch, tmp_path)
