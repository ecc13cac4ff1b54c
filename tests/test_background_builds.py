"""Builds that run side by side: what is built ahead, what is built once, and what is said of it."""

import signal
import time
from unittest import mock

import pytest
import torch

import revstep
from revstep.core import progress
from revstep.kernels.c import background, build, toolchain, units
from revstep.kernels.c.units import Source
from tests.loop.support import leaf, plain_loop
from tests.support import run_python
from tests.test_build import cache, forget_builds, use_compiler  # noqa: F401

pytestmark = pytest.mark.usefixtures("cache")


@pytest.fixture(autouse=True)
def _four_cores(monkeypatch):
    monkeypatch.setattr(background, "cores", lambda: 4)


@pytest.fixture
def compiled(monkeypatch):
    """The files that compilers have been started on."""
    files, start = [], toolchain.Compilation._start

    def noting_start(compilation, command, source):
        files.append(source)
        return start(compilation, command, source)

    monkeypatch.setattr(toolchain.Compilation, "_start", noting_start)
    return files


def request(*numbers, padding=0):
    """Of a function `f<n>` that returns n, for each number."""
    code = "int f{0}(void) {{ return SAME({0}); }}" + padding * " "
    sources = (Source(("#define SAME(n) n",), code.format(n)) for n in numbers)
    return build.Request(tuple(sources), (), threaded=False)


def answers(*numbers, padding=0):
    libraries = build.load_all(request(*numbers, padding=padding))
    return tuple(lib.functions[f"f{n}"]() for n, lib in zip(numbers, libraries, strict=True))


def test_files_are_balanced_and_not_too_small():
    def lengths(sizes, most):
        sources = {str(n): Source(("#pragma once",), "x" * size) for n, size in enumerate(sizes)}
        found = units.divide(sources, most)
        assert sorted(key for unit in found for key in unit.keys) == sorted(sources)
        assert all(unit.text.count("#pragma") == 1 for unit in found)
        return sorted(unit.text.count("x") for unit in found)

    assert lengths([10_000, 50_000, 20_000, 30_000, 10_000], 2) == [60_000, 60_000]
    assert lengths([100] * 20, 8) == [2000]
    assert lengths([100_000], 8) == [100_000]
    assert lengths([], 8) == []


def test_each_source_is_built_once_however_it_is_grouped(compiled, monkeypatch):
    assert build.start(request(0, 1, 2, 3, 4, padding=9000))
    assert len(compiled) == 4
    assert build.start(request(4, 5, padding=9000))
    assert answers(4, 5, 1, 2, 3, padding=9000) == (4, 5, 1, 2, 3)
    assert "".join(compiled).count("int f") == 6

    forget_builds()
    monkeypatch.setattr(background, "cores", lambda: 1)
    assert not build.start(request(5, 2, padding=9000))
    assert answers(5, 2, padding=9000) == (5, 2)
    assert len(compiled) == 5


def test_only_so_many_compilers_run(compiled, monkeypatch):
    monkeypatch.setattr(background, "cores", lambda: 1)
    for number in range(5):
        build.start(request(number))
        assert len(background._own()) <= 3
    assert answers(0, 1, 2, 3, 4) == (0, 1, 2, 3, 4)
    assert len(compiled) == 5


@pytest.mark.parametrize(
    ("cores", "running", "is_spare"), [(1, 0, False), (2, 1, True), (2, 2, False), (4, 4, True)]
)
def test_a_guess_needs_a_spare_core(tmp_path, monkeypatch, cores, running, is_spare):
    use_compiler(monkeypatch, tmp_path, "exec sleep 60")
    monkeypatch.setattr(background, "cores", lambda: cores)
    for number in range(running):
        build.start(request(number))
    assert background.has_spare_core() == is_spare


def test_a_failure_shows_only_where_its_source_is_wanted():
    broken = build.Request((Source((), "int f(void) { return missing; }"),), (), threaded=False)
    assert build.start(broken)
    assert answers(1) == (1,)
    with pytest.raises(RuntimeError, match="missing"):
        build.load_all(broken)
    assert not build.start(broken)


def test_a_compiler_that_is_interrupted_in_the_background_runs_again(tmp_path, monkeypatch):
    script = f'mkdir "{tmp_path}/once" 2>/dev/null && kill -INT $$; exec cc "$@"'
    use_compiler(monkeypatch, tmp_path, script)
    build.start(request(1))
    assert answers(1) == (1,)


