import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from twinfer.runtime.errors import InputError
from twinfer.service.errors import ConflictError
from twinfer.service.models.store import ModelStore, versions_in


def add(store, text, name="m", **options):
    with store.staged() as folder:
        (folder / "model.xml").write_text(text)
        return store.commit(name, folder, **options)


def test_writers_that_share_only_the_folder_get_distinct_versions(models):
    with ThreadPoolExecutor(8) as pool:
        numbers = list(pool.map(lambda n: add(ModelStore(models), str(n)), range(40)))
    assert sorted(numbers) == list(range(1, 41))
    assert [(models / "m" / str(number) / "model.xml").read_text() for number in numbers] == list(map(str, range(40)))


def test_a_writer_whose_number_is_taken_under_it_takes_the_next(models, monkeypatch):
    add(ModelStore(models), "first")
    answers = iter([{}, versions_in(models / "m")])
    monkeypatch.setattr("twinfer.service.models.store.versions_in", lambda folder: next(answers))
    assert add(ModelStore(models), "second") == 2
    assert (models / "m/1/model.xml").read_text() == "first"


def test_versions_only_grow(models):
    assert [add(ModelStore(models), "", at_least=number) for number in (5, 2, 1)] == [5, 6, 7]


def test_files_are_synced_before_the_rename_and_folders_after(models, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, (models / "m/1").exists())))
    add(ModelStore(models), "text")
    order = [("m/1/model.xml", False), ("m/1", False), ("m", True), (".", True)]
    assert synced == [((models / path).stat().st_ino, visible) for path, visible in order]


def test_a_failed_sync_leaves_no_version(models, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        add(ModelStore(models), "text")
    assert [path.name for path in models.rglob("*")] == [".staging"]


def test_a_sweep_removes_abandoned_uploads_and_spares_live_ones(models):
    with ModelStore(models).staged() as live:
        (abandoned := models / ".staging/dead/version").mkdir(parents=True)
        ModelStore(models).sweep()
        assert (live.exists(), abandoned.parent.exists()) == (True, False)


def test_deleting_a_linked_model_spares_what_it_points_to(models, tmp_path):
    add(ModelStore(tmp_path / "elsewhere"), "text")
    models.mkdir()
    (models / "m").symlink_to(tmp_path / "elsewhere/m")
    assert [ModelStore(models).delete("m"), ModelStore(models).delete("m")] == [True, False]
    assert (tmp_path / "elsewhere/m/1/model.xml").exists()


@pytest.mark.parametrize(
    "name", ["", ".", "..", "../m", "a/b", "a\\b", ".staging", "a\0", "a\n", " a", "é" * 101, "stats"]
)
def test_a_name_cannot_leave_the_store(models, name):
    with pytest.raises(InputError, match="cannot name a model"):
        ModelStore(models).folder(name)


def test_a_file_in_the_way_is_a_conflict(models):
    models.mkdir()
    (models / "m").write_text("notes")
    with pytest.raises(ConflictError):
        add(ModelStore(models), "text")
