import csv

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("mpe2")

from examples import mappo


@pytest.mark.slow
def test_mappo_improves_on_simple_spread(tmp_path):
    mappo.main(["--log-dir", str(tmp_path), "--quiet", "--steps", "36000"])
    with open(tmp_path / "progress.csv", newline="") as file:
        scores = [float(row["Train/team/AverageReturn"]) for row in csv.DictReader(file)]
    assert len(scores) == 15 and np.mean(scores[-3:]) > np.mean(scores[:3]) + 3
