"""The disk cache stays within its size, and removes only its own files."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from revstep.kernels.c import build, disk_cache, eviction
from tests.support import run_python
from tests.test_build import cache, forget_builds  # noqa: F401

KEYS = [disk_cache.key_of(number) for number in range(40)]


def add(number):
    """An entry of 40 KiB, with its link, that is newer than those of lower numbers."""
    library = bytes([number]) * (40 * 1024 - 512)
    disk_cache.store([KEYS[number]], library)
    file = next(disk_cache.folders()) / disk_cache._name(library)
    if file.exists():
        os.utime(file, (1000 + number, 1000 + number))
    return file


def kept(count):
    return [number for number in range(count) if not disk_cache.missing([KEYS[number]])]


def test_the_least_recently_used_go_first(cache, monkeypatch):  # noqa: F811
    monkeypatch.setenv("REVSTEP_CACHE_SIZE", "400 KiB")
    files = [add(number) for number in range(10)]
    assert kept(10) == list(range(10))
    disk_cache.find(KEYS[:1])
    add(10)
    assert kept(11) == [0, 4, 5, 6, 7, 8, 9, 10]
    assert not files[1].exists()
    assert len(list(cache.glob("*.link"))) == 8


def test_the_size_holds_and_the_directory_is_seldom_listed(cache, monkeypatch):  # noqa: F811
    listings, evict = [], eviction._evict
    monkeypatch.setattr(eviction, "_evict", lambda *args: listings.append(0) or evict(*args))
    monkeypatch.setenv("REVSTEP_CACHE_SIZE", "800KiB")
    for number in range(39):
        add(number)
        assert len(kept(40)) <= 20
    assert len(listings) == 5
    monkeypatch.setenv("REVSTEP_CACHE_SIZE", "100KiB")
    add(39)
    assert kept(40) == [38, 39]


def test_only_our_own_files_are_removed(cache, tmp_path, monkeypatch):  # noqa: F811
    cache.mkdir(mode=0o700)
    theirs = ["notes.txt", f"{KEYS[0]}.so", "revstep-mine.so", f"revstep-{KEYS[0]}.so.saved"]
    earlier = [f"{KEYS[0]}-{KEYS[1]}.{suffix}" for suffix in ("so", "gch", "h")]
    for name in (*theirs, *earlier, f"revstep-{KEYS[0]}.draft"):
        (cache / name).write_text("text")
    (tmp_path / "target").write_text("text")
    (cache / f"revstep-{KEYS[1]}.link").symlink_to(tmp_path / "target")
    monkeypatch.setenv("REVSTEP_CACHE_SIZE", "0")
    assert build.load("int answer(void) { return 7; }", {}).functions.answer() == 7
    assert {file.name for file in cache.iterdir()} == {*theirs, eviction._TALLY}
    assert (tmp_path / "target").exists()


def test_a_size_that_is_none(cache, monkeypatch):  # noqa: F811
    monkeypatch.setenv("REVSTEP_CACHE_SIZE", "plenty")
    with pytest.warns(RuntimeWarning, match="REVSTEP_CACHE_SIZE is 'plenty'.*512"):
        add(0)
    assert kept(1) == [0]


def test_processes_that_evict_one_anothers_libraries(cache, monkeypatch):  # noqa: F811
    monkeypatch.setenv("REVSTEP_CACHE_SIZE", "40KiB")
    code = """
        from revstep.core import cache
        from revstep.kernels.c import build
        for number in (1, 2, 3, 1, 2, 3):
            cache.clear()
            library = build.load("int answer(void) { return N; }", {"N": number})
            assert library.functions.answer() == number
        """
    with ThreadPoolExecutor(3) as pool:
        assert not any(done.stderr for done in pool.map(run_python, [code] * 3))
