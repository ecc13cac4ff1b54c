"""Cheaper C builds, for tests that use generated kernels but are not about their code.

Nearly all of gcc's time on a large step goes on optimising the helpers that were inlined into it.
Without inlining it takes a sixth as long. The results have the same bits, since sums keep their
order and a multiply and an add fuse only where the source says so.
"""

from unittest import mock

from revstep.kernels.c import generated

OPTIONS = ("-O1", "-fno-inline", "-Dalways_inline=unused")


def enabled():
    """A context. Hand-written kernels keep the real flags: they are built once, for all tests."""
    return mock.patch.object(generated, "_OPTIONS", (*generated._OPTIONS, *OPTIONS))
