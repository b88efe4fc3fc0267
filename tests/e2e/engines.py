"""`--engine microvm` runs test_microvm.py and the engine-neutral tests in QEMU; `--core` keeps a few."""

import shutil

import pytest

import harness

# The other files look into the process engine, or start no sandbox.
NEUTRAL_FILES = {
    "test_child_identity.py",
    "test_diff.py",
    "test_e2b_async.py",
    "test_e2b_commands.py",
    "test_e2b_files.py",
    "test_e2b_interpreter.py",
    "test_e2b_sandboxes.py",
    "test_egress.py",
    "test_file_watchers.py",
    "test_fork.py",
    "test_interpreter_contexts.py",
    "test_interpreter_notebook.py",
    "test_lineage.py",
    "test_local_ports.py",
    "test_metadata.py",
    "test_native.py",
    "test_pause.py",
    "test_pool.py",
    "test_ports.py",
    "test_rollback.py",
    "test_rootless.py",
    "test_stop.py",
    "test_subscriptions.py",
    "test_templates.py",
    "test_terminals.py",
    "test_websocket.py",
}
# In those, by the start of their names.
PROCESS_ONLY = (
    # They count its processes or stored files, or damage them.
    "test_a_child_that_cannot_start",
    "test_a_damaged_cache_is_rebuilt",
    "test_a_paused_sandbox_has_its_diff_after",
    "test_a_files_only_snapshot_does_not",
    "test_a_paused_sandbox_has_no_process",
    "test_a_rollback_that_fails",
    "test_a_rollback_whose_restore_fails",
    "test_a_stop_with_many_sandboxes",
    "test_a_second_signal",
    "test_folders_of_any_depth",
    "test_recovered_files_",
    "test_nothing_is_left_after_all",
    "test_usage_tells_private",
    # They need state that cannot be captured, or its namespaces.
    "test_a_failed_auto_pause",
    "test_a_missing_privilege",
    "test_an_ordinary_user_carries",
    "test_an_ordinary_user_keeps_random",
    "test_clocks_are_right_and_sleeps_end",
    "test_one_that_cannot_be_captured",
    "test_refused_state",
    "test_those_that_miss",
    # QEMU needs no tap.
    "test_a_missing_device",
)
# For the process engine: where objects end in the most orders, and where outside bytes are parsed.
CORE_FILES = {
    "test_agent.py",
    "test_agent_interpreter.py",
    "test_agent_races.py",
    "test_bad_input.py",
    "test_carried_state.py",
    "test_cli_template.py",
    "test_e2b_commands.py",
    "test_e2b_control.py",
    "test_e2b_files.py",
    "test_e2b_routes.py",
    "test_e2b_sandboxes.py",
    "test_file_watchers.py",
    "test_fork.py",
    "test_http.py",
    "test_limits.py",
    "test_local_ports.py",
    "test_native.py",
    "test_pause.py",
    "test_pool.py",
    "test_refused_state.py",
    "test_rollback.py",
    "test_sanitized.py",
    "test_terminals.py",
    "test_transfer.py",
    "test_websocket.py",
}
MICROVM_ONLY = "test_an_earlier_data_folder_of_machines"
CORE = {
    "test_child_identity.py": ("test_every_way_to_ask_gives_the_sandboxs_own_id",),
    "test_e2b_commands.py": (
        "test_failure_carries_the_code",
        "test_long_output",
        "test_stdin_can_be_streamed",
    ),
    "test_e2b_files.py": ("test_bytes_come_back_unchanged",),
    "test_fork.py": ("test_a_shell_waiting_on_a_pipeline",),
    "test_pause.py": ("test_a_paused_sandbox_resumes_where_it_was",),
    "test_ports.py": ("test_connections_stay_up_in_the_source_of_a_fork",),
    "test_rollback.py": ("test_rollback_moves_between_snapshots",),
    "test_stop.py": ("test_a_stop_pauses_running",),
    "test_stored_data.py": (MICROVM_ONLY,),
}
QEMU_ONLY = (
    "test_a_guest_has_its_own_kernel_and_emulation",
    "test_a_kvm_that_opens_but_cannot_boot",
    "test_deleting_files_gives_space_back",
    "test_doctor_names_the_monitor",
)
EMULATED_TIMEOUT_S = 900


def pytest_addoption(parser):
    parser.addoption("--engine", choices=["process", "microvm"], default="process")
    parser.addoption("--firecracker", action="store_true", help="with microvm, use the one on PATH, on KVM")
    parser.addoption("--core", action="store_true", help="only the tests that CI runs sanitized")


def pytest_configure(config):
    if config.getoption("engine") == "microvm":
        harness.DEFAULT_SETTINGS.update(
            COPPICE_ENGINE="microvm", COPPICE_ACCEL="tcg", COPPICE_MEMORY_MIB="512"
        )
        harness.REQUEST_LIMIT_S = EMULATED_TIMEOUT_S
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


def has_wanted_tests(config, file):
    is_microvm = config.getoption("engine") == "microvm"
    if file == "test_firecracker.py":
        return config.getoption("firecracker")
    if file == "test_microvm.py":
        return is_microvm
    if not is_microvm:
        return not config.getoption("core") or file in CORE_FILES
    return file in CORE or (not config.getoption("core") and file in NEUTRAL_FILES)


def is_wanted(config, item):
    file = item.path.name
    if not has_wanted_tests(config, file):
        return False
    if config.getoption("engine") == "process":
        return not item.name.startswith(MICROVM_ONLY)
    if file in CORE and (config.getoption("core") or file not in NEUTRAL_FILES):
        return item.name.startswith(CORE[file])
    return not item.name.startswith(PROCESS_ONLY + (QEMU_ONLY if config.getoption("firecracker") else ()))


def pytest_ignore_collect(collection_path, config):
    """Importing every file takes minutes in a nested machine."""
    if collection_path.match("test_*.py") and not has_wanted_tests(config, collection_path.name):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(config, item)])
    items[:] = [item for item in items if is_wanted(config, item)]
    if config.getoption("engine") == "microvm":
        for item in items:
            item.add_marker(pytest.mark.timeout(EMULATED_TIMEOUT_S, func_only=True))
