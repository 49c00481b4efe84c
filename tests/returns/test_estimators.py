import numpy as np
import pytest
from gymnasium.spaces import Discrete
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from trajkit.returns import discount_cumsum, discounted_returns, gae, n_step_returns, vtrace
from trajkit.testing import make_env_spec, make_trajectory_batch
from trajkit.testing.strategies import trajectory_batches

FRACTIONS = st.sampled_from([0.0, 0.5, 0.9, 1.0])
ESTIMATORS = {
    "gae": lambda *args, **options: gae(*args, 0.8, **options)[1],
    "n_step": lambda *args, **options: n_step_returns(*args, 2, **options),
    "vtrace": lambda batch, *args, **options: vtrace(
        batch, *args, np.linspace(-1, 1, batch.n_steps), **options
    )[1],
    "discounted": lambda batch, values, last_values, discount, **options: discounted_returns(
        batch, discount, last_values, **options
    ),
}
every_estimator = pytest.mark.parametrize("estimate", ESTIMATORS.values(), ids=ESTIMATORS)


@st.composite
def problems(draw):
    """A batch, values, last values, a discount, and whether endings count."""
    spec = make_env_spec(Discrete(3), Discrete(2))
    batch = draw(trajectory_batches(spec, max_trajectories=6, with_infos=False))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    values, last_values = rng.normal(size=batch.n_steps), rng.normal(size=len(batch))
    return batch, values, last_values, draw(FRACTIONS), draw(st.booleans())


def has_ending(batch):
    return batch.step_types[np.cumsum(batch.lengths) - 1] >= 2


def futures(batch, values, last_values, episodic):
    """For each row: the rows from it on, their rewards, and their values with one more."""
    stops = np.cumsum(batch.lengths)
    rows_of = [list(range(stop - length, stop)) for stop, length in zip(stops, batch.lengths)]

    def successor(index):
        if episodic or batch.provenance is None or batch.step_types[stops[index] - 1] < 2:
            return None
        lanes, starts = batch.provenance["lane"], batch.provenance["start_step"]
        later = [other for other in range(index + 1, len(batch)) if lanes[other] == lanes[index]]
        return later[0] if later and starts[later[0]] == 0 else None

    for index, own in enumerate(rows_of):
        rows, last = list(own), index
        while successor(last) is not None:
            last = successor(last)
            rows += rows_of[last]
        tail = 0 if episodic and batch.terminals[rows[-1]] else last_values[last]
        for step in range(len(own)):
            yield rows[step:], batch.rewards[rows[step:]], np.append(values[rows[step:]], tail)


def window(rewards, values, discount, n):
    n = min(n, len(rewards))
    return sum(discount**k * rewards[k] for k in range(n)) + discount**n * values[n]


@given(problems())
def test_discounted_returns_agree_with_the_definition(problem):
    batch, values, last_values, discount, episodic = problem
    for given_values, tails in ((last_values, last_values), (None, 0 * last_values)):
        expected = [
            window(r, v, discount, len(r)) for _, r, v in futures(batch, values, tails, episodic)
        ]
        if given_values is None and batch.provenance is not None and not has_ending(batch).all():
            with pytest.raises(ValueError, match="was cut in mid-episode"):
                discounted_returns(batch, discount, episodic=episodic)
            continue
        found = discounted_returns(batch, discount, given_values, episodic=episodic)
        assert_allclose(found, expected, atol=1e-9)


@given(problems(), st.integers(1, 8))
def test_n_step_returns_agree_with_the_definition(problem, n):
    batch, values, last_values, discount, episodic = problem
    expected = [
        window(r, v, discount, n) for _, r, v in futures(batch, values, last_values, episodic)
    ]
    found = n_step_returns(batch, values, last_values, discount, n, episodic=episodic)
    assert_allclose(found, expected, atol=1e-9)


@given(problems(), FRACTIONS)
def test_gae_is_the_weighted_mean_of_n_step_returns(problem, decay):
    batch, values, last_values, discount, episodic = problem
    expected = [
        sum((1 - decay) * decay ** (n - 1) * window(r, v, discount, n) for n in range(1, len(r)))
        + decay ** (len(r) - 1) * window(r, v, discount, len(r))
        for _, r, v in futures(batch, values, last_values, episodic)
    ]
    advantages, returns = gae(batch, values, last_values, discount, decay, episodic=episodic)
    assert_allclose(returns, expected, atol=1e-9)
    assert_allclose(advantages, expected - values, atol=1e-9)


