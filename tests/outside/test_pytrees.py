"""To JAX, a batch's read-only dicts are dicts."""

import subprocess
import sys

import numpy as np
import pytest

from trajkit.testing import make_awkward_batch, make_trajectory_batch

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.outside


def test_infos_and_dict_observations_pass_through_transformations():
    batch = make_awkward_batch("dict")[[0, 1]]
    for given in batch.observations, batch.agent_infos, batch.to_padded().observations:
        for transform in jax.jit, jax.vmap:
            found = transform(lambda tree: jax.tree.map(lambda leaf: leaf + 0, tree))(given)
            assert type(found) is dict and found.keys() == given.keys()
            for ours, theirs in zip(*map(jax.tree.leaves, (given, found)), strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=1e-6)
    same = jax.tree.map(np.array_equal, batch.observations, batch.observations)
    assert all(jax.tree.leaves(same))
    means = jax.tree.map(np.mean, batch.observations)
    assert (
        jax.tree.map(np.subtract, jax.device_put(batch.observations), means).keys() == means.keys()
    )


def test_leaves_have_a_dicts_order_and_paths():
    infos = make_trajectory_batch([3])[0].env_infos
    paths = [[path for path, _ in jax.tree.leaves_with_path(each)] for each in (infos, dict(infos))]
    assert paths[0] == paths[1]
    total, _ = jax.lax.scan(lambda total, row: (total + row["foo"], None), 0, infos)
    assert total == 3


@pytest.mark.parametrize("first", ["import jax", "pass"])
def test_jax_may_be_imported_before_or_after(first):
    program = (
        f"{first}; import importlib.util, trajkit.testing\n"
        "infos = trajkit.testing.make_trajectory_batch([3])[0].env_infos\n"
        "assert importlib.util.find_spec('jax')\n"
        "import jax\n"
        "assert len(jax.tree.leaves(infos)) == 2"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
