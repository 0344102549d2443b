import errno
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from project.data.decode import read_image
from project.data.formats.shards import shard_source
from project.data.scan import listed, scan
from project.data.store import cache, packing
from project.data.store.pack import Pack
from project.errors import UserError
from tests.support import Forked, run, write_photos


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("QUINTET_CACHE", str(tmp_path / "cache"))


def pack_of(folder):
    return Pack.of(scan(Path(folder).absolute()))


def elsewhere(function):
    """Call it in a process that then ends, and so has nothing in use."""
    return Forked(function).wait()[0]


def entry(name, size=1000):
    return cache.cached("things", name, 0, lambda folder: (folder / "data").write_bytes(bytes(size)))


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: os.truncate(folder / packing.INDEX, 0),
        lambda folder: os.truncate(folder / packing.BLOB, 100),
        lambda folder: (folder / packing.BLOB).write_bytes(bytes((folder / packing.BLOB).stat().st_size)),
        lambda folder: [file.unlink() for file in folder.iterdir()],
    ],
    ids=["index cut", "images cut", "images zeroed", "purged"],
)
def test_a_damaged_entry_is_built_again(damage):
    paths = write_photos("root", 3)
    damage(elsewhere(lambda: pack_of("root").folder))
    assert np.array_equal(pack_of("root").image(2), read_image(paths[2]))


def test_a_file_replaced_with_the_same_size_and_time_is_noticed():
    (path,) = write_photos("root", 1, name="a.bmp")
    before = path.stat()
    pack_of("root")
    write_photos("root", 1, seed=5, name="a.bmp")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert np.array_equal(pack_of("root").image(0), read_image(path))


def test_a_shard_that_changes_or_goes_during_a_run_is_an_error():
    def write(seed):
        Path("0.cls").write_text("0")
        with tarfile.open("train.tar", "w") as archive:
            archive.add(write_photos(".", 1, seed=seed, name="0.bmp")[0]), archive.add("0.cls")

    write(0)
    pack = Pack.of(shard_source(listed(Path.cwd(), ["train.tar"])))
    write(1)
    with pytest.raises(UserError, match=r"train\.tar has changed"):
        pack.image(0)
    Path("train.tar").unlink()
    with pytest.raises(UserError, match=r"Cannot read .*train\.tar"):
        pack.image(0)


def test_a_moved_folder_leaves_no_copy():
    write_photos("root", 3)
    elsewhere(lambda: pack_of("root").folder)
    shutil.move("root", "moved")
    pack_of("moved")
    assert [Path(entry.source).name for entry in cache.entries()] == ["moved"]


def test_the_least_recently_used_go_first_but_never_one_in_use(monkeypatch):
    monkeypatch.setenv("QUINTET_CACHE_GB", "3.5e-6")
    folders = {name: elsewhere(lambda name=name: entry(name)) for name in "abc"}
    for age, name in enumerate("cba", 1):
        os.utime(folders[name] / ".entry.json", (10**9 - age,) * 2)
    entry("a")
    os.utime(folders["a"] / ".entry.json", (1, 1))  # the oldest, but in use
    elsewhere(lambda: entry("d"))
    assert [name for name in "abc" if folders[name].exists()] == ["a", "c"]
    with pytest.raises(UserError, match="QUINTET_CACHE_GB"):
        cache.make_room(4000, "it")


def test_list_and_clear():
    write_photos("root", 3)
    elsewhere(lambda: pack_of("root").folder)
    (kept := cache.cache_root() / "mine/notes.txt").parent.mkdir(), kept.touch()
    assert f"packs      {Path('root').absolute()}" in run("cache").succeeded().text
    assert "Removed 1 entries" in run("cache", "clear").succeeded().text
    assert not cache.entries() and kept.exists()


def test_a_full_disk_gets_a_message_and_leaves_nothing():
    def full(folder):
        (folder / "data").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(UserError, match=r"No space left.*QUINTET_CACHE"):
        cache.cached("things", "a", 0, full)
    assert not list(cache.cache_root().rglob("data"))
