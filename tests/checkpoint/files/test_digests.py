import hashlib
import os
import time
from contextlib import closing

import pytest

from cpuinfer.checkpoint.files import digests
from cpuinfer.checkpoint.files.versions import FileVersion
from tests.checkpoint.checks import refused


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "_SETTLED_SECONDS", -1)
    (path := tmp_path / "weights").write_bytes(b"a" * 5_000_000)
    return path


def is_right(*paths):
    files = [FileVersion.of(path) for path in paths]
    with closing(digests.Hashing(files, 2)) as hashing:
        found = hashing.digests(quiet=True)
    return found == {file: hashlib.sha256(file.path.read_bytes()).hexdigest() for file in files}


def test_each_of_many_files_gets_its_own_digest(file):
    others = [file.with_name(str(index)) for index in range(5)]
    for other in others:
        other.write_text(other.name)
    assert is_right(file, *others)


def test_a_file_that_is_given_up_halfway_is_not_remembered(file, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(digests, "_CHUNK_BYTES", 1)
        hashing = digests.Hashing([FileVersion.of(file)], 1)
        time.sleep(0.05)
        hashing.close()
    assert is_right(file)


def test_a_large_file_that_was_just_downloaded_is_remembered(file, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_SECONDS", 0.3)
    monkeypatch.setattr(digests, "_WORTH_SETTLING_BYTES", 1000)
    assert is_right(file) and (file.parent / "cache").exists()


def test_a_file_is_read_only_once(file, monkeypatch):
    assert is_right(file)
    monkeypatch.delattr(digests.Hashing, "_read")
    assert is_right(file)


def test_an_edit_that_keeps_the_size_and_the_modification_time_is_seen(file):
    before = file.stat()
    assert is_right(file)
    time.sleep(0.05)
    file.write_bytes(b"b" * before.st_size)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert is_right(file)


def test_a_file_that_was_just_written_is_not_remembered(file, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_SECONDS", 3600)
    assert is_right(file) and not (file.parent / "cache").exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:30],
        lambda text: (b"1" if text.startswith(b"0") else b"0") + text[1:],
        lambda text: b"\xff" * len(text),
    ],
    ids=["cut", "another digit", "not text"],
)
def test_a_damaged_cache_is_ignored_and_mended(file, damage):
    assert is_right(file)
    (note,) = file.parent.glob("cache/cpuinfer/digests/*")
    note.write_bytes(damage(sound := note.read_bytes()))
    assert is_right(file) and note.read_bytes() == sound


def test_a_cache_that_cannot_be_written_is_not_needed(file, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert is_right(file)


def test_a_missing_file_is_named(tmp_path):
    with refused("absent", "No such file"):
        is_right(tmp_path / "absent")
