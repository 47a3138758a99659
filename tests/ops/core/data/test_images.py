import numpy as np
import pytest
import torch
from PIL import Image

from support import write_rows
from tllm.ops.core.data import images
from tllm.ops.core.data.images import read_pictures
from tllm.ops.core.errors import InputError
from tllm.ops.core.models.features import cached_features


def pixels(image, path, **saving):
    image.save(path, **saving)
    return np.asarray(read_pictures(path)[0].open())


@pytest.mark.parametrize(
    ("image", "name", "wanted"),
    [
        (Image.new("L", (4, 4), 90), "a.png", (90, 90, 90)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "a.JPG", (255, 0, 0)),
        (Image.fromarray(np.full((4, 4), 128 * 257, np.uint16)), "a.png", (128, 128, 128)),
        (Image.new("F", (4, 4), 0.2), "a.tif", (51, 51, 51)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "a.png", (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 128)), "a.png", (127, 127, 127)),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, image, name, wanted):
    assert pixels(image, tmp_path / name)[0, 0] == pytest.approx(wanted, abs=2)


def test_exif_rotation_is_applied(tmp_path):
    upright, exif = np.arange(18, dtype=np.uint8).reshape(2, 3, 3), Image.Exif()
    exif[0x0112] = 6
    assert (
        pixels(Image.fromarray(np.rot90(upright)), tmp_path / "a.png", exif=exif) == upright
    ).all()


def test_folders_and_records_agree(tmp_path):
    (tmp_path / "ankle_boot").mkdir()
    Image.new("L", (4, 4)).save(tmp_path / "ankle_boot/1.png")
    (tmp_path / "ankle_boot/._1.png").write_bytes(b"resource fork")
    rows = write_rows(tmp_path / "r.jsonl", [{"image": "ankle_boot\\1.png", "label": "ankle boot"}])
    (a,), (b,) = read_pictures(tmp_path), read_pictures(rows)
    assert (a.path, a.label, a.digest) == (b.path, b.label, b.digest)


def test_all_bad_files_are_named_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MOST_PIXELS", 2**20)
    Image.new("1", (1025, 1024)).save(tmp_path / "huge.png")
    Image.effect_noise((64, 64), 50).save(cut := tmp_path / "cut.png")
    cut.write_bytes(cut.read_bytes()[:500])
    rows = [{"image": name} for name in ("huge.png", "cut.png", "gone.png")]
    with pytest.raises(InputError, match=r"(?s):1: .*megapixels.*:2: .*readable.*:3: .*not exist"):
        read_pictures(write_rows(tmp_path / "r.jsonl", rows))


def test_features_are_computed_once():
    asked = []

    def compute(items):
        asked.extend(items)
        return torch.tensor(items)[:, None].unbind()

    cached_features("doubled", [1, 2, 1], "aba", compute, "")
    assert torch.cat(cached_features("doubled", [3, 2], "cb", compute, "")).tolist() == [3, 2]
    assert asked == [1, 2, 3]
