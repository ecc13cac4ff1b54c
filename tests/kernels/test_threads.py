"""The thread on which a forked process makes its native calls."""

import pytest

from revstep.kernels.c import threads
from tests.support import run_python


def test_ctrl_c_leaves_no_kernel_running():
    """One that ran on would write to a tape that the next pass may be reading."""
    done = run_python(
        """
        import signal, threading, time
        from revstep.kernels.c import threads
        threads._pool_owner, ended = None, []
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def kernel(team, delay):
            time.sleep(delay)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)
            ended.append(team)
        for team, delay in ((2, 0), (3, 0.05)):  # as the thread starts, and later
            try:
                threads.call(kernel, team, delay, keep_alive=None)
            except KeyboardInterrupt:
                print(ended, threading.active_count())
        """
    )
    assert done.stdout.splitlines() == ["[2] 1", "[2, 3] 1"]


def test_a_call_that_fails_raises_in_the_caller(monkeypatch):
    monkeypatch.setattr(threads, "_pool_owner", None)
    with pytest.raises(ZeroDivisionError):
        threads.call(divmod, 2, 0, keep_alive=None)
