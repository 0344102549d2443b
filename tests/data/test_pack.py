import os
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest

from project.data.decode import read_image
from project.data.scan import scan, scan_images
from project.data.store import cache, packing
from project.data.store.pack import Pack
from project.errors import UserError
from project.files import RUN_MARKER
from tests.support import Forked, write_photos


def pack_of(folder, **options):
    return Pack.of(scan(Path(folder).absolute()), **options)


def test_scan_passes_over_litter_and_follows_links(messages):
    write_photos("root/b", 2, name="{}.JPG")
    write_photos("root/é 照片", 1)
    write_photos("elsewhere", 1)
    for litter in (".DS_Store", "b/._0.JPG", "notes.txt", "b/more.txt", "b/x.json"):
        Path("root", litter).write_text("litter")
    for hidden in ("root/__MACOSX", "root/.git", "root/run", "root/.22"):
        write_photos(hidden, 1)
    Path("root/run", RUN_MARKER).touch()
    Path("root/a").symlink_to("../elsewhere")
    Path("root/b/loop").symlink_to("..")
    Path("root/circle").symlink_to("circle")
    Path("root/link.jpg").symlink_to("b/0.JPG")
    assert list(scan(Path("root"))) == ["link.jpg", "a/000.jpg", "b/0.JPG", "b/1.JPG", "é 照片/000.jpg"]
    assert "2 .txt, 1 .json" in messages[1]
    named = [
        "circle (a broken link)",
        ".22/ (hidden)",
        "b/loop/ (a link to a folder above it)",
        "run/ (a run's folder)",
    ]
    assert messages[0].endswith(": " + ", ".join(named))


def test_name_that_is_not_utf8():
    name = os.fsdecode(b"caf\xe9.jpg")
    write_photos("root", 1, name=name)
    assert pack_of("root").name(0) == name


def test_folder_without_images_says_what_it_has(tmp_path):
    (tmp_path / "a.pdf").touch()
    with pytest.raises(UserError, match=r"no images.*1 \.pdf"):
        scan_images(tmp_path)


@pytest.mark.parametrize("memory", [0, 1e9])
def test_pack_gives_the_files_pixels(memory):
    paths = write_photos("root", 3) + write_photos("root/sub", 2, 20, 30, name="{}.png")
    pack = pickle.loads(pickle.dumps(pack_of("root", memory=memory)))
    assert pack.kept == bool(memory)
    for _ in range(2):
        for row, path in enumerate(paths):
            assert bytes(pack.encoded(row)) == path.read_bytes()
            assert np.array_equal(pack.image(row), read_image(path))
    assert pack.groups()[0] == ["", "sub"]
    assert sorted(os.listdir("root")) == ["000.jpg", "001.jpg", "002.jpg", "sub"]


def test_changing_adding_and_removing_a_file_are_noticed():
    paths = write_photos("root", 3, name="{}.bmp")
    first = pack_of("root")
    assert pack_of("root").folder == first.folder
    write_photos("root", 1, seed=5, name="{}.bmp")  # the same name and size
    changed = pack_of("root")
    assert np.array_equal(changed.image(0), read_image(paths[0]))
    assert not np.array_equal(changed.image(0), first.image(0))
    assert not first.folder.exists()
    write_photos("root", 1, name="new.png")
    assert len(pack_of("root")) == 4
    paths[1].unlink()
    assert [pack_of("root").name(row) for row in range(3)] == ["0.bmp", "2.bmp", "new.png"]


def test_resized_pack_shrinks_only_larger_images():
    paths = write_photos("root", 1, 200, 300, name="large.png") + write_photos("root", 1, name="small.png")
    pack = pack_of("root", short_side=100)
    assert pack.image(0).shape == (100, 150, 3)
    assert np.abs(pack.image(0).astype(int) - read_image(paths[0])[::2, ::2]).mean() < 3
    assert bytes(pack.encoded(1)) == paths[1].read_bytes()


def test_source_too_large_to_copy_is_indexed_in_place(monkeypatch):
    paths = write_photos("root", 3)
    monkeypatch.setattr(packing, "free_space", lambda: 1000)
    pack = pack_of("root")
    assert (pack.folder / packing.BLOB).stat().st_size == 1
    assert np.array_equal(pack.image(2), read_image(paths[2]))


def test_free_space_is_checked_first(monkeypatch):
    write_photos("root", 3)
    monkeypatch.setattr(cache, "free_space", lambda: 100)
    with pytest.raises(UserError, match="QUINTET_CACHE"):
        pack_of("root", short_side=32)


def test_a_kill_while_packing_leaves_no_half_pack():
    write_photos("root", 5)

    def killed():
        packing.inspect = lambda data: os.kill(os.getpid(), signal.SIGKILL)
        pack_of("root")

    assert Forked(killed).wait() == [None]
    pack = pack_of("root")
    assert len(pack) == 5
    assert {path.name for path in pack.folder.parent.iterdir() if path.is_dir()} == {pack.folder.name}


def test_two_processes_build_one_pack_at_once():
    paths = write_photos("root", 200)
    builders = [Forked(lambda: (pack_of("root").folder, pack_of("root").image(199))) for _ in range(2)]
    (first,), (second,) = (builder.wait() for builder in builders)
    assert first[0] == second[0]
    assert np.array_equal(first[1], read_image(paths[199])) and np.array_equal(second[1], first[1])


def test_unreadable_files(messages):
    paths = write_photos("root", 120, 8, 8)
    paths[3].write_bytes(b"broken")
    pack, problems, rows = pack_of("root"), {}, np.arange(120)
    assert np.flatnonzero(~pack.usable(rows, True, problems)).tolist() == [3]
    assert list(problems) == [str(paths[3].absolute())] and "Skipping 1 " in messages[-1]
    with pytest.raises(UserError, match=r"validation.*003\.jpg"):
        pack.usable(rows, False, {})
    with pytest.raises(UserError, match="over 1%"):
        pack.usable(rows[:50], True, {})
