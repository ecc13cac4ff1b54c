"""Generated and hand-written C for other CPUs and compilers than this machine's own."""

import platform
import re
import shutil
import subprocess

import pytest
import torch

import revstep
from revstep.check.cases import CASES
from revstep.check.target import Target
from revstep.kernels.c import build, generated, tiered, toolchain, units
from tests.test_build import use_compiler

# Between them they use every header, in both precisions.
KINDS = (
    "advection, float32 fields",
    "gather and products, float64",
    "boundary conditions",
    "reductions",
    "points",
    "mesh",
    "particles",
    "functions, float32",
    "rounded tape",
)

ARM_GCC = "aarch64-linux-gnu-gcc"

x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def hold_to_eager_autograd():
    for kind in KINDS:
        assert CASES[kind](Target("cpu", "c")).startswith("error")
    revstep.release_memory()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiered, "most_functions", lambda: 0)
        patch.setattr(generated, "is_cached", lambda program: False)
        assert CASES["boundary conditions"](Target("cpu", "c")).startswith("error")
    revstep.release_memory()


@pytest.mark.filterwarnings("ignore:revstep.*OpenMP")
@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        pytest.param("gcc", "-march=x86-64", marks=[x86, needs("gcc")], id="SSE2"),
        pytest.param("gcc", "-march=x86-64-v3", marks=[x86, needs("gcc")], id="AVX2"),
        pytest.param("clang", "", marks=needs("clang"), id="clang"),
    ],
)
def test_values_and_gradients(tmp_path, monkeypatch, compiler, flags):
    if flags.endswith("v3") and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("needs a CPU with AVX-512: on one with AVX2, every other test covers this")
    use_compiler(monkeypatch, tmp_path, f'exec {compiler} "$@" {flags}')
    revstep.release_memory()  # a kernel keeps the code that it first loaded
    hold_to_eager_autograd()
    revstep.release_memory()


@pytest.fixture(scope="module")
def requests():
    """What the cases build."""
    found, load_all = set(), build.load_all

    def record(request):
        found.add(request)
        return load_all(request)

    revstep.release_memory()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "load_all", record)
        hold_to_eager_autograd()
    return found


@pytest.mark.parametrize(
    ("compiler", "flag", "register"),
    [
        pytest.param(
            "gcc", "-march=skylake-avx512", b"zmm", marks=[x86, needs("gcc")], id="AVX-512"
        ),
        pytest.param(ARM_GCC, "-march=armv8-a", b".4s", marks=needs(ARM_GCC), id="ARM"),
    ],
)
def test_every_kind_compiles(requests, compiler, flag, register):
    tools = next(toolchain.candidates(toolchain.find_compiler(compiler)))
    flags = [f for f in tools.flags if "native" not in f]
    flags += [flag, "-O1", "-Werror=implicit-function-declaration"]
    tools = tools._replace(flags=tuple(flags), link_flags=("-S",))
    listings = [toolchain.run(build._command(tools, r), units.joined(r.sources)) for r in requests]
    assert len(listings) >= len(KINDS)
    assert any(register in listing for listing in listings)


INTRINSICS = """#include "cells.h"
vec a(vec x, vec y, vec z) { return mul_add(x, y, z); }
vec b(vec x) { return vec_sqrt(x); }
vec c(vec x) { return vec_floor(vec_sqrt(vec_ceil(vec_sqrt(vec_trunc(vec_sqrt(vec_rint(x))))))); }
vec d(vec x, vec y, vec z) { return choose(is_gt(x, y) ^ is_ge(x, z) ^ is_lt(y, z), x, y); }
vec e(vec x, vec y, vec z) { return choose(is_le(x, y) ^ is_eq(x, z) ^ is_ne(y, z), x, y); }
vec f(vec x, real *p, int y, int a, int b) { return load_between(x, p, 1, y, a, b); }
vec g(real *p, int n, real y) { return with_lane(load_part(p, n), n, y); }
void h(real *p, real *q, vec x, int n) { store_part(p, x, n), stream(q, x), stream_fence(); }
"""


@pytest.mark.long
@pytest.mark.parametrize("size", [4, 8])
@pytest.mark.parametrize(
    "command",
    [
        pytest.param(["gcc", "-march=sandybridge"], marks=[x86, needs("gcc")], id="AVX"),
        pytest.param(["gcc", "-march=haswell"], marks=[x86, needs("gcc")], id="AVX2"),
        pytest.param(["gcc", "-march=skylake-avx512"], marks=[x86, needs("gcc")], id="AVX-512"),
        pytest.param(["clang", "-march=haswell"], marks=[x86, needs("clang")], id="clang-AVX2"),
        pytest.param(["clang", "-march=skx"], marks=[x86, needs("clang")], id="clang-AVX-512"),
        pytest.param([ARM_GCC], marks=needs(ARM_GCC), id="ARM"),
    ],
)
def test_our_intrinsics_give_the_same_code_as_the_compilers_own(command, size):
    def instructions(*flags):
        flags += ("-O2", f"-DREAL_BYTES={size}", f"-I{build._HEADERS}", "-S", "-o-", "-xc", "-")
        listing = subprocess.check_output([*command, *flags], input=INTRINSICS, text=True)
        return sorted(re.findall(r"^\t[a-z].*", listing, re.M))

    assert instructions() == instructions("-DSYSTEM_INTRINSICS")


