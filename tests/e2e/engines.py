"""Chooses the engine, and by their markers the tests for it. pytest.ini describes those."""

import shutil

import pytest

import harness

EMULATED_TIMEOUT_S = 900


def pytest_addoption(parser):
    parser.addoption("--engine", choices=["process", "microvm"], default="process")
    parser.addoption("--firecracker", action="store_true", help="with microvm, use the one on PATH, on KVM")
    parser.addoption("--core", action="store_true", help="only the tests that CI runs sanitized")


def choose(engine):
    if engine == "microvm":
        harness.DEFAULT_SETTINGS.update(
            COPPICE_ENGINE="microvm", COPPICE_ACCEL="tcg", COPPICE_MEMORY_MIB="512"
        )
        harness.REQUEST_LIMIT_S = EMULATED_TIMEOUT_S


def pytest_configure(config):
    choose(config.getoption("engine"))
    if config.getoption("firecracker"):
        program = shutil.which("firecracker")
        if not program:
            raise pytest.UsageError("firecracker is not on PATH")
        harness.DEFAULT_SETTINGS.update(COPPICE_ACCEL="kvm", COPPICE_FIRECRACKER=program)


@pytest.fixture(scope="session", autouse=True)
def insist_on_firecracker(pytestconfig):
    """A server whose Firecracker cannot boot takes QEMU, and the tests would pass on that."""
    wait_until_ready = harness.Server.wait_until_ready

    def wait_and_check(server):
        wait_until_ready(server)
        assert "microvm: qemu" not in server.log(), server.log()

    with pytest.MonkeyPatch.context() as patch:
        if pytestconfig.getoption("firecracker"):
            patch.setattr(harness.Server, "wait_until_ready", wait_and_check)
        yield


def is_wanted(config, item):
    marks = {mark.name for mark in item.iter_markers()}
    if ("qemu_only" if config.getoption("firecracker") else "firecracker_only") in marks:
        return False
    if config.getoption("engine") == "process":
        return "microvm_only" not in marks and ("core" in marks or not config.getoption("core"))
    chosen = "microvm_core" if config.getoption("core") else "any_engine"
    return "process_only" not in marks and not marks.isdisjoint({"microvm_only", chosen})


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(config, item)])
    items[:] = [item for item in items if is_wanted(config, item)]
    if config.getoption("engine") == "microvm":
        for item in items:
            item.add_marker(pytest.mark.timeout(EMULATED_TIMEOUT_S, func_only=True))
