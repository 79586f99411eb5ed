"""The directory: what it keeps, and that damage to it never goes unnoticed."""

import contextlib
import errno
import os
import random
import shutil
import sqlite3
import sys

import pytest

from trio_collective._replica import directory as module
from trio_collective._replica.directory import FORMAT, Contents, Directory

from .model import ModelDirectory
from .support import back_up, files_in


def read(directory, **options):
    with contextlib.closing(Directory(directory, flush=False)) as store:
        return store.open(**options)


@contextlib.contextmanager
def filled(directory):
    """A store that is still open, with a snapshot at position 2 and twenty entries after it."""
    with contextlib.closing(Directory(directory, flush=False)) as store:
        store.open()
        store.write({"said": 1}, (2, b"snapshot " * 900), 2, [])
        for position in range(3, 23):
            store.append(position, b"entry %d" % position)
        yield store


FILLED = Contents({"said": 1}, b"snapshot " * 900, [b"entry %d" % n for n in range(3, 23)])


def left_by_a_kill(tmp_path):
    with filled(tmp_path / "running"):
        return shutil.copytree(tmp_path / "running", tmp_path / "killed")


posix_only = pytest.mark.skipif(os.name != "posix", reason="Windows cannot copy a locked file")


@pytest.mark.parametrize("seed", range(5))
def test_it_keeps_what_the_simulators_store_keeps(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_PART", 7)
    luck, model, base, last = random.Random(seed), ModelDirectory(), 0, 0
    for life in range(8):
        with contextlib.closing(Directory(tmp_path, flush=False)) as store:
            assert store.open() == model.open()
            for step in range(5):
                if (life or step) and luck.random() < 0.5:
                    change = "append", (last := last + 1), luck.randbytes(9)
                else:
                    keep, snapshot = luck.randint(base, last), None
                    if luck.random() < 0.5:
                        snapshot = (base := luck.randint(base, keep)), luck.randbytes(30)
                    entries = [luck.randbytes(5) for _ in range(luck.randrange(3))]
                    last = keep + len(entries)
                    change = "write", {"life": life}, snapshot, keep, entries
                for one in (store, model):
                    getattr(one, change[0])(*change[1:])


def test_a_write_that_fails_half_way_changes_nothing(tmp_path):
    with filled(tmp_path) as store, pytest.raises(TypeError):
        store.write({"said": object()}, (10, b"newer"), 10, [b"other"])
    assert read(tmp_path) == FILLED


@posix_only
@pytest.mark.parametrize("name", ["log.db", "log.db-wal", "mark.db"])
@pytest.mark.parametrize("harm", ["flip a bit", "truncate", "zero a sector"])
def test_damage_is_either_harmless_or_an_error_that_names_the_file(name, harm, tmp_path):
    original, luck, noticed = left_by_a_kill(tmp_path), random.Random(name + harm), 0
    if name == "log.db":
        with filled(original := tmp_path / "closed"):
            pass
    for trial in range(60):
        file = shutil.copytree(original, tmp_path / str(trial)) / name
        data = bytearray(file.read_bytes())
        at = luck.choice([at for at in luck.choices(range(len(data)), k=9000) if data[at]])
        if harm == "flip a bit":
            data[at] ^= 1 << luck.randrange(8)
        elif harm == "truncate":
            del data[at:]
        else:
            data[at // 512 * 512 : at // 512 * 512 + 512] = bytes(512)
        file.write_bytes(data)
        try:
            assert read(file.parent) == FILLED
        except (OSError, ValueError) as error:
            assert str(file.parent / name.removesuffix("-wal")) in str(error) or name in str(error)
            assert name == "mark.db" or file.read_bytes() == data
            noticed += 1
    assert noticed > 10


@posix_only
def test_a_new_mark_changes_one_sector_so_a_power_cut_cannot_tear_it(tmp_path):
    with filled(tmp_path) as directory:
        for position in range(23, 60):
            before = (tmp_path / "mark.db").read_bytes()
            directory.append(position, b"more")
            pairs = enumerate(zip(before, (tmp_path / "mark.db").read_bytes(), strict=True))
            assert len({at // 512 for at, (old, new) in pairs if old != new}) == 1


def test_a_deleted_log_is_not_taken_for_an_empty_directory(tmp_path):
    with filled(tmp_path):
        pass
    (tmp_path / "log.db").unlink()
    with pytest.raises(OSError, match=r"log\.db is damaged: it has lost writes"):
        read(tmp_path)


def test_an_older_log_that_is_put_in_place_of_the_log_is_refused(tmp_path):
    with filled(tmp_path / "member") as store:
        back_up(tmp_path / "member", tmp_path / "backup")
        store.append(23, b"later")
    shutil.copy(tmp_path / "backup" / "log.db", tmp_path / "member")
    with pytest.raises(OSError, match="it has lost writes"):
        read(tmp_path / "member")


def test_a_backup_opens_only_to_be_recovered(tmp_path):
    with filled(tmp_path / "member"):
        back_up(tmp_path / "member", tmp_path / "backup")
    for _ in range(2):
        with pytest.raises(ValueError, match="trio-collective recover"):
            read(tmp_path / "backup")
    assert read(tmp_path / "backup", backup=True) == FILLED


def test_a_newer_format_is_refused_with_both_versions(tmp_path):
    with filled(tmp_path):
        pass
    with contextlib.closing(sqlite3.connect(tmp_path / "log.db")) as log:
        log.execute(f"PRAGMA user_version = {FORMAT + 1}")
    before = files_in(tmp_path)
    with pytest.raises(ValueError, match=f"has format {FORMAT + 1}.*up to {FORMAT}"):
        read(tmp_path)
    assert files_in(tmp_path) == before


def test_a_directory_in_use_is_refused(tmp_path):
    with filled(tmp_path) as store:
        with pytest.raises(OSError, match="is in use by another member") as refusal:
            read(tmp_path)
        store.append(23, b"goes on")
    assert refusal.value.errno == errno.EBUSY
    assert read(tmp_path).entries[-1] == b"goes on"


@posix_only
def test_reading_changes_nothing_even_after_a_kill(tmp_path):
    directory = left_by_a_kill(tmp_path)
    before = files_in(directory)
    assert read(directory) == FILLED
    assert files_in(directory) == before


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_other_users_cannot_read_the_state(tmp_path):
    with filled(tmp_path / "new" / "member"):
        paths = [tmp_path / "new" / "member", *(tmp_path / "new" / "member").iterdir()]
        assert [path for path in paths if path.stat().st_mode & 0o077] == []


def test_a_directory_may_have_any_name(tmp_path):
    with filled(tmp_path / "jobs #1 100%20 é"):
        pass
    assert read(tmp_path / "jobs #1 100%20 é") == FILLED
