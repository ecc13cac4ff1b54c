"""Cheaper C builds, for tests that use generated kernels but are not about their code.

Nearly all of gcc's time on a large step goes on optimising the helpers that were inlined into it.
Without inlining it takes a sixth as long. The results have the same bits, since sums keep their
order and a multiply and an add fuse only where the source says so.
"""

import contextlib
from unittest import mock

from revstep.kernels.c import build

OPTIONS = ("-O1", "-fno-inline", "-Dalways_inline=unused")


@contextlib.contextmanager
def enabled():
    """Hand-written kernels keep the real flags: they are built once, and shared by all tests."""
    load = build.load

    def quick_load(source, defines, *options):
        is_generated = isinstance(source, str)
        return load(source, defines, *options, *(OPTIONS if is_generated else ()))

    with mock.patch.object(build, "load", quick_load):
        yield
