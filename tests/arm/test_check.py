"""Both sides of `check`, without the emulator."""

import json

from tests.arm import check, guest


def test_the_guest_passes_a_record_and_fails_a_changed_one(tmp_path):
    check.record(tmp_path, ["w8a8"])
    (path,) = tmp_path.glob("*.json")
    assert guest.verifies(path)
    record = json.loads(path.read_text())
    record["sequences"][0]["digests"][0] = "0" * 16
    path.write_text(json.dumps(record))
    assert not guest.verifies(path)


def test_the_guest_knows_an_answer():
    assert guest.is_known("Q4_0")
