import os
import pickle
import signal
import subprocess
import sys
import tracemalloc
from collections import OrderedDict

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from tests.io.helpers import assert_identical, objects
from trajkit import EnvSpec, TimeStepBatch, TrajectoryBatch, load, save
from trajkit.data import _columns as columns
from trajkit.testing import make_env_spec, make_trajectory_batch
from trajkit.testing.strategies import trajectory_batches

TEXT = st.text(st.characters(), max_size=5)  # lone surrogates too
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.binary(max_size=4)
PLAIN_DATA = st.recursive(
    SCALARS | st.complex_numbers() | st.floats(width=32).map(np.float32),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.lists(inner, max_size=3).map(lambda items: objects(*items))
        | st.dictionaries(TEXT | st.integers(), inner, max_size=3)
        | st.frozensets(st.integers())
        | st.lists(st.floats(), max_size=3).map(np.array)
    ),
    max_leaves=6,
)


def round_trip(batch, path, **options):
    save(batch, path)
    loaded = load(path, **options)
    assert_identical(loaded, batch)
    return loaded


def frames(steps):
    spec = make_env_spec(spaces.Box(0, 255, (101, 101), np.uint8))
    return make_trajectory_batch([steps], env_spec=spec)


@pytest.mark.parametrize("mmap", [False, True])
def test_awkward_batches_round_trip_and_are_read_only(any_trajectory_batch, path, mmap):
    loaded = round_trip(any_trajectory_batch, path, mmap=mmap)
    arrays = [leaf for _, leaf in columns.leaves(loaded._fields()) if leaf is not None]
    assert not any(array.flags.writeable for array in arrays)
    with pytest.raises(TypeError, match="read-only"):
        loaded.env_infos["new"] = loaded.rewards
    assert_identical(pickle.loads(pickle.dumps(loaded)), loaded)
    round_trip(TimeStepBatch.from_trajectory_batch(any_trajectory_batch), path, mmap=mmap)


@given(batch=trajectory_batches(), mmap=st.booleans())
def test_random_batches_round_trip(tmp_path_factory, batch, mmap):
    round_trip(batch, tmp_path_factory.mktemp("random") / "batch", mmap=mmap)


@given(infos=st.dictionaries(TEXT, st.tuples(PLAIN_DATA, PLAIN_DATA), min_size=1, max_size=3))
def test_plain_data_round_trips_under_any_key(tmp_path_factory, infos):
    env_infos = {key: objects(*values) for key, values in infos.items()}
    batch = make_trajectory_batch([2], env_infos=env_infos)
    round_trip(batch, tmp_path_factory.mktemp("plain") / "batch")


def test_keys_are_just_text(path):
    keys = [
        "a/b",
        "a.b",
        "../../x",
        "/",
        "",
        "报酬",
        "مكافأة",
        "a\0\n",
        '"[' * 500,
        "dict",
        "column",
    ]
    keys += [1, "1", None, (1, "a"), np.int64(7)]
    infos = {key: np.full(2, index) for index, key in enumerate(keys)}
    round_trip(make_trajectory_batch([2], env_infos={**infos, "a": {"b": np.ones(2)}}), path)
    assert os.listdir(path.parent) == [path.name]


def test_every_layout_of_array_round_trips(path):
    numbers = np.arange(24).reshape(4, 3, 2)
    dtypes = ["?", "i1", "u8", ">i4", "f2", ">f8", "c8", "U3", ">U2", "S2", "M8[ms]", "m8[25s]"]
    infos = {dtype: numbers.astype(dtype) for dtype in dtypes}
    infos |= {
        "fortran": np.asfortranarray(numbers),
        "reversed": numbers[::-1, :, 1],
        "broadcast": np.broadcast_to(np.float32(-0.0), (4, 5)),
        "no_width": np.zeros((4, 0)),
        "object_grid": numbers.astype(object),
        "tuple": (numbers, {"empty": {}}),
    }
    for mmap in (False, True):
        round_trip(make_trajectory_batch([4], env_infos=infos), path, mmap=mmap)


def test_arrays_of_many_chunks_round_trip_and_are_verified(path):
    batch = frames(901)
    round_trip(batch.replace(observations=batch.observations[:, ::-1]), path)
    round_trip(batch, path)
    data = bytearray(path.read_bytes())
    data[data.index(batch.observations[-1].tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match="observations fails its checksum"):
        load(path)


def test_nesting_to_the_limit_round_trips(path):
    space, infos, value = spaces.Discrete(2), objects(None, None), {}
    for _ in range(columns.MAX_DEPTH):
        space, value = spaces.Dict({"in": space}), {"in": value}
    infos[0] = value
    for _ in range(columns.MAX_DEPTH):
        infos = {"in": infos}
    spec = make_env_spec(space)
    round_trip(make_trajectory_batch([2], env_spec=spec, env_infos=infos), path)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.array([-np.inf, 0.1]), np.array([0.3, np.inf]), dtype=np.float64),
        spaces.Box(-(2**63), 2**63 - 1, (2,), np.int64),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 5]], np.int32, start=[[1, 0], [-1, 2]]),
        spaces.MultiBinary(3),
        spaces.MultiBinary([2, 3]),
        spaces.Dict(OrderedDict(z=spaces.Discrete(2), a=spaces.Tuple([spaces.Box(0, 1)]))),
        spaces.Text(5, min_length=2, charset="aé/"),
        spaces.Sequence(spaces.Discrete(3)),
        spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
        spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1)]),
        spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    ],
    ids=lambda space: type(space).__name__,
)
def test_gymnasium_spaces_come_back_as_they_were(space, path):
    batch = make_trajectory_batch([3], env_spec=EnvSpec(space, spaces.Discrete(2), 7))
    loaded = round_trip(batch, path).env_spec.observation_space
    assert type(loaded) is type(space)
    assert loaded == space


