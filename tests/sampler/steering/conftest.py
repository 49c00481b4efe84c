import pytest

from trajkit.sampler import RaySampler


@pytest.fixture
def kind(request):
    if request.param is RaySampler:
        request.getfixturevalue("local_ray")
    return request.param
