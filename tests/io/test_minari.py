"""Against the real package, with local datasets in a temporary directory."""

import json
import os
import warnings
from collections import OrderedDict

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings

from tests.io.helpers import assert_identical, objects
from trajkit import Collector, StepType, TrajectoryBatch, log_performance
from trajkit.envs import spec_of
from trajkit.io import Dataset, from_minari, to_minari
from trajkit.policies import RandomPolicy
from trajkit.testing import (
    AWKWARD_CASES,
    assert_batches_equal,
    make_awkward_batch,
    make_env_spec,
    make_trajectory_batch,
)
from trajkit.testing.strategies import trajectory_batches

minari = pytest.importorskip("minari", minversion="0.6")
h5py = pytest.importorskip("h5py")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    (tmp_path / "minari").mkdir()
    return tmp_path / "minari"


def round_trip(batches):
    return from_minari(to_minari(batches, f"trip-v{len(minari.list_local_datasets())}"))


def written_by_minari(episodes, **options):
    buffers = [minari.data_collector.EpisodeBuffer(**episode) for episode in episodes]
    options = options or {
        "observation_space": spaces.Discrete(9),
        "action_space": spaces.Discrete(2),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it has no author, and so on
        return minari.create_dataset_from_buffers("theirs-v0", buffers, **options)


def counting_episode(**changes):
    no = [False] * 3
    episode = {"observations": [0, 1, 2, 3], "actions": [0, 1, 0], "rewards": [1.0] * 3}
    return {**episode, "terminations": no, "truncations": no, **changes}


def overwrite(dataset, episode, arrays):
    """In the file itself, so that it does not matter what Minari would agree to write."""
    with h5py.File(dataset.storage.data_path / "main_data.hdf5", "r+") as file:
        group = file[f"episode_{episode}"]
        for name, values in arrays.items():
            group.pop(name, None)
            group[name] = values


@pytest.mark.parametrize("case", [case for case in AWKWARD_CASES if case != "fragments"])
def test_awkward_batches_round_trip(case):
    batch = make_awkward_batch(case)
    even = {key: column for key, column in batch.env_infos.items() if "contacts" not in key}
    batch = batch.replace(env_infos=even)  # Minari cannot hold ragged values
    assert_batches_equal(round_trip(batch), batch, dtypes=True)


@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(batch=trajectory_batches(endings=["terminal", "timeout"], with_infos=False))
def test_random_episodes_round_trip(batch):
    assert_batches_equal(round_trip(batch), batch, dtypes=True)


def test_minari_reads_what_we_write():
    env = gymnasium.make("CartPole-v1")
    batch = make_trajectory_batch(
        [3, 2],
        ["terminal", "timeout"],
        make_env_spec(env.observation_space, env.action_space),
        env_infos={"lives": np.arange(5)},
        episode_infos={"lives": np.array([8, 9]), "level": np.array([1, 2])},
    )
    to_minari(batch, "pole/ours-v0", env="CartPole-v1", author="A. Name", description="Two.")
    dataset = minari.load_dataset("pole/ours-v0")
    assert (dataset.total_episodes, dataset.total_steps) == (2, 5)
    assert dataset.recover_environment().spec.id == "CartPole-v1"
    assert dataset.storage.metadata["author"] == {"A. Name"}
    assert list(minari.list_local_datasets()) == ["pole/ours-v0"]
    assert minari.namespace.list_local_namespaces() == ["pole"]
    first, second = dataset
    assert_identical(second.observations[:2], batch.observations[3:])
    assert_identical(second.observations[2:], batch.last_observations[1:])
    assert (first.terminations.tolist(), first.truncations.tolist()) == ([0, 0, 1], [0, 0, 0])
    assert (second.terminations.tolist(), second.truncations.tolist()) == ([0, 0], [0, 1])
    assert second.infos["lives"].tolist() == [9, 3, 4]
    assert second.infos["_level"].tolist() == [True, False, False]


def test_we_read_what_minari_writes():
    env = gymnasium.make("FrozenLake-v1", max_episode_steps=4)
    episodes = []
    for seed in range(8):
        observation, info = env.reset(seed=seed)
        env.action_space.seed(seed)
        rows = []
        while not rows or not (rows[-1][3] or rows[-1][4]):
            action = env.action_space.sample()
            rows.append((action, *env.step(action)))
        actions, seen, rewards, terminations, truncations, infos = map(list, zip(*rows))
        episodes.append(
            {
                "observations": [observation, *seen],
                "actions": actions,
                "rewards": rewards,
                "terminations": terminations,
                "truncations": truncations,
                "infos": {"prob": [each["prob"] for each in (info, *infos)]},
            }
        )
    written_by_minari(episodes, env=env)
    batch = from_minari("theirs-v0")
    assert batch.env_spec == make_env_spec(env.observation_space, env.action_space, 4)
    assert batch.terminals.any() and batch.timeouts.any()
    for ours, theirs in zip(batch, episodes, strict=True):
        assert [*ours.observations, *ours.last_observations] == theirs["observations"]
        assert ours.actions.tolist() == theirs["actions"]
        assert ours.terminals.tolist() == theirs["terminations"]
        assert [*ours.episode_infos["prob"], *ours.env_infos["prob"]] == theirs["infos"]["prob"]
    assert from_minari("theirs-v0", [5, -1]) == batch[[5, 7]]
    short = minari.load_dataset("theirs-v0").filter_episodes(lambda episode: len(episode) < 4)
    assert from_minari(short) == batch[batch.lengths < 4]


def test_foreign_infos_of_any_length_and_marks_in_mid_episode():
    dataset = written_by_minari([counting_episode(infos={"a": {"all": [4, 5, 6, 7]}})])
    infos = {"infos/a/each": [1, 2, 3], "infos/seed": 5, "infos/50%2F": ["é", "b", "c"]}
    overwrite(dataset, 0, {**infos, "terminations": [False, True, False]})
    with pytest.warns(UserWarning, match="before their last step"):
        batch = from_minari(dataset)
    assert batch.step_types.tolist() == [StepType.FIRST, StepType.TERMINAL, StepType.MID]
    assert (batch.lengths.tolist(), batch.last_observations.tolist()) == ([2, 1], [2, 3])
    assert batch.env_infos["a"]["each"].tolist() == [1, 2, 3]
    assert batch.env_infos["a"]["all"].tolist() == [5, 6, 7]
    assert batch.env_infos["50%2F"].tolist() == ["é", "b", "c"]
    assert (batch[0].episode_infos["seed"], batch[0].episode_infos["a"]["all"]) == ([5], [4])


def test_a_missing_final_observation_is_refused():
    dataset = written_by_minari([counting_episode(), counting_episode()])
    overwrite(dataset, 1, {"observations": [0, 1, 2]})
    with pytest.raises(ValueError, match=r"episode 1 .* 3 steps need 4 observations"):
        from_minari(dataset)


def test_a_terminal_inside_a_trajectory_is_refused():
    batch = make_trajectory_batch([3]).replace(terminals=np.array([True, False, True]))
    with pytest.raises(ValueError, match="terminals is True at row 0"):
        to_minari(batch, "inner-v0")
    assert not minari.list_local_datasets()


def test_images_are_exact():
    image = spaces.Box(0, 255, (32, 32, 3), np.uint8)
    batch = make_trajectory_batch([3], env_spec=make_env_spec(spaces.Dict({"rgb": image})))
    dataset = to_minari(batch, "images-v0")
    assert_identical(dataset[0].observations["rgb"][:3], batch.observations["rgb"])
    assert from_minari("images-v0") == batch


def test_text_key_order_vector_rewards_and_last_agent_infos_are_kept():
    space = spaces.Dict(OrderedDict(z=spaces.Text(4, charset="aé"), a=spaces.Discrete(2)))
    batch = make_trajectory_batch(
        [2, 1],
        env_spec=make_env_spec(space, None, 5),
        rewards=np.arange(6.0).reshape(3, 2),
        agent_infos={"value": np.arange(3.0), "state": (np.ones((3, 2)), np.zeros(3))},
        last_agent_infos={"value": np.array([7.0, 8.0])},
    )
    back = round_trip(batch)
    assert_batches_equal(back, batch)
    assert list(back.env_spec.observation_space.spaces) == ["z", "a"]


def test_keys_are_just_text():
    keys = ["a/b", "/a", ".", "..", "", "%", "%2F", "报酬", "a\0", "x.y"]
    infos = {key: np.full(2, index) for index, key in enumerate(keys)}
    infos |= {"a": {"b": np.array(["é", "ü"])}, "n": {"_index_0": np.ones(2)}}
    batch = make_trajectory_batch([2], env_infos=infos)
    assert_batches_equal(round_trip(batch), batch)


def test_none_is_written_as_absent():
    infos = {
        "task": objects(None, {"goal": 1.5}, {"goal": None}),
        "never": objects(None, None, None),
    }
    back = round_trip(make_trajectory_batch([3], env_infos=infos)).env_infos
    assert set(back) == {"task", "_task"}
    assert back["_task"].tolist() == [False, True, True]
    assert back["task"]["goal"].tolist() == [0, 1.5, 0]
    assert back["task"]["_goal"].tolist() == [False, True, False]


def test_flat_columns_are_unflattened_if_that_is_exact():
    batch = make_awkward_batch("discrete")
    one_hot = batch.env_spec.action_space.flatten_n(batch.actions)
    assert round_trip(batch.replace(actions=one_hot)) == batch
    with pytest.raises(ValueError, match="Minari cannot hold these actions"):
        round_trip(batch.replace(actions=one_hot / 2))


def test_fragments_are_joined_across_appends(path):
    batch = make_trajectory_batch(
        [5, 7, 2],
        ["terminal", "timeout", "terminal"],
        provenance=True,
        episode_infos={"level": np.arange(3)},
    )
    pieces = batch.chunk(2)
    dataset = Dataset(path, "a")
    for step in (0, 2, 4, 6):
        dataset.append(pieces[pieces.provenance["start_step"] == step])
    assert_batches_equal(round_trip(dataset), batch[[2, 0, 1]])


def test_runs_that_repeat_ids_are_told_apart():
    runs = [make_trajectory_batch([4], provenance=True, seed=seed) for seed in range(2)]
    (head_0, tail_0), (head_1, tail_1) = (run.chunk(2) for run in runs)
    assert round_trip([head_0, head_1, tail_1, tail_0]) == TrajectoryBatch.concatenate(*runs[::-1])


@pytest.mark.parametrize("length", [5, 6])
@pytest.mark.parametrize("combines", [False, True])
def test_parts_of_episodes_come_back_as_they_were(length, combines):
    episodes = make_trajectory_batch([length, 1], "terminal", provenance=True)
    head, _, tail, whole = episodes.chunk(2)
    dataset = to_minari([head, tail, whole], "parts-v0")
    assert [episode.truncations[-1] for episode in dataset] == [False, False, True]
    back = from_minari(minari.combine_datasets([dataset], "all-v0") if combines else dataset)
    assert_batches_equal(back, TrajectoryBatch.concatenate(tail, whole, head))
    assert back.is_whole.tolist() == [False, True, False]


def test_a_collectors_fragments_come_back_as_they_were():
    with Collector("Pendulum-v1", RandomPolicy(spec_of("Pendulum-v1")), steps=4, n_envs=2) as run:
        for batch in run.collect(), run.collect():
            assert_batches_equal(round_trip(batch), batch, provenance=True)


def test_a_fragment_still_logs_its_whole_episode(performance_log):
    with Collector("Pendulum-v1", RandomPolicy(spec_of("Pendulum-v1")), steps=150, n_envs=1) as run:
        _, second = run.collect(), run.collect()
    (expected,) = log_performance(0, second, 1)
    assert log_performance(0, round_trip(second), 1) == [expected]


@pytest.mark.parametrize(
    "infos",
    [
        {"bad": objects([1], [2, 3])},
        {"bad": np.zeros(2, "M8[s]")},
        {"bad": np.array(["a\0b", ""])},
        {"bad": {3: np.ones(2)}},
    ],
)
def test_a_failed_write_names_the_key_and_leaves_the_id_free(infos, root):
    good = make_trajectory_batch([2], env_infos={})
    with pytest.raises(ValueError, match=r"Minari cannot hold env_infos\['bad'\]") as error:
        to_minari([good, batch := good.replace(env_infos=infos)], "space/name-v0")
    assert os.listdir(root) == []
    advised = eval(str(error.value).partition("leave it out: ")[2], {"batch": batch})
    assert from_minari(to_minari(advised, "space/name-v0")) == good


def test_a_key_of_two_shapes_names_both_fields():
    batch = make_trajectory_batch([2], episode_infos={"goal": np.ones((1, 5))})
    with pytest.raises(ValueError, match=r"env_infos\['goal'\].*with episode_infos"):
        to_minari(batch, "a-v0")


def test_a_taken_id_is_left_alone(trajectory_batch):
    to_minari(trajectory_batch[0], "taken-v0")
    with pytest.raises(FileExistsError, match="already has taken-v0"):
        to_minari(trajectory_batch, "taken-v0")
    assert from_minari("taken-v0") == trajectory_batch[0]


def test_bad_arguments(trajectory_batch, root):
    for dataset_id in ("no-version", "../up-v0", 3):
        with pytest.raises(ValueError, match="A Minari id has the form"):
            to_minari(trajectory_batch, dataset_id)
    for space in (spaces.Sequence(spaces.Discrete(2)), spaces.Dict({"a/b": spaces.Discrete(2)})):
        with pytest.raises(ValueError, match="Minari cannot hold the observation_space"):
            to_minari(make_trajectory_batch([2], env_spec=make_env_spec(space)), "a-v0")
    with pytest.raises(ValueError, match="at least one"):
        to_minari([], "a-v0")
    with pytest.raises(TypeError, match="but got a str"):
        to_minari("batch.traj", "a-v0")
    with pytest.raises(TypeError, match="not 'autor'"):
        to_minari(trajectory_batch, "a-v0", autor="A. Name")
    with pytest.raises(FileNotFoundError, match="download_dataset"):
        from_minari("absent-v0")
    assert os.listdir(root) == []


def with_agent_infos(seed, limit=10):
    return make_trajectory_batch(
        [3, 2],
        env_spec=make_env_spec(
            spaces.Dict(OrderedDict(b=spaces.Discrete(9), a=spaces.Discrete(5))), None, limit
        ),
        seed=seed,
        env_infos={"a/b": np.arange(5), "word": np.array(list("abcde"))},
        agent_infos={"value": np.arange(5.0) + seed},
    )


@pytest.mark.parametrize("deleted", [False, True])
def test_combined_datasets_come_back_as_they_were(deleted):
    batches = [with_agent_infos(0), with_agent_infos(1, 20), with_agent_infos(2)]
    first, second, third = (to_minari(batch, f"part-v{n}") for n, batch in enumerate(batches))
    minari.combine_datasets([minari.combine_datasets([first, second], "two-v0"), third], "all-v0")
    expected = TrajectoryBatch.concatenate(*batches)
    if deleted:
        minari.delete_dataset("part-v1")
    found = from_minari("all-v0")
    assert_batches_equal(found.replace(env_spec=expected.env_spec), expected)
    if not deleted:
        assert found.env_spec.max_episode_length == 20
        assert list(found.env_spec.observation_space.spaces) == ["b", "a"]


@pytest.mark.parametrize("source", ["kept", "deleted", "with no notes"])
def test_a_filtered_dataset_keeps_its_limit_when_it_is_combined(source):
    dataset = to_minari(batch := with_agent_infos(0, 50), "part-v0")
    if source == "with no notes":  # as trajkit 0.2 wrote it
        with h5py.File(dataset.storage.data_path / "main_data.hdf5", "r+") as file:
            for episode in file.values():
                del episode.attrs["options/trajkit"]
    minari.combine_datasets([dataset.filter_episodes(lambda each: len(each) == 2)], "all-v0")
    if source == "deleted":
        minari.delete_dataset("part-v0")
    found = from_minari("all-v0")
    assert found.env_spec.max_episode_length == 50
    assert_batches_equal(found.replace(env_spec=batch.env_spec), batch[1])


def test_the_env_that_a_dataset_names_is_never_made(tmp_path):
    env = gymnasium.make("FrozenLake-v1")
    file = written_by_minari([counting_episode()], env=env).storage.data_path / "metadata.json"
    metadata = json.loads(file.read_text())
    del metadata["observation_space"]
    named = {"entry_point": "os:makedirs", "kwargs": {"name": str(tmp_path / "made")}}
    metadata["env_spec"] = json.dumps(json.loads(metadata["env_spec"]) | named)
    file.write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match=r"does not record its spaces.* env_spec="):
        from_minari("theirs-v0")
    batch = from_minari("theirs-v0", env_spec=spec_of(env))
    assert batch.env_spec == spec_of(env) and batch.observations.tolist() == [0, 1, 2]
    assert not (tmp_path / "made").exists()