def test_ctrl_c_stops_every_compiler(tmp_path, monkeypatch):
    use_compiler(monkeypatch, tmp_path, "exec sleep 60")
    for number in (1, 2):
        build.start(request(number))
    processes = [compilation._process for compilation in background._own().values()]
    monkeypatch.setattr(progress, "compiling", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        answers(1)
    assert [process.returncode for process in processes] == [-signal.SIGKILL] * 2
    assert not list(tmp_path.glob("revstep-*"))


def test_a_forked_child_builds_for_itself_and_exit_leaves_nothing(tmp_path, monkeypatch):
    use_compiler(monkeypatch, tmp_path, 'case "$*" in *-DSLOW*) exec sleep 60;; esac; exec cc "$@"')
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code = """
        import glob, multiprocessing, os
        from revstep.kernels.c import build
        source = "int answer(void) { return 7; }"

        def work(before_loading):
            build.start(build.Request.of(source, {"SLOW": 1}))
            build.start(build.Request.of(source, {}))
            before_loading()
            print(build.load(source, {}).functions.answer(), flush=True)

        def work_in_a_child():
            child = multiprocessing.get_context("fork").Process(target=work, args=(list,))
            child.start()
            child.join()
            assert len(glob.glob(f"{os.environ['TMPDIR']}/revstep-*")) == 2

        work(work_in_a_child)
        """
    assert run_python(code, timeout=50).stdout == "7\n7\n"
    assert not list(tmp_path.glob("revstep-*"))


def whole(state, x):
    u, v = state
    return (u * v.roll(1) + x, v * u), u * x


def in_parts(state, x):
    u, v = state
    return (u * (u * v.roll(1) + x).sort().values, v * u), u * x


@pytest.mark.filterwarnings("ignore:revstep.*sort")
@pytest.mark.parametrize(("step", "every"), [(whole, 1), (whole, 2), (in_parts, 1)])
def test_the_backward_pass_finds_its_kernels_started(compiled, step, every):
    inputs = (leaf(13), leaf(13), leaf(5, 13))
    state, ys = revstep.scan(step, inputs[:2], inputs[2], every=every, backend="c")
    count = len(compiled)
    torch.autograd.grad(sum(result.sum() for result in (*state, ys)), inputs)
    assert len(compiled) == count


def test_no_reverse_kernel_is_built_ahead_without_a_gradient_or_a_build(compiled):
    u = leaf(7)
    with torch.no_grad():
        revstep.loop(torch.sin, u, steps=2, backend="c")
    forget_builds()
    last = revstep.loop(torch.sin, u, steps=2, backend="c")
    assert len(compiled) == 2  # the time loop and the forward kernel
    expected = torch.autograd.grad(plain_loop(torch.sin, u, steps=2).sum(), u)
    torch.testing.assert_close(torch.autograd.grad(last.sum(), u), expected)


def test_a_long_compilation_is_announced_once(monkeypatch, capsys):
    def compile_for(*seconds, pause=0.1):
        for length in seconds:
            now[0] += pause
            with progress.compiling("stirring"):
                now[0] += length
        return capsys.readouterr().err.splitlines()

    now = [time.monotonic() + 100]
    monkeypatch.setattr(progress, "_latest", progress._Compilation())
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.delenv(progress.QUIET_VARIABLE)
    assert not compile_for(1, 1, 1, 1, 1, pause=2)
    (line,) = compile_for(2, 1, 5, 5, pause=1.5)
    assert line.startswith("revstep: stirring")
    assert progress.QUIET_VARIABLE in line
    now[0] += 10
    monkeypatch.setenv(progress.QUIET_VARIABLE, "1")
    assert not compile_for(5, 5)


def test_the_wait_for_a_compiler_is_announced(tmp_path, monkeypatch, capsys):
    use_compiler(monkeypatch, tmp_path, 'sleep 0.4; exec cc "$@"')
    monkeypatch.setattr(progress, "_latest", progress._Compilation())
    monkeypatch.setattr(progress, "_LONG_SECONDS", 0.1)
    monkeypatch.delenv(progress.QUIET_VARIABLE)
    assert answers(1) == (1,)
    assert capsys.readouterr().err.startswith("revstep: building C kernels with a compiler")
