import errno
import json
import os
from pathlib import Path

import pytest

from tllm.ops.core.errors import InputError, RunError
from tllm.ops.core.storage.lineage import Lineage, new_step, write_lineage
from tllm.ops.core.storage.publishing import check_destination, workspace


def publish(out, text, **choices):
    with workspace(out, force=True, **choices) as space:
        (space.staged / "weights").write_text(text)
        write_lineage(space.staged, Lineage(), new_step("edit", {}, 0, "a", "b", []))
        space.publish()


@pytest.fixture
def out(tmp_path):
    publish(tmp_path / "out", "old")
    return tmp_path / "out"


def test_replacing_leaves_nothing_else_behind(out):
    publish(out, "new")
    assert (out / "weights").read_text() == "new"
    assert list(out.parent.iterdir()) == [out]


def test_force_replaces_only_what_tllm_wrote(out):
    with pytest.raises(InputError, match="Add --force"):
        check_destination(out, False, [])
    with pytest.raises(InputError, match="would replace the input"):
        check_destination(out, True, [out / "weights"])
    with pytest.raises(InputError, match="tllm did not write it"):
        check_destination(out.parent, True, [])
    (out / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt is not tllm's"):
        publish(out, "new")
    assert (out / "notes.txt").exists()


def test_a_failed_rename_brings_the_old_output_back(out, monkeypatch):
    rename = Path.rename

    def full_disk(self, target):
        if self.name == "staged":
            raise OSError(errno.ENOSPC, "No space left on device")
        return rename(self, target)

    monkeypatch.setattr(Path, "rename", full_disk)
    with pytest.raises(OSError, match="No space"):
        publish(out, "new")
    assert (out / "weights").read_text() == "old"


def test_a_kill_between_the_renames_loses_nothing(out):
    (out.parent / ".out.tllm").mkdir()
    out.rename(out.parent / ".out.tllm/previous")
    with workspace(out, force=True):
        assert (out / "weights").read_text() == "old"


def test_too_little_disk_is_found_before_the_work(out):
    with pytest.raises(RunError, match="its disk has"):
        publish(out, "new", needed_bytes=2**60)


def test_two_runs_cannot_share_a_destination(out):
    with workspace(out, force=True), pytest.raises(InputError, match="Another tllm"):
        publish(out, "new")


@pytest.mark.parametrize("has_checksums", [True, False])
def test_force_spares_a_file_of_tllms_that_the_user_rewrote(out, has_checksums):
    lineage = json.loads((out / "tllm.json").read_text())
    if not has_checksums:
        (out / "tllm.json").write_text(json.dumps(lineage | {"checksums": {}}))
    check_destination(out, True, [])
    (out / "weights").write_text("mine")
    os.utime(out / "weights", (later := (out / "tllm.json").stat().st_mtime + 5, later))
    with pytest.raises(InputError, match="was changed since"):
        publish(out, "new")
    assert (out / "weights").read_text() == "mine"


def test_a_mount_point_is_refused_before_the_work(tmp_path, monkeypatch):
    (mount := tmp_path / "mount").mkdir()

    def busy(self, target):
        raise OSError(errno.EBUSY, "Device or resource busy")

    monkeypatch.setattr(Path, "rename", busy)
    with pytest.raises(InputError, match="mount/model"), workspace(mount, force=False):
        pytest.fail("the work began")
    monkeypatch.setattr(os.path, "ismount", mount.__eq__)
    with pytest.raises(InputError, match="mount point"):
        check_destination(mount, False, [])
