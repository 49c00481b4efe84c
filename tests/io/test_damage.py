"""A bad file gives a clear error or valid data, and nothing else."""

import copy
import os
import pickle
import random
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces

from tests.io.helpers import assert_identical, containers, find, join_file, objects, split_file
from trajkit import TimeStepBatch, load, save
from trajkit.io import Dataset, FormatError
from trajkit.policies import LinearSchedule
from trajkit.replay import PrioritizedReplayBuffer, ReplayBuffer
from trajkit.testing import make_awkward_batch, make_env_spec, make_trajectory_batch

ROUNDS = 3000 if os.environ.get("HYPOTHESIS_PROFILE") == "deep" else 200
ODD_VALUES = [None, True, -1, 0, 1, 3, 2**31, 2**63, 1e300, "", "|O", "<U9", "<f8", "Box", [], {}]
ODD_VALUES += [[2**40, 2**40], [0], {"tuple": []}, {"dict": []}, {"int": "0x" + "f" * 40}]


def rich_batch():
    parts = {
        "box": spaces.Box(-1, 1, (2,)),
        "pair": spaces.Tuple([spaces.MultiBinary(2), spaces.Discrete(3)]),
        "text": spaces.Text(3),
        "list": spaces.Sequence(spaces.MultiBinary(2), stack=True),
    }
    return make_trajectory_batch(
        [2, 1],
        env_spec=make_env_spec(spaces.Dict(parts), None, 9),
        start_steps=[3, 0],
        provenance=True,
        history=True,
        env_infos={"any": objects(None, {"a": (1, b"b")}, np.str_("c")), "why": np.array([*"abc"])},
    )


def read_all(path, mmap=False):
    """Load, and use everything that was loaded."""
    content = load(path, mmap)
    if isinstance(content, ReplayBuffer):
        return [content.sample_trajectories(2)]
    if not isinstance(content, Dataset):
        return [content, content.split()[0]]
    if not len(content):
        return []
    shuffled = [steps for _, steps in content.minibatches(4, 0)]
    return [*content.batches(), content[-1], *shuffled]


@pytest.fixture(params=["batch", "time_steps", "dataset", "replay"])
def good_file(request, path):
    batch = rich_batch()
    if request.param == "dataset":
        dataset = Dataset(path, "a")
        dataset.append(batch)
        dataset.append(batch[1])
    elif request.param == "replay":
        beta = LinearSchedule(0.4, 1, 100)
        buffer = PrioritizedReplayBuffer(batch.env_spec, 4, env_infos=["why"], seed=0, beta=beta)
        buffer.add(batch)
        buffer.sample(2)
        save(buffer, path)
    else:
        save(
            batch if request.param == "batch" else TimeStepBatch.from_trajectory_batch(batch), path
        )
    return path.read_bytes()


def test_the_documented_layout_gives_a_file_that_loads(good_file, path):
    expected = read_all(path)
    path.write_bytes(join_file(split_file(good_file)))
    assert_identical(read_all(path), expected)


def test_every_truncation_is_called_so(good_file, path):
    for size in [*range(len(good_file) - 1, 40, -97), *range(40, -1, -4)]:
        os.truncate(path, size)
        with pytest.raises(FormatError, match=r"data\.traj is truncated"):
            load(path)


