"""What a checkpoint holds besides samplers, and what becomes of a bad file or a failed save."""

import random
import resource
import shutil
import signal
import threading
import tracemalloc
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import trajkit
from tests.sampler.conftest import launch  # noqa: F401
from trajkit import load_checkpoint, save_checkpoint
from trajkit._checkpoint import file
from trajkit.io import FormatError
from trajkit.replay import ReplayBuffer
from trajkit.testing import make_trajectory_batch


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.ckpt"


def test_the_global_generators_go_on_and_saving_does_not_move_them(path):
    torch = pytest.importorskip("torch")

    def draws():
        return random.gauss(0, 1), np.random.normal(), torch.rand(1).item()

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        draws()  # leaves the spare halves of two pairs

    seed()
    expected = draws(), draws()
    seed()
    save_checkpoint(path)
    assert (draws(), draws()) == expected
    assert load_checkpoint(path) == {}
    assert (draws(), draws()) == expected


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_tensors_keep_their_device_strides_and_sharing(path, device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    net = torch.nn.Conv2d(3, 4, 2).to(device, memory_format=torch.channels_last)
    optimizer, flat = torch.optim.Adam(net.parameters()), torch.zeros(9, device=device).bfloat16()
    save_checkpoint(path, net=net, optimizer=optimizer, flat=flat, view=flat[3:], act=lambda: net)
    saved = load_checkpoint(path)
    weight = saved["net"].weight
    assert weight is saved["optimizer"].param_groups[0]["params"][0] is saved["act"]().weight
    assert (weight.stride(), weight.device) == (net.weight.stride(), net.weight.device)
    assert torch.equal(weight, net.weight)
    saved["view"] += 1
    assert saved["flat"].tolist() == [0] * 3 + [1] * 6


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_scripted_module_keeps_its_device_and_its_optimizer(path, device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")

    def train(net, optimizer):
        for _ in range(2):
            net(torch.eye(3, device=device)).square().sum().backward()
            optimizer.step()
        return net.state_dict()

    layers = torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)
    net = torch.jit.script(torch.nn.Sequential(*layers).to(device))
    run = {"net": net, "optimizer": torch.optim.Adam(net.parameters())}
    save_checkpoint(path, **run)
    torch.testing.assert_close(train(**load_checkpoint(path)), train(**run), rtol=0, atol=0)


@pytest.mark.slow
def test_a_large_buffer_is_written_with_no_second_copy(path):
    batch = make_trajectory_batch(lengths=[5])
    buffer = ReplayBuffer(batch.env_spec, 1_000_000, seed=0)
    large = trajkit.TrajectoryBatch.concatenate(*[make_trajectory_batch(lengths=[10_000])] * 20)
    for _ in range(5):
        buffer.add(large)
    tracemalloc.start()
    try:
        save_checkpoint(path, buffer=buffer)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.25 * path.stat().st_size
    loaded = load_checkpoint(path)["buffer"]
    for each in loaded, buffer:
        each.add(batch)
    assert (loaded.sample(99).observations == buffer.sample(99).observations).all()


def test_cut_damaged_foreign_and_newer_files_are_refused(path, tmp_path):
    save_checkpoint(path, array=np.arange(9000.0))
    whole = path.read_bytes()

    def refused(data, message):
        path.write_bytes(data)
        with pytest.raises(FormatError, match=message):
            load_checkpoint(path)

    for size in 5, 20, 30, 200, len(whole) - 1:
        refused(whole[:size], "cut short")
    for place in 30, 200, len(whole) - 1:
        refused(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :], "damaged")
    refused(whole[:16] + b"\3" + whole[17:], "version 3.* Upgrade")
    trajkit.save(make_trajectory_batch(), tmp_path / "batch")
    for data in b"", b"\x80\x04N.", (tmp_path / "batch").read_bytes():
        refused(data, "not a trajkit checkpoint")


