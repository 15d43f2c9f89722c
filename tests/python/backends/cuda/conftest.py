import pytest

import emulation


@pytest.fixture(params=["double", pytest.param("card", marks=pytest.mark.gpu)])
def gpu(request):
    """As `run`, for tests of what only the CUDA back end does. None is left out of a sample."""
    if request.param == "card":
        return emulation.run_on_real_gpu
    request.getfixturevalue("double")
    return emulation.run
