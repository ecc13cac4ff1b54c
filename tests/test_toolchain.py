"""A compiler that crashes, a disk that is full, and other systems' toolchains."""

import ctypes
import errno
import os
import resource
import shutil
import subprocess
import sys
import tempfile

import pytest
import torch

import revstep
from revstep.core import errors
from revstep.kernels.c import background, build, disk_cache, toolchain
from tests.loop.support import leaf, plain_loop
from tests.support import run_python
from tests.test_build import cache, use_compiler  # noqa: F401

pytestmark = pytest.mark.usefixtures("cache")

ANSWER = "int answer(void) { return 7; }"

# How a build can end, as gcc and clang report it, and what revstep should say.
FAILURES = {
    "kill -KILL $$": "was killed.*memory",
    "kill -SEGV $$": r"crashed.*\(Segmentation fault\).*another gcc or clang",
    "echo 'cc: fatal error: Killed signal terminated program cc1' >&2; exit 1": "was killed",
    "echo 'clang: error: unable to execute command: Killed' >&2; exit 1": "was killed",
    "echo 'k.c:1:1: internal compiler error: in f' >&2; exit 4": "crashed.*internal compiler",
    "echo 'cc1: out of memory allocating 8 bytes' >&2; exit 1": "out of memory.*ulimit -v",
    'ulimit -v 20000; exec cc "$@"': "(out of memory|crashed)",
    'exec cc "$@" -S -o /dev/full -x none': "No space left on device.*free some space",
}


def fail_when(monkeypatch, folder, failure):
    """Use a compiler that fails once the file returned exists."""
    switch = folder / "failing"
    # The last two arguments name the output.
    script = 'set -- "${@:1:$#-2}"; ' * ("/dev/full" in failure) + failure
    (folder / "failure").write_text(script)
    use_compiler(
        monkeypatch,
        folder,
        f'test -e "{switch}" && exec bash "{folder}/failure" "$@"; exec cc "$@"',
    )
    return switch


@pytest.mark.parametrize(("failure", "message"), FAILURES.items(), ids=range(len(FAILURES)))
def test_a_failed_build_names_its_cause(tmp_path, monkeypatch, failure, message):
    switch = fail_when(monkeypatch, tmp_path, failure)
    assert build.load(ANSWER, {}).openmp
    switch.touch()
    with pytest.raises(RuntimeError, match=message) as caught:
        build.load(ANSWER, {"ANOTHER": 1})
    assert "install" not in str(caught.value)


def test_a_killed_compiler_in_either_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(background, "cores", lambda: 1)  # so that nothing is built ahead
    switch, u = fail_when(monkeypatch, tmp_path, "kill -KILL $$"), leaf(5)
    named, auto = (revstep.loop(torch.sin, u, steps=3, backend=b).sum() for b in ("c", "auto"))
    switch.touch()
    with pytest.raises(RuntimeError, match=r"was killed.*backend='torch'"):
        named.backward()
    with pytest.warns(RuntimeWarning, match="plain PyTorch.*was killed"):
        gradient = torch.autograd.grad(auto, u)
    expected = torch.autograd.grad(plain_loop(torch.sin, u, steps=3).sum(), u)
    torch.testing.assert_close(gradient, expected)
    errors.warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="plain PyTorch.*was killed"):
        last = revstep.loop(torch.cos, u, steps=3)
    assert torch.equal(last, plain_loop(torch.cos, u, steps=3))


def test_a_crash_in_the_optimiser_costs_only_speed(tmp_path, monkeypatch):
    monkeypatch.setattr(background, "cores", lambda: 1)  # so that nothing is built ahead
    switch = fail_when(monkeypatch, tmp_path, '[[ $* = *-O1* ]] && exec cc "$@"; kill -SEGV $$')
    u = leaf(5)
    loss = revstep.loop(torch.sin, u, steps=3).sum()
    switch.touch()
    with pytest.warns(RuntimeWarning, match="built with -O1.*crashed"):
        ours = torch.autograd.grad(loss, u)
    expected = torch.autograd.grad(plain_loop(torch.sin, u, steps=3).sum(), u)
    torch.testing.assert_close(ours, expected)


