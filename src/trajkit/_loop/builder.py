"""BatchBuilder."""

from typing import Literal

import numpy as np

from trajkit._loop.assembly import Origin
from trajkit._loop.blocks import Block, assemble_block
from trajkit._loop.given_blocks import form_of, like, read_block
from trajkit._loop.state import LoopState
from trajkit._loop.storing import loop_states, state_of
from trajkit._state import State, Stateful, publish
from trajkit._util.seeds import stream_id
from trajkit.data import EnvSpec, TrajectoryBatch
from trajkit.data._shared import ColumnsLike, Info, check_same_form, check_spec, columns, tensors

_UNCHECKED = "If the data are right as they are, give check=False."


class BatchBuilder(Stateful):
    """Makes batches of what a loop of your own records, for logs, returns, replay and files.

    Each lane starts at a reset, and its episode goes on from one `add` to the next. So after you
    reset the envs, make a new builder. It pickles and checkpoints with its open episodes.

    Args:
        env_spec: One lane's. `trajkit.envs.spec_of(env)` gives it.
        autoreset: "next_step" if the tick after each ending is a reset, as in Gymnasium's vector
            envs by default. Those ticks are dropped. Otherwise every row must be a real step.
        allow_missing_final: The next observation of an ending is not the true one, as after a
            same-step autoreset. Every final observation is then marked unknown.
        check: Refuse a block whose observations do not continue within an episode, or that shows
            an autoreset which these options do not.
    """

    _STORED = (
        *("_env_spec", "_has_reset_ticks", "_allow_missing_final", "_check", "_stream"),
        *("_has_true_finals", "_may_end_on_a_start"),
    )
    _NOT_STORED = ("_lanes",)

    def __init__(
        self,
        env_spec: EnvSpec,
        *,
        autoreset: Literal["next_step"] | None = None,
        allow_missing_final: bool = False,
        check: bool = True,
    ) -> None:
        if autoreset not in (None, "next_step"):
            raise ValueError(
                f"autoreset must be None or 'next_step', but got {autoreset!r}. With same-step "
                "autoreset, give infos['final_obs'] as the endings' next observations, or else "
                "allow_missing_final=True."
            )
        self._env_spec = check_spec(env_spec)
        self._has_reset_ticks = autoreset is not None
        self._allow_missing_final, self._check = allow_missing_final, check
        self._stream = stream_id(None, 0)
        self._has_true_finals = self._may_end_on_a_start = False  # as far as the data have shown
        self._lanes: LoopState | None = None

    def add(
        self,
        observations: ColumnsLike,
        actions: ColumnsLike,
        rewards: ColumnsLike,
        terminated: ColumnsLike,
        truncated: ColumnsLike,
        next_observations: ColumnsLike,
        *,
        env_infos: Info | None = None,
        agent_infos: Info | None = None,
    ) -> TrajectoryBatch:
        """The batch of the next T ticks, lane by lane, as a Collector would give it.

        Each argument is `[T, lanes, ...]`: numpy arrays, tensors or JAX arrays, in dicts and tuples
        if the space has them; or a list with an entry for each tick. Tensors stay on their device,
        and you may then overwrite your own. A block that is refused changes nothing.

        Args:
            observations: What each action was chosen for.
            actions: As they are to be stored.
            rewards: `[T, lanes]`, or `[T, lanes, K]` for vectors of two or more.
            terminated: Whether the step ended its episode. It outranks `truncated`.
            truncated: Whether the step ended its episode by a time limit.
            next_observations: What followed each action. At an ending, the final observation.
            env_infos: A dict, such as `{"success": ...}`.
            agent_infos: A dict, such as `{"log_prob": ..., "value": ...}`.
        """
        block = read_block(
            self._env_spec,
            observations=observations,
            actions=actions,
            rewards=rewards,
            terminated=terminated,
            truncated=truncated,
            next_observations=next_observations,
            env_infos={} if env_infos is None else env_infos,
            agent_infos={} if agent_infos is None else agent_infos,
        )
        n_ticks, n_lanes = block.terminated.shape
        if self._lanes is not None:
            _check_like_the_last(block, self._lanes)
        lanes = self._lanes or loop_states([np.arange(n_lanes)])[0]
        if self._has_reset_ticks:
            block = self._without_resets(block, lanes)
        if self._allow_missing_final:
            block = block._replace(has_finals=np.zeros(n_ticks, bool))
        is_bad = ~np.isfinite(block.rewards).reshape(n_ticks, n_lanes, -1).all(2)
        if is_bad.any():
            reward = block.rewards[is_bad][0]
            raise ValueError(f"Rewards must be finite, but got {reward} in {_first(is_bad)}")
        ended = block.terminated | block.truncated
        if self._check:
            self._check_observations(block, ended, lanes)
        origin = Origin(stream=self._stream)
        batch = assemble_block(
            block, lanes.recording, lanes.episode_start_ticks, self._env_spec, origin
        )
        lanes.tick, lanes.ended = lanes.tick + n_ticks, np.flatnonzero(ended[-1])
        latest = columns.map_leaves(lambda leaf: leaf[-1], block.next_observations)
        lanes.observations, self._lanes = columns.clone(latest), lanes
        return batch

    def _to_state(self) -> State:
        return {**super()._to_state(), "episodes": self._lanes and state_of([self._lanes])}

    def _from_state(self, state: State) -> None:
        super()._from_state(state)
        self._lanes = None
        if (episodes := state["episodes"]) is not None:
            n_lanes = len(episodes["groups"][0]["episode_start_ticks"])
            (self._lanes,) = loop_states([np.arange(n_lanes)], episodes)

    def _without_resets(self, block: Block, lanes: LoopState) -> Block:
        """With no reward or flag in the ticks that follow endings."""
        ended = block.terminated | block.truncated
        is_reset = np.zeros_like(ended)
        is_reset[0, lanes.ended] = True
        for tick in range(1, len(ended)):
            is_reset[tick] = ended[tick - 1] & ~is_reset[tick - 1]
        if is_reset.all():
            raise ValueError(
                "Every lane spends this tick on a reset, and a batch needs at least one step. Add "
                "two or more ticks at a time."
            )
        is_paid = block.rewards.reshape(*ended.shape, -1).any(2)
        if self._check and (is_step := is_reset & (is_paid | ended)).any():
            raise ValueError(
                f"With autoreset='next_step' the tick after an ending is a reset, but there is a "
                f"reward or an ending in {_first(is_step)}. If the envs reset in the same step, "
                f"leave autoreset out. {_UNCHECKED}"
            )
        block.rewards[is_reset] = block.terminated[is_reset] = block.truncated[is_reset] = 0
        return block._replace(has_reset_ticks=True)

    def _check_observations(self, block: Block, ended: np.ndarray, lanes: LoopState) -> None:
        # Row t says how tick t begins, after the tick before it, which may be in the last block.
        has_changed, follows_ending = np.zeros((2, *ended.shape), bool)
        follows_ending[0, lanes.ended], follows_ending[1:] = True, ended[:-1]
        shown = dict(columns.leaves(block.observations))
        for path, leaf in columns.leaves(block.next_observations):
            has_changed[1:] |= _differ(leaf[:-1], shown[path][1:])
        for path, leaf in columns.leaves(lanes.observations):
            has_changed[:1] |= _differ(like(shown[path], leaf[None]), shown[path][:1])
        if (jumps := has_changed & ~follows_ending).any():
            raise ValueError(
                f"The observation in {_first(jumps)} is not the next observation of the step "
                "before it, which ended no episode. Set terminated or truncated in the step that "
                "ends an episode, not in the one after it. Add every tick once and in order, and "
                f"make a new BatchBuilder after resetting the envs. {_UNCHECKED}"
            )
        if self._has_reset_ticks and has_changed.any():
            raise ValueError(
                "With autoreset='next_step' the tick after an ending starts from the final "
                f"observation, but there is another in {_first(has_changed)}. If the envs reset in "
                f"the same step, leave autoreset out. {_UNCHECKED}"
            )
        if self._has_reset_ticks or self._allow_missing_final or self._may_end_on_a_start:
            return
        rows = slice(1, None) if follows_ending[1:].any() else slice(1)
        are_true = has_changed[rows][follows_ending[rows]]
        self._has_true_finals |= bool(are_true.any())
        is_chance = self._has_true_finals and len(are_true) == 1  # as in a small gridworld
        if len(are_true) and not (are_true.any() or is_chance):
            raise ValueError(
                "Each ending's next observation is just its lane's following one, as after an "
                "autoreset. If the tick after an ending is a reset, as in Gymnasium's vector envs "
                "by default, give autoreset='next_step'. If the envs reset in the same step, give "
                "the true final observations, from infos['final_obs'], or else "
                f"allow_missing_final=True. {_UNCHECKED}"
            )
        self._may_end_on_a_start = not are_true.all()


