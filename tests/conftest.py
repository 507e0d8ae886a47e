import functools

import pytest


@pytest.fixture(scope="session", autouse=True)
def _caches(tmp_path_factory):
    """Tests neither read nor fill the user's caches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMABENCH_CACHE", str(tmp_path_factory.mktemp("tmabench-cache")))
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton-cache")))
        yield


@functools.cache
def _why_no_gpu():
    from tmabench.devices import probe_gpu

    return probe_gpu().reason


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and _why_no_gpu():
        pytest.skip(_why_no_gpu())


@pytest.fixture(scope="session")
def libcuda_library(tmp_path_factory):
    from tests.doubles.double import build_library

    return build_library(tmp_path_factory.mktemp("libcuda"))


@pytest.fixture
def double(tmp_path_factory, libcuda_library, monkeypatch):
    """Puts the test double where the GPU would be, for every Python process that the test starts.

    `double.device()` gives a `GpuDevice` on it, and so does `tmabench ... --device gpu` in a subprocess. Script it
    with `double.time(variant, ms)`, `double.fail(variant, "hang")` and `double.set(slowdown=1.2)`.
    """
    from tests.doubles.double import Double

    double = Double(tmp_path_factory.mktemp("double"), libcuda_library)
    for name, value in double.environment.items():
        monkeypatch.setenv(name, value)
    yield double
    double.close()
