import numpy as np
import pytest

from tests.performance.stories import logged
from trajkit import TrajectoryBatch, log_multitask_performance
from trajkit.data import _columns as columns
from trajkit.performance import EpisodeTracker
from trajkit.testing import make_trajectory_batch

pytest.importorskip("torch")


def test_only_the_infos_that_are_logged_are_fetched(performance_log):
    from tests.simulated_device import DEVICE, SimulatedDevice

    def on_device(batch):
        fields = batch._fields()
        for name in ("observations", "last_observations", "actions", "env_infos", "history"):
            fields[name] = columns.to_device(fields[name], DEVICE)
        return TrajectoryBatch._trusted(batch.env_spec, **fields)

    infos = {"success": np.arange(5) == 1, "reward": np.ones(5), "frame": np.zeros((5, 8, 8))}
    whole = make_trajectory_batch(rewards=[1, 2, 4, 8, 16], lanes=0, env_infos=infos)
    first, middle, last = whole.chunk(2)
    tracker = EpisodeTracker(1)
    with SimulatedDevice() as device:
        for batch in (first, on_device(middle), on_device(last)):
            finished = tracker.update(batch)
        for episodes in (finished, on_device(whole)):
            assert log_multitask_performance(0, episodes, 1) == [31]
            row = performance_log.rows()[-1]
            assert (row["Average/SuccessRate"], row["Average/AverageScore"]) == (1, 5)
        assert {len(shape) for shape in device.fetched} == {1}
        assert len(device.fetched) == 6  # two infos of three batches


@pytest.mark.parametrize("mode", ["NextStep", "Disabled"])
@pytest.mark.parametrize("ticks", [1, 4])
def test_a_tensor_envs_fragments_are_logged_whole(mode, ticks):
    from tests.envs.batched import WalkerVectorEnv, drift, sampler_of
    from tests.simulated_device import DEVICE, SimulatedDevice

    class Succeeding(WalkerVectorEnv):
        def infos(self, **columns):
            return {"success": self.walkers.time == 2, "frame": self.walkers.shown}

    with SimulatedDevice() as device:
        with sampler_of(drift, Succeeding(7, mode, DEVICE), ticks, on_device=True) as sampler:
            batches = [sampler.obtain_samples(0, 1, None) for _ in range(20 // ticks)]
        device.fetched.clear()
        returns = [each for batch in batches for each in logged(batch)[0]]
        _, row = logged(everything := TrajectoryBatch.concatenate(*batches))
        assert {len(shape) for shape in device.fetched} == {1}  # no frames
        whole = (joined := everything.join_fragments())[joined.is_whole]
        assert sorted(returns) == sorted(whole.returns) and len(returns) > 20
        assert row["SuccessRate"] == pytest.approx((whole.lengths >= 2).mean())
