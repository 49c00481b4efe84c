import contextlib

import pytest


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.traj"


@pytest.fixture
def room_for():
    """`with room_for(n):` fails any write past byte n of a file, as a full disk would."""
    resource = pytest.importorskip("resource")

    @contextlib.contextmanager
    def limit(nbytes):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limit
