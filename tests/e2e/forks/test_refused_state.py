"""State that cannot be carried fails the capture by name, and the source runs on."""

import pytest
from e2b import Sandbox

from forking import fork_one, output_of, scenarios_of, start_scenario

pytestmark = pytest.mark.core

REFUSALS = {
    "unread_netlink_reply": ["process {pid} (refused)", "descriptor 3", "netlink socket"],
    "epoll_in_flight": ["an epoll instance", "on its way through a socket"],
    "semaphore_with_undo": ["process {pid} (refused)", "SEM_UNDO"],
    "unread_inotify_event": ["process {pid} (refused)", "descriptor 3", "inotify events"],
    "program_without_permission": ["process {pid} (refused)", "no longer executable"],
    "tracee_held_in_exit": ["(refused)", "debugger", "inside fork, exec or exit"],
    "tracee_that_is_a_stopped_job": ["(refused)", "debugger", "stopped job"],
    "stopped_job_that_its_tracer_runs": ["(refused)", "debugger", "stopped job"],
    "tracee_that_may_not_be_attached_again": ["(refused)", "debugger", "attach to it again"],
    "tracer_that_is_traced": ["(refused)", "debugger", "traced itself"],
    "shared_address_space": ["shares its address space with process {pid} (refused)"],
    "two_writers_of_a_sealed_memfd": ["(refused)", "F_SEAL_FUTURE_WRITE"],
    "deep_working_folder": ["process {pid} (refused)", "its cwd", "more than 4095 bytes"],
    "deep_open_file": ["process {pid} (refused)", "descriptor 4", "more than 4095 bytes"],
    "deep_mapped_file": ["process {pid} (refused)", "more than 4095 bytes"],
    "deep_socket_file": ["process {pid} (refused)", "descriptor 4", "more than 4095 bytes"],
    "no_address_space_left": ["process {pid} (refused)", "RLIMIT_AS"],
    "no_data_space_left": ["process {pid} (refused)", "RLIMIT_DATA"],
}


@pytest.mark.parametrize("scenario", scenarios_of("refused"))
@pytest.mark.slow
def test_a_refusal_names_its_cause_and_harms_nothing(server, scenario):
    source = Sandbox.create("python")
    running = start_scenario(source, "refused", scenario)
    stored = set((server.data_dir / "engine/objects").iterdir())

    reply = server.request("POST", f"/v1/sandboxes/{source.sandbox_id}/branch", {})

    assert reply.status == 409
    for words in REFUSALS[scenario]:
        assert words.format(pid=running.pid) in reply.json()["error"]
    assert set((server.data_dir / "engine/objects").iterdir()) <= stored
    assert running.ask("") == "passed"
    running.handle.wait()
    assert output_of(fork_one(source), "echo works") == "works\n"