def test_akro_spaces_flatten_in_the_same_order(path):
    space = spaces.Dict(OrderedDict(z=spaces.Discrete(2), a=spaces.Box(0, 1, (2,))))
    batch = make_trajectory_batch([3], env_spec=make_env_spec(space))
    flat = [
        each.env_spec.observation_space.flatten_n(each.observations)
        for each in (batch, round_trip(batch, path))
    ]
    assert_identical(*flat)


def test_equal_batches_give_equal_files(tmp_path):
    for name in "ab":
        save(make_trajectory_batch(), tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize(
    "column",
    [objects(1, object()), objects([print], 2), np.zeros(2, "i4,f4"), np.ma.zeros(2)],
    ids=["object", "function", "structured", "masked"],
)
def test_what_cannot_be_stored_is_named_with_advice_that_works(column, path):
    good = make_trajectory_batch([2])
    save(good, path)
    batch = good.replace(env_infos={**good.env_infos, "sim": {"handle": column}})
    with pytest.raises(ValueError, match=r"env_infos\['sim'\]\['handle'\]") as error:
        save(batch, path)
    assert load(path) == good
    assert eval(str(error.value).partition("leave it out: ")[2]) == good


def test_a_value_that_holds_itself_is_refused(path):
    loop = []
    loop.append(loop)
    batch = make_trajectory_batch([1]).replace(env_infos={"loop": objects(loop)})
    with pytest.raises(ValueError, match=r"'loop'.*nested more than 32"):
        save(batch, path)


def test_a_custom_space_is_refused(path):
    batch = make_trajectory_batch([2])
    spec = EnvSpec(gymnasium.Space((4, 3, 2)), batch.env_spec.action_space)
    with pytest.raises(ValueError, match="Cannot store the observation_space"):
        save(batch.replace(env_spec=spec), path)
    assert not path.exists()


def test_swapped_arguments_are_pointed_out(trajectory_batch, path):
    for first in (path, str(path)):
        with pytest.raises(TypeError, match=r"save\(batch, path\)"):
            save(first, trajectory_batch)


def test_save_makes_directories_follows_links_and_keeps_the_mode(tmp_path, trajectory_batch):
    target, link = tmp_path / "new" / "deep" / ("é" * 120), tmp_path / "latest"
    save(trajectory_batch[0], target)
    target.chmod(0o640)
    link.symlink_to(target)
    save(trajectory_batch, link)
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o640
    assert load(target) == trajectory_batch


def test_save_replaces_only_plain_files(tmp_path, trajectory_batch):
    os.mkfifo(tmp_path / "pipe")
    for target, kind in ((tmp_path, "directory"), (tmp_path / "pipe", "pipe")):
        with pytest.raises(ValueError, match=kind):
            save(trajectory_batch, target)
    assert (tmp_path / "pipe").is_fifo()


def test_a_full_disk_leaves_the_old_file_and_no_litter(trajectory_batch, path, room_for):
    save(trajectory_batch, path)
    large = frames(200)
    with pytest.raises(OSError, match=path.name), room_for(1 << 20):
        save(large, path)
    assert load(path) == trajectory_batch
    assert os.listdir(path.parent) == [path.name]


def test_a_kill_in_mid_write_leaves_the_old_file(trajectory_batch, path):
    save(trajectory_batch, path)
    script = """
import os, signal, sys, trajkit
def kill(frame, event, argument):
    if event == "return" and frame.f_code.co_name == "write_array":
        os.kill(os.getpid(), signal.SIGKILL)
batch = trajkit.load(sys.argv[1])[0]
sys.setprofile(kill)
trajkit.save(batch, sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert load(path) == trajectory_batch


def test_saving_works_at_exit_and_loads_neither_torch_nor_numba(path):
    batch = frames(901)
    save(batch, path)
    script = """
import atexit, sys, trajkit.io
atexit.register(trajkit.save, trajkit.load(sys.argv[1]), sys.argv[1] + "2")
print({"torch", "numba", "minari", "dowel"} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("set()\n", "")
    assert load(f"{path}2") == batch


def test_mmap_does_not_read_the_observations(path):
    batch = frames(1000)
    save(batch, path)
    load(path, mmap=True)  # imports
    tracemalloc.start()
    mapped = load(path, mmap=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < batch.observations.nbytes / 20
    save(mapped[0].chunk(7), path)  # from the file, over the file
    assert mapped == batch
    assert load(path) == batch.chunk(7)


def test_a_killed_save_leaves_a_private_file_which_the_next_one_removes(path):
    code = """if True:
        import os, sys, trajkit, trajkit.testing
        os.fsync = lambda descriptor: os._exit(0)
        trajkit.save(trajkit.testing.make_trajectory_batch(), sys.argv[1])
    """
    save(batch := make_trajectory_batch(), path)
    path.chmod(0o600)
    subprocess.run([sys.executable, "-c", code, path], check=True)
    assert [each.stat().st_mode & 0o777 for each in path.parent.iterdir()] == [0o600] * 2
    save(batch, path)
    assert os.listdir(path.parent) == [path.name]


def test_a_subclasss_own_attributes_are_never_dropped_unasked(path):
    class Tagged(TrajectoryBatch):
        pass

    batch = make_trajectory_batch()
    tagged = Tagged(batch.env_spec, **batch._fields())
    vars(tagged)["tag"] = 3
    with pytest.raises(ValueError, match=r"own attributes, \['tag'\]"):
        save(tagged, path)
    save(TrajectoryBatch.concatenate(tagged), path)
    assert load(path) == batch
