"""`true` as the SDKs run it, from the request to its exit event, against the same shell without Coppice."""

import http.client
import json
import statistics
import struct
import subprocess
import time
from contextlib import closing

from bench.baselines import find_image, python_in
from bench.measure import Row, at_most, expect, interleave, program
from harness import Server

COMMANDS = 200
MAX_TIMES_DIRECT = 2
ARGV = ["/bin/bash", "-l", "-c", "true"]


def run(server: Server, runs: int) -> list[Row]:
    image = find_image(server)
    sandbox = server.request(
        "POST", "/v2/sandboxes", {"templateID": "base"}, {"X-API-Key": server.key}
    ).json()
    headers = {
        "E2b-Sandbox-Id": sandbox["sandboxID"],
        "X-Access-Token": sandbox["envdAccessToken"],
        "Content-Type": "application/connect+json",
    }
    message = json.dumps({"process": {"cmd": ARGV[0], "args": ARGV[1:]}, "stdin": False}).encode()
    body = struct.pack(">BI", 0, len(message)) + message

    def direct() -> dict[str, float]:
        command = [*python_in(image, []), program("spawner"), str(COMMANDS), *ARGV]
        return {"direct": float(subprocess.check_output(command))}

    def over_http() -> dict[str, float]:
        times = []
        with closing(http.client.HTTPConnection(server.address)) as connection:
            for _ in range(COMMANDS):
                started = time.perf_counter()
                connection.request("POST", "/process.Process/Start", body, headers)
                events = connection.getresponse().read()
                times.append((time.perf_counter() - started) * 1000)
                expect(b'"status":"exit status 0"' in events, True, f"a clean exit in {events!r}")
        return {"http": statistics.median(times)}

    samples = interleave([direct, over_http], runs)
    ratio = at_most(MAX_TIMES_DIRECT, samples["http"], samples["direct"], "direct")
    return [
        Row("bash -lc true, directly", samples["direct"], "ms"),
        Row("true over HTTP, to its exit event", samples["http"], "ms", *ratio),
    ]
