"""Building and caching C kernels, and running where a compiler, OpenMP or Triton is missing."""

import os
import platform
import re
import shutil
import stat
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import revstep
from revstep.kernels.advection import c_routines
from revstep.kernels.c import background, build, toolchain
from tests.conftest import Target
from tests.support import advection_arrays, check_advection, run_python

C, AUTO = Target("c", "cpu"), Target("auto", "cpu")


def forget_builds():
    background.cancel()
    revstep.release_memory()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, as a new process finds it."""
    monkeypatch.setenv("REVSTEP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    forget_builds()
    yield tmp_path / "cache"
    forget_builds()


@pytest.fixture
def answer(tmp_path):
    """Builds a tiny library as a new process would, and returns what it computes."""
    source = tmp_path / "answer.c"

    def load(value=1, text="int answer(void) { return VALUE; }"):
        source.write_text(text)
        forget_builds()
        return build.load(source, {"VALUE": value}).functions.answer()

    return load


def use_compiler(monkeypatch, folder, script):
    """Set CC to a shell script."""
    wrapper = folder / "a compiler"
    wrapper.write_text(f"#!/bin/sh\n{script}\n")
    wrapper.chmod(0o700)
    monkeypatch.setenv("CC", f"'{wrapper}'")


def test_entries_are_private_reused_and_keyed(cache, answer, monkeypatch):
    assert (answer(1), answer(2), answer(2, "int answer(void) { return -VALUE; }")) == (1, 2, -2)
    monkeypatch.setattr(build, "_cpu", lambda: ["another machine"])
    assert answer(1) == 1
    assert [stat.S_IMODE(p.stat().st_mode) for p in (cache, *cache.glob("*.link"))] == [0o700] * 5
    monkeypatch.setattr(toolchain, "run", lambda *_: pytest.fail("compiled again"))
    assert answer(1) == 1


def test_a_damaged_entry_is_rebuilt(cache, tmp_path):
    (tmp_path / "a.c").write_text("int answer(void) { return 7; }")
    code = f"""
        import pathlib
        from revstep.kernels.c import build
        print(build.load(pathlib.Path({str(tmp_path / "a.c")!r}), {{}}).functions.answer())
        """
    run_python(code)
    for keep in (100, 5000):
        (entry,) = cache.glob("*.so")
        entry.write_bytes(entry.read_bytes()[:keep])
        assert run_python(code).stdout == "7\n"


def test_concurrent_processes_share_an_empty_cache(cache):
    code = """
        import torch, revstep
        print(revstep.advection_diffusion(torch.eye(5), 1, 0.1, 0.1, 3, backend="c").tolist())
        """
    with ThreadPoolExecutor(4) as pool:
        assert len({done.stdout for done in pool.map(run_python, [code] * 4)}) == 1
    assert {entry.suffix for entry in cache.iterdir()} == {".so", ".link", ".tally"}


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_no_large_system_header_is_parsed(cache, tmp_path, monkeypatch, compiler):
    if not shutil.which(compiler) or platform.machine() != "x86_64":
        pytest.skip(f"needs {compiler} on x86")
    parsed = tmp_path / "parsed"
    use_compiler(monkeypatch, tmp_path, f'exec {compiler} -H "$@" 2>"{parsed}"')
    text = '#include "dtypes.h"\nint answer(void) { return vec_sqrt(splat(9))[1]; }'
    assert build.load(text, {"REAL_BYTES": 4}).functions.answer() == 3
    assert "simd.h" in parsed.read_text()
    assert not re.search(r"intrin\.h|/math\.h", parsed.read_text())


def test_a_home_that_cannot_be_written(cache, answer, tmp_path, monkeypatch):
    (tmp_path / "home").write_text("a file, which even root cannot make a directory in")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("REVSTEP_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert answer(3) == 3
    assert list((tmp_path / f"revstep-{os.geteuid()}").glob("*.so"))


def test_a_directory_that_others_can_write_is_not_used(cache, answer):
    cache.mkdir()
    cache.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="chmod 700"):
        assert answer(4) == 4
    assert not list(cache.iterdir())


@pytest.mark.parametrize("cc", ["no-such-compiler", "false"])
def test_without_a_compiler_auto_warns_once_and_c_raises(cache, monkeypatch, cc):
    monkeypatch.setenv("CC", cc)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype in (torch.float64, torch.float32):
            check_advection(advection_arrays((5, 7)), 3, AUTO, dtype)
    (warning,) = caught
    assert "install gcc or clang" in str(warning.message)
    assert warning.filename.endswith("support.py")
    with pytest.raises(RuntimeError, match="backend='c' cannot run"):
        revstep.advection_diffusion(torch.ones(3, 5), 1, 1, 1, 1, backend="c")


def test_without_openmp_kernels_run_on_one_thread(cache, tmp_path, monkeypatch):
    use_compiler(monkeypatch, tmp_path, 'case "$*" in *-fopenmp*) exit 1;; esac; exec cc "$@"')
    torch.set_num_threads(2)
    with pytest.warns(RuntimeWarning, match="one thread"):
        check_advection(advection_arrays((97, 89)), 5, C)


def test_a_kernels_own_error_does_not_pass_for_a_lack_of_openmp(cache):
    with pytest.raises(RuntimeError, match="only with threads"):
        build.load("#ifdef _OPENMP\n#error only with threads\n#endif", {})
    assert build.load("int answer(void) { return 7; }", {}).openmp


def test_without_native_instructions(cache, tmp_path, monkeypatch):
    use_compiler(monkeypatch, tmp_path, 'case "$*" in *=native*) exit 1;; esac; exec cc "$@"')
    library = build.load("int answer(void) { return 7; }", {})
    assert (library.functions.answer(), library.openmp) == (7, True)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_kernels_follow_the_thread_count(monkeypatch, threads):
    seen, plan = set(), c_routines.SweepRoutine.plan

    def noting_plan(routine, team, *rest):
        fields = plan(routine, team, *rest)
        seen.add((team, fields[c_routines.Sweep._fields.index("strips")]))
        return fields

    monkeypatch.setattr(c_routines.SweepRoutine, "plan", noting_plan)
    torch.set_num_threads(threads)
    check_advection(advection_arrays((97, 89)), 5, C)
    assert seen == {(threads, threads)}


@pytest.mark.filterwarnings("ignore:revstep.*OpenMP")
@pytest.mark.parametrize(
    ("compiler", "flags"), [("gcc", "-mno-avx512f"), ("gcc", "-mno-avx"), ("clang", "")]
)
def test_other_vector_widths_and_compilers(cache, tmp_path, monkeypatch, compiler, flags):
    if not shutil.which(compiler) or (flags and platform.machine() != "x86_64"):
        pytest.skip(f"needs {compiler} {flags}")
    use_compiler(monkeypatch, tmp_path, f'exec {compiler} "$@" {flags}')
    for ny in (1, 2, 3, 8, 19, 131):
        check_advection(advection_arrays((37, ny)), 7, C, torch.float32)
        check_advection(advection_arrays((37, ny), kappa=(37, ny)), 7, C, torch.float64)


def test_without_triton():
    done = run_python(
        """
        import sys
        sys.modules["triton"] = None
        import torch, revstep
        c = torch.ones(3, 5, requires_grad=True)
        revstep.advection_diffusion(c, 1, 0.1, 0.1, 3).sum().backward()
        try:
            revstep.advection_diffusion(c, 1, 0.1, 0.1, 3, backend="triton")
        except RuntimeError as error:
            print(error)
        """
    )
    assert "install triton" in done.stdout


def test_triton_refuses_cpu_tensors_outside_the_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        revstep.advection_diffusion(torch.ones(3, 5), 1, 1, 1, 1, backend="triton")
