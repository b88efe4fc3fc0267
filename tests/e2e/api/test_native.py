"""The native REST API, directly and through forkd's unmodified Controller."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from forkd import Controller
from forkd.controller import ControllerError

from support import wait_until

pytestmark = [pytest.mark.any_engine, pytest.mark.core]


@pytest.fixture
def controller(server):
    return Controller(server.url, server.key)


def spawn(server, tag="base", **fields):
    [sandbox] = server.call("POST", "/v1/sandboxes", {"snapshot_tag": tag, **fields})
    return f"/v1/sandboxes/{sandbox['id']}"


def test_controller_spawns_lists_and_kills(controller):
    children = controller.spawn_sandboxes("python", n=3, per_child_netns=True)
    first = children[0]
    assert len({child["id"] for child in children}) == 3
    assert first["snapshot_tag"] == "python"
    assert controller.get_sandbox(first["id"]) == first
    assert all(child in controller.list_sandboxes() for child in children)
    assert controller.ping_sandbox(first["id"])["pong"] is True

    controller.kill_sandbox(first["id"])
    with pytest.raises(ControllerError) as refusal:
        controller.get_sandbox(first["id"])
    assert refusal.value.status == 404


def test_controller_branches_and_the_snapshot_outlives_its_source(controller):
    source = controller.spawn_sandboxes("python")[0]["id"]
    controller.eval_code(source, "x = 41")
    snapshot = controller.branch_sandbox(source, tag="Check.point-1", mode="live")
    assert (snapshot["tag"], snapshot["branched_from"]) == ("Check.point-1", source)
    assert snapshot["pause_ms"] > 0
    assert snapshot in controller.list_snapshots()
    with pytest.raises(ControllerError) as refusal:
        controller.branch_sandbox(source, tag="Check.point-1")
    assert refusal.value.status == 409

    controller.kill_sandbox(source)
    children = controller.spawn_sandboxes(snapshot["tag"], n=2)
    controller.delete_snapshot(snapshot["tag"])
    assert [controller.eval_code(child["id"], "x += 1; x")["result"] for child in children] == ["42", "42"]
    assert snapshot["tag"] not in [each["tag"] for each in controller.list_snapshots()]


def test_controller_takes_every_hint_and_is_refused_a_memory_limit(controller):
    [source] = controller.spawn_sandboxes("python", prewarm=True, live_fork=True, hugepages=True)
    modes = [{"mode": "full"}, {"mode": "diff"}, {"mode": "live", "wait": False}]
    for turn, options in enumerate([*modes, {"diff": True}, {"measure_diff": True}]):
        controller.eval_code(source["id"], f"turn = {turn}")
        snapshot = controller.branch_sandbox(source["id"], **options)
        assert snapshot["status"] == "ready"
        [child] = controller.spawn_sandboxes(snapshot["tag"])
        controller.delete_snapshot(snapshot["tag"])
        assert controller.eval_code(child["id"], "turn")["result"] == str(turn)
    with pytest.raises(ControllerError, match="cannot be given with"):
        controller.branch_sandbox(source["id"], diff=True, measure_diff=True)
    with pytest.raises(ControllerError, match="memory_limit_mib"):
        controller.spawn_sandboxes("python", memory_limit_mib=1)


def test_every_method_of_the_controller_is_called_here():
    methods = [name for name in vars(Controller) if not name.startswith("_")]
    assert methods
    assert [name for name in methods if f"controller.{name}(" not in Path(__file__).read_text()] == []


def test_a_snapshot_has_no_dependents_so_a_cascade_takes_only_itself(server):
    upper = server.call("POST", f"{spawn(server, 'python')}/branch")
    lower = server.call("POST", f"{spawn(server, upper['tag'])}/branch")
    info = server.call("GET", f"/v1/snapshots/{upper['tag']}/info")
    assert info.items() >= upper.items()
    assert (info["memory_logical_bytes"], info["dependents"]) == (upper["memory_bytes"], [])

    server.call("DELETE", f"/v1/snapshots/{upper['tag']}?cascade=true")
    assert server.request("GET", f"/v1/snapshots/{upper['tag']}/info").status == 404
    assert server.call("POST", f"{spawn(server, lower['tag'])}/eval", {"code": "1"})["result"] == "1"
    server.call("DELETE", f"/v1/snapshots/{lower['tag']}?force=true")


def test_branch_without_a_tag_can_be_spawned_from(controller):
    tag = controller.branch_sandbox(controller.spawn_sandboxes("base")[0]["id"])["tag"]
    assert controller.spawn_sandboxes(tag)[0]["snapshot_tag"] == tag
    controller.delete_snapshot(tag)


def test_exec_passes_arguments_without_a_shell(server, controller):
    sandbox = controller.spawn_sandboxes("base")[0]["id"]
    reply = controller.exec_command(sandbox, ["sh", "-c", 'printf %s "$0"; echo bad >&2; exit 3', "$(x) é"])
    assert (reply["stdout"], reply["stderr"], reply["exit_code"]) == ("$(x) é", "bad\n", 3)
    assert controller.exec_command(sandbox, ["no-such-program"])["exit_code"] == 127
    assert controller.exec_command(sandbox, ["printf", r"a\0b\377"])["stdout"] == "a\0b\ufffd"


def test_exec_takes_a_user_a_folder_and_variables(server):
    sandbox = spawn(server, env={"A": "sandbox", "B": "sandbox"})
    body = {
        "args": ["sh", "-c", "echo $(whoami) $PWD $A $B"],
        "user": "root",
        "cwd": "/tmp",
        "env": {"B": "own"},
    }
    assert server.call("POST", f"{sandbox}/exec", body)["stdout"] == "root /tmp sandbox own\n"


def test_exec_says_when_it_timed_out_or_dropped_output(server):
    sandbox = spawn(server)
    late = server.call("POST", f"{sandbox}/exec", {"args": ["sleep", "1000"], "timeout_secs": 1})
    assert (late["timed_out"], late["exit_code"]) == (True, 137)
    long = server.call("POST", f"{sandbox}/exec", {"args": ["sh", "-c", "yes | head -c 5M"]})
    assert (long["truncated"], len(long["stdout"]), long["exit_code"]) == (True, 4 << 20, 0)


def test_eval_gives_the_result_the_output_or_the_error(controller):
    sandbox = controller.spawn_sandboxes("python")[0]["id"]
    good = controller.eval_code(sandbox, "print('hi'); numpy.zeros(2).tolist()")
    assert (good["result"], good["stdout"], good["error"], good["exit_code"]) == (
        "[0.0, 0.0]",
        "hi\n",
        None,
        0,
    )
    bad = controller.eval_code(sandbox, "1 / 0")
    assert (bad["result"], bad["error"], bad["exit_code"]) == (None, "ZeroDivisionError: division by zero", 1)


def test_killing_a_sandbox_answers_the_requests_that_wait_on_it(server):
    sandbox = spawn(server)
    with ThreadPoolExecutor() as pool:
        body = {"args": ["sh", "-c", "touch started; sleep 1000"], "timeout_secs": 1000}
        waiting = pool.submit(server.request, "POST", f"{sandbox}/exec", body)
        wait_until(lambda: server.call("POST", f"{sandbox}/exec", {"args": ["ls", "started"]})["stdout"])
        server.call("DELETE", sandbox)
        assert waiting.result().status == 404


def test_fork_copies_a_live_sandbox_and_shows_in_the_tree(server):
    source = spawn(server, "python", metadata={"run": "a"})
    server.call("POST", f"{source}/eval", {"code": "x = 7"})
    children = server.call("POST", f"{source}/fork", {"n": 2, "metadata": {"try": "1"}})
    tree = server.call("GET", "/v1/tree")["nodes"]
    nodes = {node["id"]: node for node in tree}
    assert len(children) == 2
    for child in children:
        assert server.call("POST", f"/v1/sandboxes/{child['id']}/eval", {"code": "x"})["result"] == "7"
        node = nodes[child["id"]]
        assert (node["state"], node["depth"], node["metadata"]) == ("running", 3, {"run": "a", "try": "1"})
        assert source.endswith(nodes[node["parent_id"]]["parent_id"])
        assert nodes[node["root_id"]]["name"] == "python"
    query = "SELECT created_at, ended_at FROM nodes WHERE id = ?"
    assert wait_until(lambda: server.sql(query, node["id"])) == [(node["created_at"], None)]


def test_sandbox_has_a_deadline_only_if_it_asks(server):
    lasting, brief = spawn(server), spawn(server, timeout_secs=1)
    wait_until(lambda: server.request("GET", brief).status == 404, "the deadline")
    assert server.call("GET", lasting)["ends_at_unix"] is None


def test_replies_have_the_types_of_forkds(server):
    path = spawn(server)
    sandbox = server.call("GET", path)
    assert sandbox["guest_addr"] == f"{sandbox['id']}.sbx.localhost"
    assert Path(sandbox["netns"]).is_symlink()
    for body in {"live": True}, {"diff": True, "parent_tag": "base"}:
        snapshot = server.call("POST", f"{path}/branch", body)
        info = server.call("GET", f"/v1/snapshots/{snapshot['tag']}/info")
        assert [type(info[name]) for name in ("dir", "pause_ms", "vmstate_bytes")] == [str, int, int]
        assert 0 <= 1000 * info["pause_ms"] - info["pause_us"] < 1000
        server.call("DELETE", f"/v1/snapshots/{snapshot['tag']}")
    for body in {"live": True, "mode": "live"}, {"diff": True, "parent_tag": "python"}:
        assert server.request("POST", f"{path}/branch", body).status == 400


@pytest.mark.slow
def test_a_workspace_is_suspended_and_resumed_by_name_across_a_restart(private_server):
    server, path, wanted = private_server, "/v1/workspaces/mine", {"name": "mine", "snapshot_tag": "python"}
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: server.request("POST", "/v1/workspaces", wanted), range(4)))
    assert sorted(reply.status for reply in replies) == [201, 409, 409, 409]
    [live] = server.sandbox_ids()
    assert server.call("GET", path)["live_sandbox_id"] == live
    server.call("POST", f"/v1/sandboxes/{live}/eval", {"code": "x = 42"})
    server.call("POST", f"/v1/sandboxes/{live}/fork", {})
    suspended = server.call("POST", f"{path}/suspend", {"diff": True})
    assert (suspended["status"], suspended["live_sandbox_id"]) == ("suspended", None)
    assert server.call("GET", "/v1/workspaces") == [suspended]

    server.restart()
    live = server.call("POST", f"{path}/resume")["live_sandbox_id"]
    assert server.call("POST", f"/v1/sandboxes/{live}/eval", {"code": "x"})["result"] == "42"
    server.call("DELETE", path)
    assert (server.request("GET", path).status, server.sandbox_ids()) == (404, set())


@pytest.mark.parametrize("change", ["pause", "rollback"])
def test_a_call_that_meets_a_pause_or_a_rollback_is_never_told_that_the_sandbox_is_gone(server, change):
    path = spawn(server)
    tag = server.call("POST", f"{path}/branch", {})["tag"]
    calls = [("exec", {"args": ["true"]}), ("ping", {}), ("fork", {})]
    with ThreadPoolExecutor(len(calls) + 1) as pool:
        long = pool.submit(
            server.request, "POST", f"{path}/exec", {"args": ["sh", "-c", "touch on; sleep 99"]}
        )
        wait_until(lambda: server.call("POST", f"{path}/exec", {"args": ["ls"]})["stdout"])

        def statuses_until_it_ends(call):
            return {
                server.request("POST", f"{path}/{call[0]}", call[1]).status
                for _ in range(50)
                if not long.done()
            }

        statuses = pool.map(statuses_until_it_ends, calls)
        server.call("POST", f"{path}/{change}", {"snapshot_tag": tag} if change == "rollback" else {})
        assert long.result().status == 409
        assert set().union(*statuses) <= {200, 201, 409}
    server.call("DELETE", f"/v1/snapshots/{tag}")
