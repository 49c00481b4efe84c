"""What a vector env's reset of some lanes must leave alone."""

import numpy as np
from gymnasium.vector import VectorObservationWrapper

from trajkit.data._shared import Columns, InfoColumns, columns
from trajkit.envs._adapters.vector import Tick
from trajkit.envs._checks.base import VectorCheck, is_same, refuse
from trajkit.envs._layers import layers, name_of


class ResetMask(VectorCheck):
    """With autoreset disabled: the other lanes."""

    def after_reset(self, observations: Columns, infos: InfoColumns) -> bool:
        may_vary = any(isinstance(layer, VectorObservationWrapper) for layer in layers(self._env))
        return not (may_vary or columns.has_tensors(observations))

    def after_step(self, tick: Tick) -> bool:
        if not 0 < len(tick.ended) < len(tick.terminated):
            return True
        others = np.setdiff1d(np.arange(len(tick.terminated)), tick.ended)
        if not is_same(*columns.take((tick.after, tick.shown), others)):
            refuse(
                f"{name_of(self._env)} declares that autoreset is disabled, but a reset of some "
                "lanes changed the observations of the others. Have it reset only the lanes in "
                "options['reset_mask'], or declare the mode that it has.",
                self._env,
            )
        return False
