"""NormalizeObservations."""

import functools
import sys
from collections.abc import Collection, Hashable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from trajkit._state import State
from trajkit._util.running_moments import BLOCK, Moments
from trajkit.data import TimeStepBatch, TrajectoryBatch
from trajkit.data._shared import (
    Columns,
    InfoColumns,
    KeyPath,
    Space,
    columns,
    kind_of,
    map_space,
    stored,
    tensors,
)
from trajkit.policies._abilities import pure_policy
from trajkit.policies._protocol import Policy
from trajkit.policies._pure import Filter, PurePolicy, Tree
from trajkit.policies._wrapper import SpaceSource, Wrapper, space_of

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


class NormalizeObservations(Wrapper):
    """Gives the policy `(observation - mean) / std`, while batches store raw observations.

    Acting never changes the statistics. Call `update(batch)` on the original policy. The statistics
    reach the workers in `get_param_values()`, so all use the same ones and no step counts twice.

    Args:
        policy: The policy to wrap.
        env_spec: An EnvSpec, an env, or an observation space.
        clip: Normalised values are kept within plus and minus this. None for no limit.
        keys: The top-level entries of a Dict or Tuple observation whose Boxes to normalise. By
            default, every Box of floats, so that images, masks and indices pass as they are.
        epsilon: Added to the variance, for values that never vary.
    """

    _STORED = ("_clip", "_epsilon", "_layout", "_names")
    _NOT_STORED = ("_moments", "_scales")
    _is_stateless = True

    def __init__(
        self,
        policy: Policy,
        env_spec: SpaceSource,
        *,
        clip: float | None = 10.0,
        keys: Collection[Hashable] | None = None,
        epsilon: float = 1e-8,
    ) -> None:
        super().__init__(policy)
        if not (epsilon > 0 and (clip is None or clip > 0)):
            raise ValueError(f"clip and epsilon must be positive, but got {clip} and {epsilon}")
        self._clip, self._epsilon = clip, epsilon
        space = space_of(env_spec, "observation_space")
        # The observation's structure, holding each array's position in it.
        spaces = list(columns.leaves(map_space(lambda leaf: leaf, space)))
        positions = iter(range(len(spaces)))
        self._layout = map_space(lambda leaf: next(positions), space)
        self._names = [columns.path_name("observations", path) for path, _ in spaces]
        keys = [keys] if isinstance(keys, str) else keys
        chosen = {
            position: (path, leaf)
            for position, (path, leaf) in enumerate(spaces)
            if _is_chosen(path, leaf, keys)
        }
        found = {path[0] for path, _ in chosen.values() if path}
        if not chosen or not found.issuperset(keys or ()):
            wanted = "a Box of floats"
            if keys is not None:
                wanted = f"a Box under each of the top-level keys {list(keys)}"
            raise ValueError(f"Expected {wanted} to normalise, but the space is {space}")
        self._set_moments({key: Moments.empty(leaf.shape) for key, (_, leaf) in chosen.items()})

    @property
    def count(self) -> int:
        """The number of observations that the statistics cover."""
        return next(iter(self._moments.values())).n

    @property
    def mean(self) -> Columns:
        """The mean, 0 at first. Nested like an observation, with None where not normalised."""
        return self._nested({key: moments.mean.copy() for key, moments in self._moments.items()})

    @property
    def std(self) -> Columns:
        """The population standard deviation, 1 at first. Nested like `mean`."""
        return self._nested({key: moments.variance**0.5 for key, moments in self._moments.items()})

    def update(self, batch: object) -> None:
        """Add a batch's `observations`, or `[S, ...]` observations, to the statistics.

        Raises ValueError, and changes nothing, if one is not finite. Observations on a device are
        summed there.
        """
        if isinstance(batch, TrajectoryBatch | TimeStepBatch):
            batch = stored(batch, "observations")
        arrays = self._arrays(getattr(batch, "observations", batch))
        updated = {}
        for key, moments in self._moments.items():
            with np.errstate(invalid="ignore", over="ignore"):
                updated[key] = self._including(key, moments, arrays[key])
            if not np.isfinite(updated[key].variance).all():
                raise ValueError(
                    f"{self._names[key]} must be finite to be normalised. batch.check() says where "
                    "it is not."
                )
        self._set_moments(updated)

    def normalize(self, observations: T) -> T:
        """Normalise observations as the policy gets them, for the learner.

        They may have any leading axes, and integers become float32. Arrays give arrays, and JAX's
        give JAX's. Tensors give tensors, on their device and with their gradients.
        """
        if hasattr(observations, "observations"):
            raise TypeError(
                f"Expected observations, but got a {type(observations).__name__}. Give its "
                "observations or its next_observations."
            )
        self._check_structure(self._layout, observations)
        return columns.map_leaves(self._normalize_array, self._layout, observations)

    def get_actions(
        self, observations: Columns, live: np.ndarray | None = None
    ) -> tuple[Columns, InfoColumns]:
        """The wrapped policy's actions and infos for the normalised observations."""
        return self._inner_on_arrays().get_actions(self.normalize(observations), live)

    def get_tensor_actions(
        self, observations: Any, live: np.ndarray | None = None
    ) -> tuple[Any, dict[Any, Any]]:
        """`get_actions` for tensors, on their device."""
        return self._inner_on_tensors().get_actions(self.normalize(observations), live)

    def final_info(self, observations: Columns, mask: np.ndarray) -> InfoColumns:
        """The wrapped policy's infos where a trajectory stops. Its state does not change."""
        if not self._inner.abilities.has_final_info:
            return {}
        return self._inner_calls.final_info(self.normalize(observations), mask)

    def get_param_values(self) -> dict[str, Any]:
        """The statistics, under `normalizer`, and the wrapped policy's values, under `policy`."""
        statistics = {
            self._names[key]: {"count": n, "mean": mean.copy(), "variance": variance.copy()}
            for key, (n, mean, variance) in self._moments.items()
        }
        return {"normalizer": statistics, "policy": super().get_param_values()}

    def set_param_values(self, values: object) -> None:
        """Load what `get_param_values` returned. Per-lane state is kept."""
        if not isinstance(values, dict) or values.keys() != {"normalizer", "policy"}:
            raise ValueError(
                "Expected a dict of 'normalizer' and 'policy'. Call get_param_values() on the "
                "outermost wrapper, not on the policy inside, so that the statistics travel too."
            )
        given = {name: np.shape(entry["mean"]) for name, entry in values["normalizer"].items()}
        own = {self._names[key]: moments.mean.shape for key, moments in self._moments.items()}
        if given != own:
            raise ValueError(f"Expected statistics of the shapes {own}, but got {given}")
        moments = {}
        for key in self._moments:
            entry = values["normalizer"][self._names[key]]
            mean, variance = (np.array(entry[name], np.float64) for name in ("mean", "variance"))
            moments[key] = Moments(int(entry["count"]), mean, variance)
        super().set_param_values(values["policy"])
        self._set_moments(moments)

    def _as_pure(self) -> PurePolicy | None:
        inner = pure_policy(self.policy)
        if inner is None or type(self).normalize is not NormalizeObservations.normalize:
            return None
        statistics = self._nested({key: self._statistics(key) for key in self._moments})
        return inner._replace(
            filters=(_jax_filter(self._clip), *inner.filters),
            filter_inputs=(statistics, *inner.filter_inputs),
        )

    def _statistics(self, key: int) -> np.ndarray:
        """`[3, ...]`: the mean's nearest float32, the rest of it, and the scale."""
        mean = self._moments[key].mean
        return np.stack([rounded := np.float32(mean), mean - rounded, self._scales[key]])

    def _parts(self) -> dict[str, object]:
        moments = self._moments.items()
        plain = tuple((key, n, mean.tobytes(), var.tobytes()) for key, (n, mean, var) in moments)
        return {**super()._parts(), ".moments": plain}

    def _set_part(self, key: str, value: Any) -> None:
        if key != ".moments":
            return super()._set_part(key, value)
        moments = {}
        for position, n, *arrays in value:
            shape = self._moments[position].mean.shape
            moments[position] = Moments(n, *(np.frombuffer(each).reshape(shape) for each in arrays))
        self._set_moments(moments)

    def _to_state(self) -> State:
        moments = {key: own.state() for key, own in self._moments.items()}
        return {**super()._to_state(), "moments": moments}

    def _from_state(self, state: State) -> None:
        super()._from_state(state)
        self._set_moments({key: Moments.from_state(own) for key, own in state["moments"].items()})

    def _including(self, key: int, moments: Moments, values: Any) -> Moments:
        on_device = tensors.is_tensor(values) and not (values.is_cpu or values.is_mps)
        values = values.detach() if on_device else columns.as_array(values)
        rows: Any = self._checked(key, values).reshape(-1, *moments.mean.shape)
        if not on_device:
            return moments.including(rows)
        stride = max(1, 16 * BLOCK // max(1, moments.mean.size))
        for start in range(0, len(rows), stride):
            block = rows[start : start + stride].double()
            mean, variance = columns.fetch((block.mean(0), block.var(0, correction=0)))
            moments = moments.merged(Moments(len(block), mean, variance))
        return moments

    def _set_moments(self, moments: dict[int, Moments]) -> None:
        self._moments = moments
        self._scales = {key: np.sqrt(own.variance + self._epsilon) for key, own in moments.items()}

    def _arrays(self, observations: object) -> list[object]:
        """The leaves of `observations`, in the space's order."""
        self._check_structure(self._layout, observations)
        ordered = columns.map_leaves(lambda _, leaf: leaf, self._layout, observations)
        return [leaf for _, leaf in columns.leaves(ordered)]

    def _nested(self, values: dict[int, np.ndarray]) -> Columns:
        return columns.map_leaves(values.get, self._layout)

    def _check_structure(self, layout: Any, given: Any, path: KeyPath = ()) -> None:
        parts: Collection[Hashable]
        if isinstance(layout, dict):
            parts = layout.keys()
            fits = isinstance(given, dict | Mapping) and given.keys() >= layout.keys()
        elif isinstance(layout, tuple):
            parts = range(len(layout))
            fits = isinstance(given, tuple | list) and len(given) == len(layout)
        else:
            return
        if not fits:
            found = list(given) if isinstance(given, Mapping) else f"a {type(given).__name__}"
            raise ValueError(
                f"{columns.path_name('observations', path)} must be a {type(layout).__name__} "
                f"with the entries {list(parts)}, as in the normaliser's space, but got {found}"
            )
        for part in parts:
            if type(layout[part]) is not int:
                self._check_structure(layout[part], given[part], (*path, part))

    def _checked(self, key: int, values: np.ndarray) -> np.ndarray:
        shape = self._scales[key].shape
        if values.shape[max(0, values.ndim - len(shape)) :] != shape:
            raise ValueError(
                f"{self._names[key]} must end in the space's shape, {shape}, but has shape "
                f"{tuple(values.shape)}"
            )
        return values

    def _normalize_array(self, key: int, values: Any) -> object:
        if key not in self._moments:
            return values
        if hasattr(values, "detach"):
            return self._normalize_tensor(key, self._checked(key, values))
        jax = None if type(values) is np.ndarray else sys.modules.get("jax")
        if jax and isinstance(values, jax.core.Tracer):
            raise TypeError(
                "Inside a JAX transformation such as jit, normalize would keep today's statistics "
                "for good. Call it outside, and pass the result in."
            )
        if jax and isinstance(values, jax.Array):
            return _normalize_jax(self._checked(key, values), self._statistics(key), self._clip)
        values = self._checked(key, np.asarray(values))
        scaled = (values - self._moments[key].mean) / self._scales[key]
        if self._clip is not None:
            scaled = np.minimum(np.maximum(scaled, -self._clip), self._clip)
        return scaled.astype(values.dtype if values.dtype.kind == "f" else np.float32, copy=False)

    def _normalize_tensor(self, key: int, values: "Tensor") -> object:
        # In float64, as for arrays, so that the learner sees the bits that the workers saw.
        wide = values.float() if values.is_mps else values.double()  # Apple's GPUs have none
        statistics = self._moments[key].mean, self._scales[key]
        if values.is_cpu or values.is_mps:
            mean, scale = map(wide.new_tensor, statistics)
        else:  # new_tensor would wait for the device
            mean, scale = (tensors.constant(np.asarray(each), values.device) for each in statistics)
        scaled = (wide - mean) / scale
        if self._clip is not None:
            scaled = scaled.clamp(-self._clip, self._clip)
        return scaled.to(values.dtype) if values.is_floating_point() else scaled.float()


@functools.cache  # equal ones share a compilation
def _jax_filter(clip: float | None) -> Filter:
    """Its inputs are the statistics, nested like observations."""
    return functools.partial(
        columns.map_leaves,
        lambda own, leaf: leaf if own is None else _normalize_jax(leaf, own, clip),
    )


def _normalize_jax(values: Tree, statistics: Tree, clip: float | None) -> Tree:
    # JAX has no float64, so the mean is subtracted in two parts.
    scaled = (values - statistics[0] - statistics[1]) / statistics[2]
    return scaled if clip is None else scaled.clip(-clip, clip)


def _is_chosen(path: KeyPath, space: Space, keys: Collection[Hashable] | None) -> bool:
    if kind_of(space) != "box":
        return False
    if keys is None:
        return not path or np.dtype(space.dtype).kind == "f"
    return bool(path) and path[0] in keys
