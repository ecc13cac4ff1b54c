"""Pickles of `CSR` and `Tape`: what they name, what they keep, and what they refuse."""

import copy
import io
import pickle
import zipfile

import pytest
import torch

import revstep

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:Couldn.t retrieve source")

X = torch.tensor([1.0, 2, 4, 8], dtype=torch.float64)


class Scaled(revstep.CSR):
    def __init__(self):
        super().__init__([0, 2, 3], [3, -1, 1], 4, signed=True)
        self.scale = torch.nn.Parameter(torch.tensor(2.0))
        self.format = "an attribute of the user's"

    def forward(self, x):
        return self.scale * super().forward(x)


def add_one(module, inputs, output):
    return output + 1


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    file.seek(0)
    return file


def from_state(cls, state):
    value = cls.__new__(cls)
    value.__setstate__(state)
    return value


def matrix():
    return revstep.CSR.from_matrix(torch.tensor([[0, 1.5, 0, -1], [2, 0, 0, 0]]).to_sparse_csr())


COPIES = {
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "torch.save": lambda value: torch.load(saved(value), "cpu", weights_only=False),
    "no zip": lambda value: torch.load(
        saved(value, _use_new_zipfile_serialization=False), weights_only=False
    ),
}


@pytest.mark.parametrize("how", COPIES)
def test_a_subclass_keeps_its_rows_attributes_and_hooks(how):
    gather = Scaled().eval()
    gather.register_forward_hook(add_one)
    twin = COPIES[how](gather)
    assert (type(twin), twin.training, twin.format) == (Scaled, False, gather.format)
    assert vars(twin).keys() == vars(gather).keys()
    assert twin(X).tolist() == gather(X).tolist() == [15, 5]
    assert list(twin.state_dict()) == ["scale"]
    assert COPIES[how](matrix())(X).tolist() == [-5, 2]


@pytest.mark.parametrize("how", COPIES)
def test_a_tape_comes_back_equal(how, tmp_path):
    tape = revstep.Tape("2MiB", 5, tmp_path, torch.float16)
    assert vars(COPIES[how](tape)) == vars(tape)


def test_only_public_names_are_saved():
    file = saved([matrix(), revstep.Tape(slots=3)])
    with zipfile.ZipFile(file) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("data.pkl"))
        assert b"revstep." not in archive.read(name)
    file.seek(0)
    with torch.serialization.safe_globals([revstep.CSR, revstep.Tape]):
        gather, tape = torch.load(file, weights_only=True)
    assert (gather(X).tolist(), tape.slots) == ([-5, 2], 3)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_map_location_moves_it(device):
    gather = torch.load(saved(matrix()), device, weights_only=False)
    with pytest.raises(ValueError, match=f"the CSR is on {device}"):
        gather(X)


def test_a_state_shares_no_memory_with_either_module():
    gather = matrix()
    state = gather.__getstate__()
    twin = from_state(revstep.CSR, state)
    for name in ("offsets", "indices", "values"):
        state["_pattern"][name].fill_(2**30)
    assert gather(X).tolist() == twin(X).tolist() == [-5, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": torch.tensor([1, 4, 0])}, r"indices\[1\] is 4"),
        ({"indices": torch.tensor([1, -1, 0])}, r"indices\[1\] is -1"),
        ({"offsets": torch.tensor([0, 2, 9])}, r"offsets\[2\] is 9"),
        ({"offsets": torch.tensor([0.0, 2, 3])}, "offsets must be int32"),
        ({"size": 2}, "for x of size 2"),
        ({"values": torch.ones(2)}, "one real value for each of its 3"),
    ],
)
def test_damaged_rows_are_refused(change, message):
    state = matrix().__getstate__()
    state["_pattern"].update(change)
    with pytest.raises(ValueError, match=f"saved CSR is damaged.*{message}"):
        from_state(revstep.CSR, state)


def test_a_damaged_tape_is_refused():
    with pytest.raises(ValueError, match="slots"):
        from_state(revstep.Tape, {**revstep.Tape().__getstate__(), "slots": 0})


def test_a_tapes_directory_is_needed_only_when_it_is_used(tmp_path):
    folder = tmp_path / "scratch"
    folder.mkdir()
    data = pickle.dumps(revstep.Tape(offload=folder))
    folder.rmdir()
    tape = pickle.loads(data)
    with pytest.raises(FileNotFoundError, match="does not exist; create it"):
        revstep.advection_diffusion(torch.ones(3, 5, requires_grad=True), 1, 1, 1, 2, tape=tape)


@pytest.mark.parametrize("make", [matrix, revstep.Tape])
def test_a_later_format_asks_for_an_upgrade(make):
    value = make()
    with pytest.raises(ValueError, match=r"saved in format 3.*upgrade revstep"):
        from_state(type(value), {"_revstep_format": 3})
