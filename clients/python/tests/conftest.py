import inspect
import random

import pytest
from harness import run


@pytest.fixture(autouse=True)
def _seeded_jitter() -> None:
    random.seed(0)


def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    """Runs each async test on the fake clock."""
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    run(test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}))
    return True