@given(problems(), FRACTIONS)
def test_vtrace_agrees_with_its_sum_of_products(problem, decay):
    batch, values, last_values, discount, episodic = problem
    ratios = np.random.default_rng(0).uniform(0.2, 3, batch.n_steps)

    def target(rows, r, v):
        return v[0] + sum(
            np.prod(discount * decay * np.minimum(ratios[rows[:t]], 0.9))
            * min(ratios[rows[t]], 1.5)
            * (r[t] + discount * v[t + 1] - v[t])
            for t in range(len(rows))
        )

    expected_returns, expected_advantages = [], []
    for rows, r, v in futures(batch, values, last_values, episodic):
        expected_returns.append(target(rows, r, v))
        after = decay * target(rows[1:], r[1:], v[1:]) + (1 - decay) * v[1]
        expected_advantages.append(min(ratios[rows[0]], 2) * (r[0] + discount * after - v[0]))
    limits = {"max_rho": 1.5, "max_c": 0.9, "max_advantage_rho": 2, "trace_lambda": decay}
    advantages, returns = vtrace(
        batch, values, last_values, discount, np.log(ratios), episodic=episodic, **limits
    )
    assert_allclose(returns, expected_returns, atol=1e-9)
    assert_allclose(advantages, expected_advantages, atol=1e-9)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), FRACTIONS)
def test_discount_cumsum_agrees_with_the_definition(lengths, discount):
    x = np.random.default_rng(0).normal(size=(sum(lengths), 2, 3))

    def sums(piece):
        powers = discount ** np.arange(len(piece))
        return [np.tensordot(powers[: len(piece) - t], piece[t:], 1) for t in range(len(piece))]

    by_piece = [row for piece in np.split(x, np.cumsum(lengths)[:-1]) for row in sums(piece)]
    assert_allclose(discount_cumsum(x, discount), sums(x), atol=1e-9)
    assert_allclose(discount_cumsum(x, discount, lengths), by_piece, atol=1e-9)


def test_discount_cumsum_takes_lists_of_integers_and_nothing():
    assert discount_cumsum([1, 1, 1], 0.5).tolist() == [1.75, 1.5, 1]
    assert discount_cumsum([], 0.5).shape == (0,)


@pytest.mark.parametrize(
    ("ending", "expected"), [("timeout", [4, 6]), ("fragment", [4, 6]), ("terminal", [1.5, 1])]
)
def test_only_terminal_stops_the_bootstrap(ending, expected):
    batch = make_trajectory_batch([2], ending, rewards=1)
    values, last_values = np.zeros(2), np.array([10.0])
    assert_array_equal(gae(batch, values, last_values, 0.5, 1), [expected] * 2)
    assert_array_equal(vtrace(batch, values, last_values, 0.5, np.zeros(2)), [expected] * 2)
    assert_array_equal(n_step_returns(batch, values, last_values, 0.5, 10**30), expected)
    assert_array_equal(discounted_returns(batch, 0.5, last_values), expected)


def test_windows_stop_at_endings():
    batch = make_trajectory_batch(rewards=[[1, 2], [100]])
    assert n_step_returns(batch, np.full(3, 9.0), np.full(2, 9.0), 0.5, 3)[0] == 2
    batch = make_trajectory_batch([6], rewards=1)
    targets = n_step_returns(batch, np.full(6, 100.0), [100.0], 0.9, 3)
    assert_allclose(targets, [75.61, 75.61, 75.61, 2.71, 1.9, 1])


def test_a_return_that_is_not_episodic_runs_on_in_its_lane():
    batch = make_trajectory_batch(rewards=[[1], [100], [2]], lanes=[0, 1, 0])
    returns = discounted_returns(batch, 0.5, [-1.0, 20.0, 8.0], episodic=False)
    assert returns.tolist() == [4, 110, 6]


def test_a_return_never_runs_into_a_teammate_s_episode():
    pytest.importorskip("pettingzoo")
    from tests.sampler.multi_agent import games

    team = {"both": ["player_1", "player_2"]}
    batch = games.play(games.legal, games.classic("tictactoe").env, 3, n_envs=2, teams=team)["both"]
    found = discounted_returns(batch, 1, rewards=np.ones(batch.n_steps), episodic=False)
    seats = np.repeat([batch.episode_infos["agent"], batch.provenance["lane"]], batch.lengths, 1).T
    seats = seats.tolist()
    assert len(np.unique(seats, axis=0)) == 4
    assert found.tolist() == [seats[row:].count(seat) for row, seat in enumerate(seats)]


