"""The options that every loop takes."""

from typing import NamedTuple

import torch

from revstep.core import checks
from revstep.core.backends import Backend
from revstep.monitor import options as monitor_options
from revstep.monitor.options import Monitor
from revstep.tape import options
from revstep.tape.options import Tape


class Settings(NamedTuple):
    """A loop's options, as the user gave them."""

    tape: Tape | None
    backend: Backend
    progress: bool
    strong_zero: bool
    monitor: Monitor | None = None

    def are_defaults(self) -> bool:
        """Whether all but the back end are as the user would find them, and nothing is watched."""
        if self.monitor is not None or torch.is_anomaly_enabled():
            return False
        return self.tape is None and self.progress is False and self.strong_zero is False

    def check(self) -> None:
        """Raise for an option of the wrong type. The back end's name is checked as it is chosen."""
        options.checked(self.tape)
        checks.flag("progress", self.progress)
        checks.flag("strong_zero", self.strong_zero)
        monitor_options.check(self.monitor)
