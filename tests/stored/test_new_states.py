"""The samplers, workers and envs of which 0.2's states are kept, stored by today's code."""

import pickle
import re
import warnings

import pytest

pytest.importorskip("torch")
pytest.importorskip("pettingzoo")

from tests.sampler.conftest import local_ray  # noqa: F401
from tests.stored.archives import read_archive
from tests.stored.names import private_names
from tests.stored.setups import seed_globals
from tests.stored.test_batches_0_2 import marked
from tests.stored.test_new_pickles import strays  # noqa: F401
from tests.stored.test_states_0_2 import assert_goes_on, prepare_for
from tests.stored.v0_2.states.cases import CASES, archive_of
from trajkit import save_checkpoint

# Today no sampler takes an env that declares no autoreset mode.
MAKEABLE = {n: case for n, case in CASES.items() if not re.search("(worker-|_)undeclared|hasty", n)}


@pytest.mark.parametrize("name", [marked(*pair, (), 6) for pair in MAKEABLE.items()])
def test_it_is_stored_as_data_and_goes_on(name, tmp_path, monkeypatch, request):
    case, found = CASES[name], request.getfixturevalue("strays")
    prepare_for(case, tmp_path, monkeypatch, request)
    seed_globals()
    value, path = case.make(), tmp_path / name
    if path.suffix == ".pickle":
        path.write_bytes(pickle.dumps(value))
    else:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Cannot capture")
            save_checkpoint(path, exact=case.is_exact, value=value)
    case.use(value)  # which closes it
    assert private_names(path.read_bytes()) == set()
    assert found == set(), "Name each in its class's _STORED or _NOT_STORED"
    assert_goes_on(name, path, read_archive(archive_of(case.group))[f"{name}.json"])