def test_a_build_is_tried_again_once_there_is_space():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for size, reason in ((0, "File too large"), (2000, "File size limit")):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            with pytest.raises(RuntimeError, match=f"{reason}.*free some space"):
                build.load(ANSWER, {})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert build.load(ANSWER, {}).functions.answer() == 7


@pytest.mark.parametrize("full", ["cache", "temporary directory"])
def test_one_full_directory_gives_way_to_the_other(tmp_path, monkeypatch, full):
    make, write = tempfile.mkdtemp, disk_cache._write

    def check_space(folder):
        if (folder == tmp_path / "cache") == (full == "cache"):
            raise OSError(errno.ENOSPC, "No space left on device")

    def mkdtemp(suffix=None, prefix=None, dir=None):
        check_space(dir)
        return make(suffix, prefix, dir)

    def write_entry(folder, keys, library):
        check_space(folder)
        return write(folder, keys, library)

    monkeypatch.setattr(tempfile, "mkdtemp", mkdtemp)
    monkeypatch.setattr(disk_cache, "_write", write_entry)
    library = build.load(ANSWER, {})
    assert (library.functions.answer(), library.openmp) == (7, True)
    assert bool(list((tmp_path / "cache").glob("*.so"))) == (full != "cache")


@pytest.mark.parametrize(
    ("owner", "name", "error", "message"),
    [
        (subprocess, "Popen", OSError(errno.ENOMEM, "Cannot allocate memory"), "not be started"),
        (
            ctypes,
            "CDLL",
            OSError("a.so: failed to map segment from shared object"),
            "not be loaded",
        ),
    ],
)
def test_no_address_space_to_start_or_load(monkeypatch, owner, name, error, message):
    def refuse(*args, **options):
        raise error

    monkeypatch.setattr(owner, name, refuse)
    with pytest.raises(RuntimeError, match=f"{message}.*ulimit -v"):
        build.load(ANSWER, {})


def test_on_macos_no_second_openmp_runtime_is_linked(tmp_path, monkeypatch):
    """Linux's clang and libomp stand in for Apple's clang and PyTorch's libomp."""
    if sys.platform != "linux" or not shutil.which("clang"):
        pytest.skip("needs clang on Linux")
    monkeypatch.setenv("CC", "clang")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        tools = next(toolchain.candidates(toolchain.find_compiler("clang")))
    tools = tools._replace(link_flags=tuple(f for f in tools.link_flags if "lookup" not in f))
    source = """#include "threads.h"
        static void note(const void *job, int thread, int team) {
            ((int *)job)[thread] = team;
        }
        int answer(void) { int teams[3] = {0}; on_threads(3, note, teams); return teams[2]; }
        """
    library = toolchain.run(build._command(tools, build.Request.of(source, {})), source)
    assert b"libomp" not in library
    (tmp_path / "a.so").write_bytes(library)

    runtime = subprocess.check_output(["clang", "-print-file-name=libomp.so.5"], text=True).strip()
    if not os.path.exists(runtime):
        pytest.skip("needs libomp")
    done = run_python(
        f"""
        import ctypes
        ctypes.CDLL({runtime!r}, ctypes.RTLD_GLOBAL)
        print(ctypes.CDLL({str(tmp_path / "a.so")!r}).answer())
        """,
        fresh=True,
    )
    assert done.stdout == "3\n"


def test_on_windows_loops_run_in_pytorch_and_say_why(tmp_path):
    done = run_python(
        f"""
        import os, sys, torch, tqdm
        for name in ("fork", "geteuid", "preadv", "pwritev", "register_at_fork", "sysconf"):
            delattr(os, name)
        sys.platform, sys.modules["resource"] = "win32", None
        import revstep
        u = torch.ones(3, requires_grad=True)
        tape = revstep.Tape(slots=2, offload={str(tmp_path)!r})
        revstep.loop(lambda u: 2 * u, u, steps=5, tape=tape).sum().backward()
        print(u.grad.tolist())
        """
    )
    assert done.stdout == "[32.0, 32.0, 32.0]\n"
    assert "no C kernels for Windows; run it under WSL" in done.stderr
    assert "gcc" not in done.stderr