def _check_like_the_last(block: Block, lanes: LoopState) -> None:
    if (n_lanes := block.terminated.shape[1]) != lanes.recording.n_lanes:
        raise ValueError(
            f"This BatchBuilder has {lanes.recording.n_lanes} lanes, but got {n_lanes}. Arrays are "
            "[T, lanes, ...]. For other lanes, make a new one."
        )
    history = lanes.recording.history
    last = lanes.observations, history["action"], history["reward"]
    for name, cells, rows in zip(Block._fields, block[:3], last):
        check_same_form(name, form_of(cells), f"the last block's {name}", rows)


def _differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """bool `[T, lanes]`, worked out where the two leaves are. NaN is equal to NaN."""
    shape = first.shape[:2]
    if not shape[0] or 0 in first.shape:
        return np.zeros(shape, bool)
    if tensors.numpy_dtype(first).kind == "O":
        first, second = (leaf.reshape(-1, *leaf.shape[2:]) for leaf in (first, second))
        return ~columns.equal_rows(first, second, len(first)).reshape(shape)
    differ = (first != second) & ((first == first) | (second == second))
    return columns.as_array(differ.reshape(*shape, -1).any(2))


def _first(cells: np.ndarray) -> str:
    tick, lane = np.argwhere(cells)[0]
    return f"lane {lane}, step {tick} of the block"


publish(__name__)