def test_an_object_that_cannot_be_saved_or_a_full_disk_leaves_the_last_checkpoint(path):
    save_checkpoint(path, step=1)
    with pytest.raises(TypeError, match=r"Cannot save 'extras' \(list\).*lock"):
        save_checkpoint(path, step=2, extras=[threading.Lock()])
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, before[1]))
    try:
        with pytest.raises(OSError, match=r"run\.ckpt"):
            save_checkpoint(path, step=3, array=np.ones(1 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert load_checkpoint(path) == {"step": 1}
    assert list(path.parent.iterdir()) == [path]


def test_a_kill_in_mid_write_leaves_the_last_checkpoint_and_no_litter(launch, path):  # noqa: F811
    program = launch(
        """
        import numpy as np, trajkit, zlib
        trajkit.save_checkpoint("run.ckpt", step=1)
        zlib.crc32 = lambda block: os.kill(os.getpid(), signal.SIGKILL)  # after the first block
        trajkit.save_checkpoint("run.ckpt", step=2)
        """
    )
    assert program.wait(60) == -signal.SIGKILL
    assert load_checkpoint(path) == {"step": 1}
    save_checkpoint(path, step=3)
    assert sorted(each.name for each in path.parent.iterdir()) == ["run.ckpt", "script.py"]


def test_a_buffer_in_a_directory_comes_back_without_being_read_into_memory(path, monkeypatch):
    monkeypatch.setattr(file, "_MAPPED_BYTES", 1 << 20)
    frames = gymnasium.spaces.Box(0, 255, (100, 100), np.uint8)
    spec = trajkit.EnvSpec(frames, gymnasium.spaces.Discrete(2))
    buffer = ReplayBuffer(spec, 10_000, directory=path.parent / "store", seed=0)
    batch = make_trajectory_batch(lengths=[500], env_spec=spec)
    for _ in range(20):
        buffer.add(batch)
    save_checkpoint(path, buffer=buffer)
    expected = buffer.sample(9).observations
    buffer.add(batch)  # the store can still be written
    del buffer
    tracemalloc.start()
    try:
        loaded = load_checkpoint(path)["buffer"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 2
    assert (loaded.sample(9).observations == expected).all() and loaded.directory


VIEWS = {
    "slice": lambda flat: flat[:2],
    "reversed": lambda flat: flat[::-3],
    "column": lambda flat: flat.reshape(-1, 4).T[1],
    "bytes": lambda flat: flat.view(np.uint8),
    "read-only": lambda flat: np.broadcast_to(flat, (2, len(flat))),
}


@pytest.mark.parametrize("size", [8, 8000])
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_is_still_a_view(path, name, size):
    flat = np.arange(float(size))
    save_checkpoint(path, view=(view := VIEWS[name](flat)), flat=flat)
    saved = load_checkpoint(path)
    saved["flat"] += 0.5
    assert np.array_equal(saved["view"], VIEWS[name](flat + 0.5))
    assert saved["view"].flags.writeable == view.flags.writeable


def test_views_that_overlap_share_their_memory_and_bring_no_more_of_it(path):
    flat = np.zeros(1_000_000)
    save_checkpoint(path, left=flat[:3], right=flat[2:5], far=flat[-2:])
    saved = load_checkpoint(path)
    saved["left"] += 1
    assert saved["right"].tolist() == [1, 0, 0] and path.stat().st_size < 100_000


def test_a_large_batch_does_not_depend_on_the_file(path, tmp_path):
    def saved_frames(value, path):
        frames = np.full((64, 1 << 20), value, np.uint8)
        frames.flags.writeable = False
        save_checkpoint(path, frames=frames)

    saved_frames(1, path), saved_frames(2, tmp_path / "other")
    frames = load_checkpoint(path)["frames"]
    shutil.copyfile(tmp_path / "other", path)
    assert frames.min() == frames.max() == 1


class Copying:
    """As it is loaded, it copies its array, and counts the mappings of the checkpoint."""

    def __init__(self, path):
        self.path, self.array = str(path), np.zeros(1 << 16)
        self.array.flags.writeable = False

    def __setstate__(self, state):
        self.array = state["array"].copy()
        self.n_mappings = Path("/proc/self/maps").read_text().count(state["path"])


def test_the_file_is_mapped_once_and_only_while_it_loads(path, monkeypatch):
    monkeypatch.setattr(file, "_MAPPED_BYTES", 1 << 16)
    save_checkpoint(path, parts=[Copying(path) for _ in range(6)])
    assert [part.n_mappings for part in load_checkpoint(path)["parts"]] == [1] * 6
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_a_long_name_in_any_alphabet(tmp_path):
    for _ in range(2):
        save_checkpoint(path := tmp_path / ("訓" * 80), step=1)
    assert load_checkpoint(path) == {"step": 1} and list(tmp_path.iterdir()) == [path]


def test_a_view_of_a_record_array_or_a_memory_map_is_still_a_view(tmp_path):
    records = np.zeros(4, [("reward", float), ("done", bool)]).view(np.recarray)
    mapped = np.memmap(tmp_path / "mapped", float, "w+", shape=4)
    save_checkpoint(tmp_path / "run", arrays=[records, records.reward, mapped, mapped[:2]])
    records, rewards, mapped, head = load_checkpoint(tmp_path / "run")["arrays"]
    records.reward[0] = mapped[0] = 1
    assert rewards[0] == head[0] == 1 and type(head) is np.memmap
