import contextlib
import functools
import inspect

import pytest

from tests.deploy.exports import entry, write
from tests.doubles.double import Double
from tmabench.devices.child import Child


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """An export whose kernels can be told apart by their stages."""
    return write(
        tmp_path_factory.mktemp("export"),
        entry(m=128, won=False),
        entry(m=16, knobs={"stages": 3}),
        entry(m=256, knobs={"stages": 2, "early_start": 8, "cluster": "2x1"}),
        entry(m=64, knobs={"stages": 4}),
        entry(m=64, bias=True),
        entry(m=64, bias=True, dtype="fp8"),
        entry(m=64, bias=True, dtype="fp16", knobs={"backend": "triton"}),
        entry(m=256, batch=2, a="km", b="kn"),
        entry("copy", shape="8x64"),
    )


@pytest.fixture(scope="module")
def beside_the_double(tmp_path_factory, libcuda_library):
    """A test that uses this fixture has its body run in a process that has the double, shared by its module."""
    double = Double(tmp_path_factory.mktemp("double"), libcuda_library)
    with contextlib.closing(Child(double.environment)) as child:
        yield double, child


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "beside_the_double" not in pyfuncitem.funcargs:
        return None
    double, child = pyfuncitem.funcargs["beside_the_double"]
    double.reset()
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    child.call(_run, functools.partial(pyfuncitem.obj, **arguments), deadline_s=300)
    return True


def _run(test):
    try:
        test()
    except pytest.fail.Exception as failure:  # It is no `Exception`, and would end the child.
        raise AssertionError(str(failure)) from None
