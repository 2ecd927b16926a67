import functools

import pytest

from numba_rnn._cli.system import why_no_gpu

pytest.register_assert_rewrite("helpers")
obstacle = functools.cache(why_no_gpu)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and obstacle():
        pytest.skip("no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A torch device."""
    return request.param
