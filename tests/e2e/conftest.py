import os
import shutil
import signal
from contextlib import ExitStack
from http.client import HTTPException

import e2b_code_interpreter
import pytest

from harness import BROWSER_PACKAGES, CACHE, TOOL_PACKAGES, Server, e2b_variables, prefetch, scratch_folder
from images import Registry
from support import NOBODY, point_sdks_at, server_with

pytest_plugins = ["browsing", "engines"]


def pytest_configure():
    """Keeps the SDKs on loopback even in a test that has no server: they default to E2B's cloud."""
    for name in [name for name in os.environ if name.startswith("E2B_")]:
        del os.environ[name]
    os.environ.update(e2b_variables("http://127.0.0.1:1", "e2b_0"))
    # Most tests only want an interpreter, and the SDK's own default takes seconds to warm on each server.
    e2b_code_interpreter.Sandbox.default_template = "python"
    e2b_code_interpreter.AsyncSandbox.default_template = "python"
    os.environ["COPPICE_EGRESS"] = "off"  # also for a server that the harness does not start
    # A run in the background starts with SIGINT ignored, which the programs under test would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared_server():
    """The E2B variables point to it."""
    with scratch_folder() as folder, Server(folder / "data") as shared:
        os.environ.update(shared.e2b_env)
        yield shared


@pytest.fixture(scope="session")
def server(shared_server):
    """Some modules put a server of their own in its place."""
    return shared_server


@pytest.fixture(scope="session", autouse=True)
def keep_the_usual_device_number(request):
    """Side by side, a server that restarts could otherwise lose that number to another test's."""
    if hasattr(request.config, "workerinput") and request.config.getoption("engine") == "process":
        request.getfixturevalue("shared_server")


@pytest.fixture(scope="session")
def interpreter_image():
    """For a server that cannot build it, and so that no test's time limit has to cover that."""
    prefetch("code-interpreter-v1")


@pytest.fixture(scope="session")
def ordinary_cache(shared_server):
    """A cache of `nobody`'s, with what the shared server has fetched, since a test's network cannot."""
    if os.geteuid() != 0:
        yield CACHE
        return
    with scratch_folder() as folder:
        shutil.copytree(CACHE / "tarballs", folder / "tarballs", ignore=shutil.ignore_patterns("*+*"))
        if (CACHE / "microvm").exists():
            shutil.copytree(CACHE / "microvm", folder / "microvm")
        for path in folder, *folder.rglob("*"):
            os.chown(path, NOBODY, NOBODY)
        yield folder


@pytest.fixture(scope="module")
def tool_server():
    """Its image has compilers, databases and other real programs."""
    with server_with(TOOL_PACKAGES) as running:
        yield running


@pytest.fixture(scope="module")
def browser_server():
    with server_with(BROWSER_PACKAGES) as running:
        yield running


@pytest.fixture(scope="module")
def registry():
    with Registry() as running:
        yield running
        running.shutdown()


@pytest.fixture(scope="module")
def registry_server(registry):
    """It pulls images from the registry, and from the archives beside its data."""
    with scratch_folder() as home:
        registry.configure(home)
        (home / "archives").mkdir()
        with Server(
            home / "data", env={"HOME": str(home), "COPPICE_ARCHIVES": str(home / "archives")}
        ) as running:
            yield running


@pytest.fixture(autouse=True)
def clean_shared_server(request):
    """Kills the sandboxes that a test leaves on the shared server, and shows what the server logged."""
    if "server" not in request.fixturenames:
        yield
        return
    shared = request.getfixturevalue("server")
    earlier_sandboxes, earlier_log = shared.sandbox_ids(), shared.log()
    yield
    print(shared.log().removeprefix(earlier_log), end="")
    try:
        shared.kill_sandboxes(keep=earlier_sandboxes)
    except (OSError, HTTPException):
        try:
            shared.stop()  # says how it ended
        finally:
            shared.start()  # so that only this test fails
        raise
    shared.check_log()


@pytest.fixture
def scratch():
    """Like tmp_path, for a folder that will hold files owned by sandboxes."""
    with scratch_folder() as folder:
        yield folder


@pytest.fixture
def start_server(monkeypatch, scratch):
    """Starts a server for this test alone, given Server's options, and points the E2B variables to it.

    It takes `scratch` so that a server stops before the folder that it may be using is removed.
    """
    with ExitStack() as stack:

        def start(data_dir=None, **options):
            data_dir = data_dir or stack.enter_context(scratch_folder()) / "data"
            private = stack.enter_context(Server(data_dir, **options))
            stack.callback(lambda: print(private.log(), end=""))
            point_sdks_at(private, monkeypatch)
            return private

        yield start


@pytest.fixture
def private_server(start_server):
    return start_server()
