"""GET /metrics, as Prometheus's own parser reads it."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lineage.test_lineage import create, post
from support import REPOSITORY


def test_metrics_count_what_happened(private_server):
    server = private_server
    source = create(server)
    children = post(server, source, "fork", n=3)
    post(server, source, "branch")
    post(server, source, "exec", args=["echo", "hello"])
    post(server, source, "exec", args=["false"])
    post(server, children[0]["id"], "pause")
    server.call("DELETE", f"/v1/sandboxes/{children[1]['id']}")

    reply = server.request("GET", "/metrics")
    assert reply.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    families = list(text_string_to_metric_families(reply.body.decode()))
    values = {
        (each.name, *each.labels.values()): each.value for family in families for each in family.samples
    }
    expected = {
        ("coppice_ready",): 1,
        ("coppice_sandboxes", "running"): 2,
        ("coppice_sandboxes", "paused"): 1,
        ("coppice_snapshots",): 5,
        ("coppice_sandboxes_started_total",): 4,
        ("coppice_sandbox_start_failures_total",): 0,
        ("coppice_commands_started_total",): 2,
        ("coppice_commands_failed_total",): 1,
        ("coppice_output_bytes_total",): 6,
        ("coppice_fork_duration_seconds_count",): 4,
        ("coppice_pause_duration_seconds_bucket", "+Inf"): 2,
        ("forkd_sandboxes_active",): 2,
        ("forkd_snapshots_total",): 5,
        ("forkd_build_info", server.call("GET", "/version")["version"]): 1,
    }
    assert {key: values.get(key) for key in expected} == expected

    forks = [ms / 1000 for (ms,) in server.sql("SELECT fork_ms FROM nodes WHERE kind = 'sandbox'")]
    assert values["coppice_fork_duration_seconds_sum",] == pytest.approx(sum(forks))
    buckets = {
        float(key[1]): count for key, count in values.items() if "fork_duration_seconds_bucket" in key[0]
    }
    assert buckets == {bound: sum(round(each, 6) <= bound for each in forks) for bound in buckets}

    manual = (REPOSITORY / "docs/api.md").read_text()
    for family in families:
        assert family.documentation and family.type != "unknown"
        assert f"`{family.name}" in manual
