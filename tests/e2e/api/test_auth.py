"""The API key guards the control planes, and a sandbox's own token guards what is inside it."""

import stat

import pytest

import wire

E2B_ROUTES = [
    ("POST", "/sandboxes"),
    ("POST", "/v2/sandboxes"),
    ("GET", "/sandboxes"),
    ("GET", "/v2/sandboxes"),
    ("GET", "/sandboxes/{id}"),
    ("DELETE", "/sandboxes/{id}"),
    *[("POST", f"/sandboxes/{{id}}/{verb}") for verb in ("fork", "timeout", "connect", "snapshots")],
    ("POST", "/v2/sandboxes/{id}/connect"),
    ("GET", "/snapshots"),
    ("DELETE", "/templates/base"),
]
NATIVE_ROUTES = [
    ("POST", "/v1/sandboxes"),
    ("GET", "/v1/sandboxes"),
    ("GET", "/v1/sandboxes/{id}"),
    ("DELETE", "/v1/sandboxes/{id}"),
    *[("POST", f"/v1/sandboxes/{{id}}/{verb}") for verb in ("fork", "branch", "exec", "eval", "ping")],
    ("GET", "/v1/snapshots"),
    ("DELETE", "/v1/snapshots/base"),
    ("GET", "/v1/tree"),
    ("POST", "/v1/sql"),
    ("PATCH", "/v1/nodes/{id}"),
    *[("GET", f"/v1/sandboxes/{{id}}/{what}") for what in ("diff", "usage")],
    ("GET", "/v1/snapshots/base/info"),
    ("GET", "/metrics"),
    ("GET", "/v1/ws"),
    ("GET", "/version"),
]
PROCESS_METHODS = ["Start", "Connect", "List", "SendInput", "StreamInput", "CloseStdin", "SendSignal"]
SANDBOX_ROUTES = [
    *[(49983, "POST", f"/process.Process/{method}") for method in PROCESS_METHODS],
    (49983, "GET", "/files?path=/etc/passwd"),
    (49983, "POST", "/files?path=a"),
    (49999, "POST", "/execute"),
    (49999, "POST", "/contexts"),
    (49999, "GET", "/contexts"),
    (49999, "POST", "/contexts/python/restart"),
    (49999, "DELETE", "/contexts/python"),
]


@pytest.mark.parametrize(
    ("routes", "header", "prefix"),
    [(E2B_ROUTES, "X-API-Key", ""), (NATIVE_ROUTES, "Authorization", "Bearer ")],
    ids=["e2b", "native"],
)
def test_control_routes_need_the_key(server, routes, header, prefix):
    sandbox = wire.create(server)
    wrong = ["", server.key[:-1], server.key + "0", server.key.upper(), sandbox["envdAccessToken"]]
    for method, path in routes:
        for headers in [{}, *({header: prefix + key} for key in wrong)]:
            reply = server.request(method, path.format(id=sandbox["sandboxID"]), headers=headers)
            assert reply.status == 401, (method, path, headers)
            assert b"API key" in reply.body
    assert sandbox["sandboxID"] in server.sandbox_ids()


def test_sandbox_routes_need_that_sandboxs_token(server):
    parent = wire.create(server)
    fork = server.request("POST", f"/sandboxes/{parent['sandboxID']}/fork", {}, wire.api_key(server))
    child = fork.json()[0]["sandbox"]
    wrong = [
        {},
        {"X-Access-Token": ""},
        {"X-Access-Token": server.key},
        {
            "X-Access-Token": parent["envdAccessToken"],
            "E2B-Traffic-Access-Token": parent["trafficAccessToken"],
        },
    ]
    for port, method, path in SANDBOX_ROUTES:
        for headers in wrong:
            reply = server.request(method, path, headers=wire.addressed_to(child, port) | headers)
            assert reply.status == 401, (path, headers)
    assert server.request("GET", "/files?path=/etc/passwd", headers=wire.signed_for(child)).status == 200


def test_health_needs_no_secret(server):
    assert server.request("GET", "/health", headers={}).status == 200
    assert server.request("GET", "/healthz", headers={}).json() == {"ok": True}
    assert server.request("GET", "/health", headers=wire.addressed_to(wire.create(server))).status == 204


def test_a_sandboxs_host_name_never_reaches_the_dashboard(server):
    sandbox = wire.create(server)
    host = f"{sandbox['sandboxID']}.sbx.localhost"
    assert server.request("GET", "/", headers={"Host": f"8000-{host}"}).status == 502
    assert server.request("GET", "/health", headers={"Host": f"49983-{host}"}).status == 204


def test_tokens_stay_out_of_listings(server):
    sandbox = wire.create(server)
    seen = server.request("GET", "/v1/tree").body + server.request("GET", "/v1/sandboxes").body
    seen += server.request("GET", "/v2/sandboxes", headers=wire.api_key(server)).body
    assert sandbox["sandboxID"].encode() in seen
    assert sandbox["envdAccessToken"].encode() not in seen


def test_generated_key_is_private_and_lasts(private_server):
    key = private_server.key
    assert stat.S_IMODE((private_server.data_dir / "api-key").stat().st_mode) == 0o600
    assert stat.S_IMODE(private_server.data_dir.stat().st_mode) == 0o700
    private_server.restart()
    assert private_server.request("GET", "/version", headers={"Authorization": f"Bearer {key}"}).status == 200


def test_given_key_is_used_and_not_stored(start_server):
    server = start_server(env={"COPPICE_API_KEY": "e2b_abc123"})
    assert server.request("GET", "/sandboxes", headers={"X-API-Key": "e2b_abc123"}).status == 200
    assert not (server.data_dir / "api-key").exists()