def test_every_flipped_bit_is_called_damage(good_file, path):
    rng = random.Random(0)
    for position in [*range(0, 48, 3), *rng.sample(range(len(good_file)), ROUNDS // 2)]:
        data = bytearray(good_file)
        data[position] ^= 1 << rng.randrange(8)
        path.write_bytes(data)
        with pytest.raises(FormatError, match=r"data\.traj is damaged"):
            read_all(path)


def test_zeroed_and_moved_blocks_give_an_error_or_the_same_data(good_file, path):
    expected = read_all(path)
    rng = random.Random(1)
    for _ in range(ROUNDS // 4):
        size = rng.choice([8, 64, 512])
        source, target = (rng.randrange(len(good_file) - size) for _ in "st")
        data = bytearray(good_file)
        data[target : target + rng.choice([0, size])] = rng.choice(
            [bytes(size), good_file[source : source + size]]
        )
        path.write_bytes(data)
        try:
            found = read_all(path)
        except FormatError:
            continue
        assert_identical(found, expected)


def mutate(records, rng):
    """Change one JSON value or one byte of an array."""
    header, arrays = rng.choice(records)
    if any(arrays) and rng.random() < 0.25:
        array = rng.choice(list(filter(None, arrays)))
        array[rng.randrange(len(array))] = rng.choice([0, 1, 3, 0x7F, 0xFF, rng.randrange(256)])
        return
    nodes = list(filter(None, containers(header)))
    node = rng.choice(nodes)
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if rng.random() < 0.15:
        del node[key]
    else:
        node[key] = copy.deepcopy(rng.choice(ODD_VALUES if rng.random() < 0.8 else nodes))


@pytest.mark.slow
def test_mutations_with_right_checksums_give_an_error_or_valid_data(good_file, path):
    outcomes = set()
    for seed in range(ROUNDS):
        records = split_file(good_file)
        mutate(records, random.Random(seed))
        path.write_bytes(join_file(records))
        try:
            found = read_all(path, mmap=seed % 4 == 0)
        except FormatError:
            outcomes.add("refused")
            continue
        except MemoryError as error:  # a replay buffer's, before it allocates
            assert "Lower the capacity" in str(error)
            continue
        outcomes.add("valid")
        for batch in found:
            assert type(batch)(batch.env_spec, **batch._fields()).rewards is batch.rewards
            assert "Batch(" in repr(batch) + repr(batch.env_spec)
    assert outcomes == {"refused", "valid"}


def set_in(key, value, index=0):
    def edit(header):
        find(header, key)[index][key] = value

    return edit


def nest_content(header):
    for _ in range(100):
        header["content"] = {"tuple": [header["content"]]}


def enlarge_multi_binary(header):
    for node in containers(header):
        if node == ["n", 2]:
            node[1] = 2**24


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (set_in("shape", [2**40]), "more than the file holds"),
        (set_in("shape", [2**62, 2**62]), "more than the file holds"),
        (set_in("shape", [1] * 33), "at most 32"),
        (set_in("shape", [-1]), "not a size"),
        (set_in("dtype", "<U99999999"), "more than the file holds"),
        (set_in("dtype", "|O"), "not a dtype"),
        (set_in("offset", 0, 1), "does not begin where"),
        (set_in("steps", 2**40), "cannot hold"),
        (set_in("kind", "pickle"), "not a kind"),
        (nest_content, "nested deeper than the limit"),
        (enlarge_multi_binary, "MultiBinary values"),
    ],
)
def test_false_declarations_are_refused_without_allocating(edit, message, path):
    save(rich_batch(), path)
    records = split_file(path.read_bytes())
    edit(records[0][0])
    path.write_bytes(join_file(records))
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=f"is damaged.*{message}"):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_json_nested_past_the_stack_is_refused(path):
    path.write_bytes(join_file([(b"[" * 200_000, [])]))
    with pytest.raises(FormatError, match="nested deeper than the limit of 384"):
        load(path)


def test_a_newer_version_says_to_upgrade(good_file, path):
    path.write_bytes(join_file(split_file(good_file), version=4))
    for read in (load, Dataset, lambda path: Dataset(path, "a")):
        with pytest.raises(FormatError, match=r"has a newer format, 4.*Upgrade"):
            read(path)


class MakesDirectory:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_foreign_files_are_named_and_never_run(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(3))
    np.savez(tmp_path / "a.npz", np.zeros(3))
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(MakesDirectory(tmp_path / "ran")))
    (tmp_path / "a.csv").write_text("a,b\n1,2\n")
    os.mkfifo(tmp_path / "pipe")
    for name, what in {
        "a.npy": "a .npy file",
        "a.npz": "a zip archive",
        "a.pkl": "a pickle",
        "a.csv": "begins with b'a,b",
        "pipe": "a pipe",
        ".": "a directory",
    }.items():
        with pytest.raises(FormatError, match=f"is not a trajkit file: .*{what}"):
            load(tmp_path / name)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "absent")


def test_damage_names_the_column_and_spares_the_other_trajectories(path):
    image = make_awkward_batch("image")
    batch = make_trajectory_batch([50, 50, 50], env_spec=image.env_spec)
    Dataset(path, "a").append(batch)
    data = bytearray(path.read_bytes())
    data[data.index(batch.observations[-1].tobytes())] ^= 1
    path.write_bytes(data)
    assert Dataset(path)[:2] == batch[:2]
    with pytest.raises(FormatError, match="observations fails its checksum"):
        Dataset(path)[2]