@every_estimator
def test_the_value_after_terminal_may_be_nan(estimate):
    batch = make_trajectory_batch([2, 3])
    assert np.isfinite(estimate(batch, np.ones(5), np.full(2, np.nan), 0.5)).all()


@every_estimator
def test_vector_rewards_are_separate_problems(estimate):
    rng = np.random.default_rng(0)
    rewards, values, last_values = (rng.normal(size=(rows, 2)) for rows in (6, 6, 3))
    batch = make_trajectory_batch([2, 1, 3], ["terminal", "timeout", "fragment"], rewards=rewards)
    together = estimate(batch, values, last_values, [0.5, 0.9])
    for k, discount in enumerate([0.5, 0.9]):
        alone = estimate(batch, values[:, k], last_values[:, k], discount, rewards=rewards[:, k])
        assert_allclose(together[:, k], alone)


@every_estimator
@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_tensors_give_tensors_without_gradients(estimate, dtype):
    torch = pytest.importorskip("torch")
    batch, dtype = make_trajectory_batch([2, 3], "timeout"), getattr(torch, dtype)
    values = torch.arange(5, dtype=dtype, requires_grad=True)
    result = estimate(batch, values, values[:2], 0.5)
    assert result.dtype == dtype and not result.requires_grad
    expected = estimate(batch, np.arange(5.0), np.arange(2.0), 0.5)
    assert_allclose(result.double(), expected, rtol=4 * torch.finfo(dtype).eps)


def test_results_stay_on_cuda():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    batch = make_trajectory_batch([2], "timeout", rewards=1)
    values, last_values = torch.zeros(2, device="cuda"), torch.tensor([10.0], device="cuda")
    advantages, returns = gae(batch, values, last_values, 0.5, 1)
    assert advantages.is_cuda and returns.tolist() == [4, 6]


def test_float32_sums_do_not_drift_and_inputs_stay_writable():
    x = np.full(200_000, 0.1, np.float32)
    sums = discount_cumsum(x, 1)
    assert sums.dtype == np.float32 and sums[0] == 20_000
    assert x.flags.writeable and sums.flags.writeable


def test_extreme_log_ratios_are_clipped_without_overflow():
    batch = make_trajectory_batch([3], rewards=1)
    _, returns = vtrace(batch, np.zeros(3), np.zeros(1), 0.5, np.array([1e4, np.inf, -np.inf]))
    assert returns.tolist() == [1.5, 1, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": np.zeros((5, 1))}, r"values must have shape \(5,\).*squeeze"),
        ({"values": np.zeros(1)}, r"values must have shape \(5,\)"),
        ({"values": None}, "values must be an array"),
        ({"last_values": np.zeros((2, 1))}, r"last_values must have shape \(2,\)"),
        ({"last_values": 0.0}, r"last_values must have shape \(2,\)"),
        ({"last_values": None}, "last_agent_infos"),
        ({"rewards": np.zeros(4)}, "rewards must have shape"),
        ({"rewards": np.zeros((5, 1))}, r"last_values must have shape \(2, 1\)"),
        ({"discount": 1.01}, "discount must be a number from 0 to 1"),
        ({"discount": np.nan}, "discount must be a number from 0 to 1"),
        ({"discount": [0.5, 0.5]}, "discount must be a number from 0 to 1"),
        ({"gae_lambda": -1}, "gae_lambda must be"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    good = {"values": np.zeros(5), "last_values": np.zeros(2), "discount": 0.5, "gae_lambda": 1}
    with pytest.raises(ValueError, match=message):
        gae(make_trajectory_batch([2, 3]), **{**good, **change})


@pytest.mark.parametrize("lengths", [[2, 2], [6, -1], [5, 0], [2.0, 3.0], [[5]]])
def test_lengths_must_tile_the_rows(lengths):
    with pytest.raises(ValueError, match="lengths must be positive integers"):
        discount_cumsum(np.ones(5), 0.5, lengths)


def test_padded_batches_and_other_bad_options_are_refused():
    batch, values = make_trajectory_batch([2]), (np.zeros(2), np.zeros(1))
    with pytest.raises(TypeError, match="before padding"):
        gae(batch.to_padded(), *values, 0.5, 1)
    with pytest.raises(ValueError, match="n_step must be an integer of at least 1"):
        n_step_returns(batch, *values, 0.5, 0)
    with pytest.raises(ValueError, match="must be positive"):
        vtrace(batch, *values, 0.5, np.zeros(2), max_c=0)
    with pytest.raises(ValueError, match=r"log_ratios must have shape \(2,\)"):
        vtrace(batch, *values, 0.5, np.zeros((2, 1)))
