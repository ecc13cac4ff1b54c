"""Joins the general stepper's two passes."""

from revstep.core.specs import Cotangents, Leaves
from revstep.eager.forward import FirstPass
from revstep.eager.replay import Replay
from revstep.runtime.stepper import Outcome, Program, Stepper


class GeneralProgram(Program):
    def __init__(self, first: FirstPass) -> None:
        self._first, self._log = first, first.log

    def forward_pass(self, params: Leaves, lossy: bool) -> FirstPass:
        self._log.lossy = lossy
        return self._first

    def outcome(self, state: Leaves) -> Outcome:
        outcome = self._first.outcome(state)
        del self._first  # the graph keeps this program, and must not keep its own outputs
        return outcome

    def reverse_pass(self, params: Leaves, saved: Leaves, outputs_bar: Cotangents) -> Stepper:
        return Replay(self._log, params, saved, outputs_bar)
