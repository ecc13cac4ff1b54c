"""Runs compiled kernels on the CPU, through Triton's own launcher and a stub CUDA driver.

The driver translates sm_90 PTX to C. It shows wrong values, misaligned accesses and misuse of the
launcher, and knows nothing of races, streams or graphs.
"""

import importlib
import re
import sys

from tests.support import STUB_DRIVER


def install():
    """Call it before any kernel is defined."""
    sys.path.append(str(STUB_DRIVER.parent))
    driver = importlib.import_module(STUB_DRIVER.stem)
    translate = driver.ptx_to_c.translate
    driver.ptx_to_c.translate = lambda ptx: translate(_unpacked(ptx))
    driver.install()


def _unpacked(ptx):
    """The translator lacks the addition of two pairs of 16-bit integers."""
    halves = (
        r"mov.b32 {%low_a, %high_a}, \2; mov.b32 {%low_b, %high_b}, \3; "
        r"add.s16 %low_a, %low_a, %low_b; add.s16 %high_a, %high_a, %high_b; "
        r"mov.b32 \1, {%low_a, %high_a};"
    )
    return re.sub(r"add\.[su]16x2\s+(\S+), (\S+), (\S+);", halves, ptx)
