"""The fan-out's workload, restored by gVisor and by CRIU where they are installed and work."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from bench import fan_out
from bench.baselines import NEW_NAMESPACES
from bench.measure import BenchError, Row, Trial, expect, interleave, program
from bench.sandboxes import ANSWER, CHILDREN, CODE
from harness import Server

MAX_RUNS = 3
PROBE_RESTORES = 6
START_LIMIT_S = 60
RESTORE_LIMIT_S = 5


@dataclass
class Peer:
    name: str
    platform: str
    image: Path

    def restore_ms(self, count: int) -> float:
        command = ["unshare", *NEW_NAMESPACES, "--mount-proc", "--kill-child", sys.executable, "-I", "-c"]
        command += [program("restores"), self.name, self.platform, str(self.image), program("answerer")]
        limit_s = START_LIMIT_S + RESTORE_LIMIT_S * count
        try:
            done = subprocess.run(
                [*command, str(count), CODE],
                capture_output=True,
                text=True,
                errors="replace",
                timeout=limit_s,
            )
        except subprocess.TimeoutExpired:
            raise BenchError(f"{count} restores did not answer in {limit_s} s") from None
        if done.returncode:
            raise BenchError(_complaint(done.stderr) or f"exit status {done.returncode}")
        report = json.loads(done.stdout)
        expect(report["answers"], [ANSWER] * count, "the answers")
        return float(report["ms"])

    def label(self) -> str:
        printed = subprocess.run([self.name, "--version"], capture_output=True, text=True).stdout
        version = re.search(r"version:? (\S+)", printed, re.IGNORECASE)
        return f"{self.name} {version[1] if version else 'of unknown version'} ({self.platform})"


def _complaint(log: str) -> str:
    """Two errors, since CRIU's first is often one that it survives."""
    lines = log.strip().splitlines()
    return "; ".join([line for line in lines if "error" in line.lower()][:2] or lines[:1])


def _platforms(name: str) -> list[str]:
    """gVisor advises KVM on bare metal only. Old versions lack systrap."""
    if name == "criu":
        return ["PID namespace only"]
    is_bare_metal = "hypervisor" not in Path("/proc/cpuinfo").read_text().split()
    return [*(["kvm"] if is_bare_metal else []), "systrap", "ptrace"]


def probe(name: str, image: Path) -> Peer:
    """The peer on whichever platform restores soonest. The error says why there is none."""
    if not shutil.which(name):
        raise BenchError("it is not on the PATH")
    if os.geteuid() != 0:
        raise BenchError("it needs root")
    working, failure = [], None
    for platform in _platforms(name):
        peer = Peer(name, platform, image)
        try:
            working.append((peer.restore_ms(PROBE_RESTORES), peer))
        except BenchError as error:
            failure = error
    if not working:
        raise BenchError(f"it does not work here: {failure}")
    return min(working, key=lambda trial: trial[0])[1]


def run(server: Server, runs: int) -> list[Row]:
    trials = fan_out.Trials(server)
    peers: dict[str, Peer] = {}
    for name in "runsc", "criu":
        try:
            peer = probe(name, trials.image)
            peers[peer.label()] = peer
        except BenchError as error:
            print(f"peers: {name} is left out, as {error}", file=sys.stderr)
    if not peers:
        return []

    def restores(label: str) -> dict[str, float]:
        try:
            return {label: peers[label].restore_ms(CHILDREN)} if label in peers else {}
        except BenchError as error:
            print(f"peers: {peers.pop(label).name} is left out, as it failed: {error}", file=sys.stderr)
            return {}

    order: list[Trial] = [trials.floor, trials.from_template, *(partial(restores, label) for label in peers)]
    samples = interleave(order, min(runs, MAX_RUNS))

    def times(name: str, baseline: str) -> str:
        return f"{median(samples[name]) / median(samples[baseline]):.1f}x"

    return [
        Row(f"Floor: {CHILDREN} bare os.fork() calls", samples["floor"], "ms"),
        Row(
            f"{CHILDREN} children of a template",
            samples["template"],
            "ms",
            f"{times('template', 'floor')} floor",
        ),
        *(
            Row(
                f"{CHILDREN} restores by {label}",
                samples[label],
                "ms",
                f"{times(label, 'floor')} floor, {times(label, 'template')} Coppice",
            )
            for label in peers
        ),
    ]