@needs("gcc")
@pytest.mark.parametrize("size", [4, 8])
def test_the_c_library_computes_a_function_of_a_constant_too(tmp_path, size):
    """Padding is a constant in one copy of a stage's code, and may tie with a loaded cell."""
    (tmp_path / "main.c").write_text(
        """#include "vector_math.h"
        LANEWISE_UNARY(sinh) LANEWISE_UNARY(log1p) LANEWISE_UNARY(log10)
        __attribute__((flatten)) int main(void) {
            int wrong = 0;
            _Pragma("GCC unroll 12") for (int i = 1; i <= 12; i++) {
                const volatile real cell = i / 4.0;
                wrong |= vec_sinh(splat(i / 4.0))[0] != vec_sinh(splat(cell))[0];
                wrong |= vec_log1p(splat(i / 4.0))[0] != vec_log1p(splat(cell))[0];
                wrong |= vec_log10(splat(i / 4.0))[0] != vec_log10(splat(cell))[0];
            }
            return wrong;
        }
        """
    )
    flags = [*toolchain._FLAGS, *generated._OPTIONS, f"-DREAL_BYTES={size}", f"-I{build._HEADERS}"]
    subprocess.run(["gcc", *flags, "main.c", "-lm"], cwd=tmp_path, check=True)
    subprocess.run([tmp_path / "a.out"], check=True)


@needs(ARM_GCC, "qemu-aarch64")
@pytest.mark.parametrize("size", [4, 8])
def test_arm_rounds_a_multiply_add_once(tmp_path, size):
    """(1 + ε)(1 − ε) − 1 is −ε², or 0 if the product is rounded."""
    (tmp_path / "main.c").write_text(
        """#include <stdio.h>
        #include "vector_math.h"
        int main(void) {
            volatile real epsilon = REAL_BYTES == 8 ? DBL_EPSILON : FLT_EPSILON;
            const vec rest = mul_add(splat(1 + epsilon), splat(1 - epsilon), splat(-1));
            printf("%a %a", rest[0], vec_sqrt(-rest)[LANES - 1]);
        }
        """
    )
    flags = [*toolchain._FLAGS, f"-DREAL_BYTES={size}", f"-I{build._HEADERS}", "-static"]
    subprocess.run([ARM_GCC, *flags, "main.c", "-lm"], cwd=tmp_path, check=True)
    printed = subprocess.check_output(["qemu-aarch64", tmp_path / "a.out"], text=True)
    epsilon = torch.finfo(torch.float64 if size == 8 else torch.float32).eps
    assert list(map(float.fromhex, printed.split())) == [-(epsilon**2), epsilon]


@pytest.mark.long
@pytest.mark.parametrize("size", [4, 8])
@pytest.mark.parametrize(
    ("compiler", "runner"),
    [
        pytest.param(["gcc", "-march=x86-64"], [], marks=[x86, needs("gcc")], id="SSE2"),
        pytest.param([ARM_GCC], ["qemu-aarch64"], marks=needs(ARM_GCC, "qemu-aarch64"), id="ARM"),
    ],
)
def test_rounding_and_fmod_are_the_c_librarys(tmp_path, compiler, runner, size):
    (tmp_path / "main.c").write_text(
        """#include <math.h>
        #include "vector_math.h"
        int main(void) {
            int wrong = 0;
            for (int i = -999; i < 999; i++) {
                const real a = i / (real)10, b = 0.1;
                wrong |= vec_floor(splat(a))[1] != floor(a) || vec_ceil(splat(a))[1] != ceil(a);
                wrong |= vec_trunc(splat(a))[1] != trunc(a) || vec_rint(splat(a))[1] != rint(a);
                wrong |= vec_fmod(splat(a), splat(b))[1] != fmod(a, b);
            }
            return wrong;
        }
        """
    )
    flags = [*toolchain._FLAGS, f"-DREAL_BYTES={size}", f"-I{build._HEADERS}", "-static"]
    subprocess.run([*compiler, *flags, "main.c", "-lm"], cwd=tmp_path, check=True)
    subprocess.run([*runner, tmp_path / "a.out"], check=True)
