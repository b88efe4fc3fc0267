"""coppice doctor, on hosts that are made to lack things inside a private mount namespace."""

import json
import os
import shutil
import socket
import subprocess

import pytest

from command_line import LOCAL, coppice
from support import BINARY
from templates.test_image import HIDE_BOOTSTRAPPERS
from wildcard import resolver

AS_NOBODY = "setpriv --reuid 65534 --regid 65534 --clear-groups"
ONLY_HOSTS_FILE = "echo hosts: files >nss; mount --bind nss /etc/nsswitch.conf"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change what another user sees")


@pytest.fixture
def diagnose(scratch):
    """Runs set-up commands, then the doctor under a prefix. Gives each check that is not ok."""
    scratch.chmod(0o777)
    binary = shutil.copy(BINARY, scratch)
    (scratch / "ranges").write_text("nobody:200000:65536\n")
    ranges = "mount --bind ranges /etc/subuid; mount --bind ranges /etc/subgid"

    def run(set_up=":", prefix="", flags=""):
        doctor = f"{binary} doctor --json --listen 127.0.0.1:0 --data data --cache cache {flags}"
        command = ["unshare", "--mount", "sh", "-ec", f"{ranges}; {set_up}; exec {prefix} {doctor}"]
        result = subprocess.run(command, env=LOCAL | resolver(), cwd=scratch, capture_output=True, text=True)
        assert result.stdout, result.stderr
        report = json.loads(result.stdout)
        found = {check["name"]: check for check in report["checks"] if check["status"] != "ok"}
        assert result.returncode == (not report["ok"]) == any(c["status"] == "failed" for c in found.values())
        assert all(c["problem"] and (c["remedy"] or c["status"] == "skipped") for c in found.values()), found
        assert not (scratch / "data").exists()
        return {name: " ".join(map(str, check.values())) for name, check in found.items()}

    return run


def test_a_host_that_serves_passes(server):
    run = coppice("doctor", "--data", server.data_dir, "--listen", server.address, **resolver())
    assert (run.returncode, run.stdout.splitlines()[-1]) == (0, "This host can serve."), run.stdout
    assert "ok       names" in run.stdout


def test_every_problem_is_shown_with_its_remedy(tmp_path):
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        address = f"127.0.0.1:{occupant.getsockname()[1]}"
        flags = "--listen", address, "--data", tmp_path / "file/data"
        run = coppice("doctor", *flags, COPPICE_API_KEY="a b", **resolver())
    lines = run.stdout.splitlines()
    failed = {line.split()[1]: lines[i + 1] for i, line in enumerate(lines) if line.startswith("failed")}
    assert (run.returncode, set(failed)) == (1, {"data-folder:", "key:", "address:"})
    assert all(remedy.lstrip().startswith("remedy: ") for remedy in failed.values())


@needs_root
@pytest.mark.parametrize(
    ("set_up", "prefix", "flags", "check", "words"),
    [
        (":", "", "--domain sbx.example", "names", "add a DNS record for *.sbx.example"),
        (ONLY_HOSTS_FILE, "env -u LD_PRELOAD", "", "names", "install libnss-myhostname"),
        (":", "", "--tls-cert ranges --tls-key ranges", "certificate", "correct --tls-cert"),
        (":", "setarch --uname-2.6", "", "kernel", "upgrade to 5.19"),
        ("mount -t tmpfs none /proc/sys/kernel", "", "", "capture", "CONFIG_CHECKPOINT_RESTORE"),
        ("mount --bind /dev/null /etc/subgid", AS_NOBODY, "", "subordinate-ids", "usermod --add-subuids"),
        ("mount --bind /dev/null /usr/bin/newuidmap", AS_NOBODY, "", "uidmap", "install the uidmap package"),
        (":", "setpriv --bounding-set -sys_admin", "", "namespaces", "--privileged"),
        (HIDE_BOOTSTRAPPERS, "", "", "image", "apt-get install mmdebstrap"),
        ("mkdir -m 755 cache", AS_NOBODY, "", "cache-folder", "change its owner"),
        (
            "mkdir a b c; mount -t overlay -o lowerdir=/etc,upperdir=a,workdir=b none c",
            "",
            "--data c/d",
            "data-folder",
            "ext4",
        ),
        ("mkdir cache; mount -t tmpfs -o size=1m none cache", "", "", "disk-space", "warning"),
        ("ulimit -n 1024", "", "", "descriptors", "LimitNOFILE"),
        ("mount --bind /dev/null /usr/lib/*/libwebsockets-evlib_uv.so", "", "", "libwebsockets", "evlib-uv"),
    ],
)
def test_a_missing_prerequisite_is_named(diagnose, set_up, prefix, flags, check, words):
    assert words in diagnose(set_up, prefix, flags)[check]


@needs_root
def test_ubuntus_restriction_is_named_only_when_it_bites(diagnose):
    """The setting is a stand-in. The refusal comes from a chroot, in which no user namespace can be made."""
    setting = (
        "mount -t tmpfs none /proc/sys/kernel; echo 1 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns"
    )
    assert not {"apparmor", "privilege", "namespaces"} & set(diagnose(setting, AS_NOBODY))

    confine = "mkdir -p root; mount --rbind / root"
    confined = f'chroot root env -C "$PWD" {AS_NOBODY}'
    found = diagnose(f"{setting}; {confine}", confined)
    assert "sysctl kernel.apparmor_restrict_unprivileged_userns=0" in found["apparmor"]
    assert "skipped" in found["namespaces"]

    found = diagnose(confine, confined)
    assert "apparmor" not in found
    assert "user.max_user_namespaces" in found["privilege"]


@needs_root
@pytest.mark.skipif(not os.path.exists("/proc/sys/vm/memfd_noexec"), reason="the setting came with Linux 6.3")
def test_a_ban_on_programs_in_memory_is_named(diagnose):
    """The setting belongs to a PID namespace."""
    banned = """unshare --pid --fork --mount-proc sh -c 'echo 2 >/proc/sys/vm/memfd_noexec; exec "$@"' sh"""
    assert "set vm.memfd_noexec to 1" in diagnose(prefix=banned)["memory-programs"]
