import random
import tracemalloc

import numpy as np
import pytest
import torch

from growrl.errors import GrowrlError
from growrl.storage import DamagedFileError, load_tree, save_tree

SHARED = torch.arange(6.0).reshape(2, 3)
TREE = {
    "plain": [None, True, 2**70, 0.1, float("inf"), "text", (1, (2,))],
    3: {"tuple": "a key that is also a type's name"},
    "arrays": [np.arange(6).reshape(2, 3).T, np.zeros(0, np.int16), np.array([True])],
    "tensors": [
        *(SHARED, SHARED.T, SHARED[1], SHARED[1:, 1]),
        *(torch.tensor(1.0), torch.ones(2, dtype=torch.bfloat16), torch.ones(1).double()),
    ],
}


@pytest.fixture
def path(tmp_path):
    save_tree(tmp_path / "state", TREE, kind="test", version=1)
    return tmp_path / "state"


def test_a_tree_comes_back_with_its_types(path):
    tree = load_tree(path, kind="test", version=1)
    assert (tree["plain"], tree[3]) == (TREE["plain"], TREE[3])
    for key in ("arrays", "tensors"):
        for found, saved in zip(tree[key], TREE[key], strict=True):
            assert (type(found), found.dtype) == (type(saved), saved.dtype)
            assert found.tolist() == saved.tolist()


def test_no_damage_passes_for_other_values(path):
    whole, dice = path.read_bytes(), random.Random(0)
    expected = repr(load_tree(path, kind="test", version=1))
    refused = 0
    for _ in range(300):
        data = bytearray(whole)
        data[dice.randrange(len(data))] ^= 1 << dice.randrange(8)
        path.write_bytes(data[: dice.choice([None, None, dice.randrange(len(data))])])
        try:
            assert repr(load_tree(path, kind="test", version=1)) == expected
        except GrowrlError:
            refused += 1
    assert refused > 290


def test_another_kind_and_a_newer_version_are_told_apart(path):
    with pytest.raises(DamagedFileError, match="not a growrl tracker file"):
        load_tree(path, kind="tracker", version=1)
    with pytest.raises(GrowrlError, match="Upgrade growrl") as caught:
        load_tree(path, kind="test", version=0)
    assert not isinstance(caught.value, DamagedFileError)


def test_objects_are_refused_and_the_old_file_stays(path):
    before = path.read_bytes()
    with pytest.raises(GrowrlError, match="without pickle"):
        save_tree(path, {"x": object()}, kind="test", version=1)
    assert path.read_bytes() == before


def test_a_folder_in_place_of_a_file_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(IsADirectoryError, match="give a file's name"):
        save_tree(".", {}, kind="tracker", version=1)


def test_the_same_tree_gives_the_same_bytes(path, tmp_path):
    """Safetensors writes several metadata keys in an order that differs from save to save."""
    for _ in range(8):
        save_tree(tmp_path / "again", TREE, kind="test", version=1)
        assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_a_large_array_is_written_without_a_copy(tmp_path):
    replay = np.ones(20_000_000, np.uint8)
    tracemalloc.start()
    save_tree(tmp_path / "state", {"replay": replay}, kind="test", version=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < replay.nbytes / 10
    assert load_tree(tmp_path / "state", kind="test", version=1)["replay"].sum() == replay.size
