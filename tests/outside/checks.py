"""What each outside env goes through. These tests need the packages of `make test-outside`."""

import numpy as np

import trajkit
from trajkit.performance import log_to, read_log
from trajkit.replay import ReplayBuffer


def row_of(column, index):
    if isinstance(column, dict):
        return {key: row_of(part, index) for key, part in column.items()}
    return column[index]


def key_of(value):
    """Hashable, and equal for equal numbers or text."""
    if isinstance(value, dict):
        return tuple((key, key_of(value[key])) for key in sorted(value))
    if isinstance(value, str):
        return str(value)
    return (np.asarray(value, np.float32) + 0).tobytes()  # which makes 0 of Fetch's reward of -0


def assert_episode_is(episode, first, steps):
    """`steps` has (observation, reward, terminated, truncated), as the env gave them."""
    observations = [first, *(step[0] for step in steps)]
    assert episode.n_steps == len(steps)
    for time, (_, reward, terminated, truncated) in enumerate(steps):
        np.testing.assert_equal(row_of(episode.observations, time), observations[time])
        np.testing.assert_allclose(episode.rewards[time], reward, rtol=1e-6)
        assert episode.terminals[time] == terminated
        assert episode.timeouts[time] == (truncated and not terminated)
    np.testing.assert_equal(row_of(episode.last_observations, 0), observations[-1])


def assert_survives_log_file_and_replay(batch, directory):
    """The batch holds whole episodes."""
    episodes = batch.split()
    with log_to(directory / "log") as write_row:
        trajkit.log_performance(0, batch, 0.99, prefix="")
        write_row()
    log = read_log(directory / "log")
    returns = np.mean([episode.rewards.sum(0) for episode in episodes], 0)
    names = (
        [f"AverageReturn_{i}" for i in range(len(returns))] if returns.ndim else ["AverageReturn"]
    )
    np.testing.assert_allclose([log[name][0] for name in names], returns, rtol=1e-5, atol=1e-6)
    assert log["NumTrajs"][0] == len(episodes)

    trajkit.save(batch, directory / "episodes.traj")
    loaded = trajkit.load(directory / "episodes.traj")
    for name in ("observations", "last_observations", "actions", "rewards", "step_types"):
        np.testing.assert_equal(getattr(loaded, name), getattr(batch, name))
    np.testing.assert_equal(dict(loaded.env_infos), dict(batch.env_infos))

    transitions = set()
    for episode in episodes:
        seen = [key_of(row_of(episode.observations, time)) for time in range(episode.n_steps)]
        seen.append(key_of(row_of(episode.last_observations, 0)))
        for time in range(episode.n_steps):
            action, reward = key_of(episode.actions[time]), key_of(episode.rewards[time])
            transitions.add((seen[time], action, reward, seen[time + 1]))
    buffer = ReplayBuffer(loaded.env_spec, batch.n_steps, seed=0)
    buffer.add(loaded)
    drawn = buffer.sample(64)
    fields = drawn.observations, drawn.actions, drawn.rewards, drawn.next_observations
    assert {tuple(key_of(row_of(field, i)) for field in fields) for i in range(64)} <= transitions
    return log
