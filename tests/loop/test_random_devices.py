"""Random state on devices other than the CPU and CUDA, against a stand-in for their modules."""

import types

import pytest
import torch

from revstep.runtime.rng import Generators


@pytest.fixture(params=["mps", "xpu", "mtia"])
def accelerator(request, monkeypatch):
    """A device, and the generator behind its module's `get_rng_state` and `set_rng_state`."""
    device = torch.device(request.param, 0)
    generators = {device: torch.Generator()}
    module = types.SimpleNamespace(
        get_rng_state=lambda device: generators[device].get_state(),
        set_rng_state=lambda state, device: generators[device].set_state(state),
    )
    monkeypatch.setattr(torch, device.type, module)
    return device, generators[device]


def test_a_draw_is_seen_and_replayed(accelerator):
    device, generator = accelerator
    randomness = Generators([torch.device("cpu"), device, device])
    before = randomness.get_states()
    drawn = torch.rand(3, generator=generator)
    assert list(map(torch.equal, before, randomness.get_states())) == [True, False]
    randomness.set_states(before)
    assert torch.equal(torch.rand(3, generator=generator), drawn)


def test_a_default_generator_that_is_also_named_replays_from_the_start(accelerator):
    device, generator = accelerator
    randomness = Generators([device])
    before = randomness.get_states()
    drawn = torch.rand(3, generator=generator)
    randomness.set_states(randomness.adopt({generator: generator.get_state()}, before))
    assert torch.equal(torch.rand(3, generator=generator), drawn)


def test_a_device_whose_state_cannot_be_saved_is_announced():
    assert len(Generators([torch.device("meta")]).get_states()) == 1
    with pytest.warns(RuntimeWarning, match="random state of xla devices"):
        Generators([torch.device("xla", 0)])