def test_another_s_infos_stay_env_infos_when_combined_with_ours():
    theirs = written_by_minari([counting_episode(infos={"agent_infos": {"x%2F": np.arange(4)}})])
    spec = make_env_spec(spaces.Discrete(9), spaces.Discrete(2))
    ours = make_trajectory_batch([2], env_spec=spec, agent_infos={"value": np.ones(2)})
    combined = minari.combine_datasets([theirs, to_minari(ours, "ours-v0")], "all-v0")
    assert from_minari(combined, [0]).env_infos["agent_infos"]["x%2F"].tolist() == [1, 2, 3]
    assert from_minari(combined, [1]).agent_infos["value"].tolist() == [1, 1]


def image_batch():
    spec = make_env_spec(spaces.Box(0, 255, (32, 32, 3), np.uint8))
    return make_trajectory_batch([2], env_spec=spec)


def test_images_that_combining_made_lossy_are_reported():
    """The dataset is built as `combine_datasets` left it before Minari 0.6."""
    batch = image_batch()
    ours = to_minari(batch, "a-v0")
    [episode] = ours
    fields = "observations", "actions", "rewards", "terminations", "truncations"
    combined = written_by_minari(
        [{name: getattr(episode, name) for name in fields}],
        observation_space=ours.observation_space,
        action_space=ours.action_space,
        jpeg_encoding=True,
    )
    assert (from_minari(combined).observations != batch.observations).any()  # another's: no warning
    combined.storage.update_metadata({"combined_datasets": ["a-v0"]})
    with pytest.warns(UserWarning, match="not exact"):
        assert (from_minari(combined).observations != batch.observations).any()


def test_combined_images_are_either_exact_or_reported():
    batch = image_batch()
    combined = minari.combine_datasets([to_minari(batch, "a-v0")] * 2, "all-v0")
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*not exact")
        found = from_minari(combined)
    is_reported = any("not exact" in str(each.message) for each in caught)
    assert is_reported != (found == TrajectoryBatch.concatenate(batch, batch))


@pytest.mark.parametrize("cut", [9, 2])
def test_an_unknown_final_observation_is_never_written(cut):
    batch = make_trajectory_batch([3, 1, 2], "terminal", lanes=0)
    lost = batch.replace(last_observation_known=np.array([False, False, True])).chunk(cut)
    with pytest.raises(ValueError, match=r"that of episode 0 is unknown.*drop_unknown=True"):
        to_minari(lost, "lost-v0")
    found = from_minari(to_minari(lost, "lost-v0", drop_unknown=True))
    assert found.lengths.tolist() == [2, 2]
    assert found.step_types[[1, 3]].tolist() == [StepType.TIMEOUT, StepType.TERMINAL]
    assert np.array_equal(found.last_observations[0], batch.observations[2])
