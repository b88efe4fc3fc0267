"""A sandbox sees nothing of the host or of its siblings, even as root."""

import os
import socket

from e2b import Sandbox

from forking import Conversation, fork_one, output_of
from support import fork_through_sdk


def test_the_hosts_files_environment_and_descriptors_are_out_of_sight(start_server, scratch):
    secret = scratch / "secret"
    secret.write_text("host only")
    server = start_server(env={"HOST_SECRET": "hunter2"}, prefix=["sh", "-c", f'exec "$@" 9< {secret}', "sh"])
    child = fork_one(Sandbox.create("python"))

    look = "env; cat /proc/[0-9]*/{environ,cmdline,mountinfo}; ls -l /proc/[0-9]*/fd; true"
    seen = output_of(child, look, user="root") + output_of(child, f"ls {secret}; true", user="root")

    assert "E2B_SANDBOX_ID" in seen
    for text in ("hunter2", str(scratch), str(server.data_dir), server.key):
        assert text not in seen
    assert output_of(child, "ls /proc/self/fd") == "0\n1\n2\n3\n"


def test_a_sandbox_has_only_its_own_loopback(server):
    sandbox = Sandbox.create()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        dial = f"exec 3<>/dev/tcp/127.0.0.1/{listener.getsockname()[1]}"
        assert "refused" in output_of(sandbox, f"({dial}) 2>&1 || true")
    assert output_of(sandbox, "tail -n +2 /proc/net/route") == ""


def test_siblings_share_no_files_processes_or_ports(server):
    first, second = fork_through_sdk(Sandbox.create(), 2)
    listen = (
        "import socket; s = socket.create_server(('127.0.0.1', 8000)); print('bound', flush=True); input()"
    )
    for sandbox in (first, second):
        assert Conversation.start(sandbox, f'python3 -c "{listen}"').line() == "bound"
    output_of(first, "touch /tmp/mark /dev/shm/mark; ipcmk -M 4096; sleep 4321 > /dev/null 2>&1 &")

    assert output_of(
        second, "ls /tmp /dev/shm | grep -c mark; ipcs -m | grep -c 4096; pgrep -xc sleep; true"
    ) == ("0\n0\n0\n")


def test_root_inside_is_nobody_outside(server):
    (sandbox,) = server.call("POST", "/v1/sandboxes", {"snapshot_tag": "base", "n": 1})
    assert os.stat(f"/proc/{sandbox['pid']}").st_uid not in (0, os.getuid())


def test_what_cannot_be_captured_cannot_be_created(server):
    attempts = """
import ctypes, errno, os, struct
libc = ctypes.CDLL(None, use_errno=True)
new_mount_namespace = struct.pack("8Q", 0x20000, 0, 0, 0, 17, 0, 0, 0)
for name, *call in [
    ("io_uring", 425, 1, bytes(120)), ("bpf", 321, 0, 0, 0), ("userfaultfd", 323, 1),
    ("keyctl", 250, 0, -3, 1),
    ("setns", 308, os.open("/proc/self/ns/net", 0), 0),
    ("unshare", 272, 0x20000), ("clone3", 435, new_mount_namespace, 64),
    ("mount", 165, b"x", b"/tmp", b"tmpfs", 0, 0), ("mknod", 133, b"/tmp/disk", 0o60600, 0x800),
    ("sethostname", 170, b"x", 1), ("vsock", 41, 40, 1, 0), ("sysctl", 2, b"/proc/sys/kernel/shmmax", 1),
]:
    result = libc.syscall(*call)
    print(name, errno.errorcode[ctypes.get_errno()] if result < 0 else "allowed", flush=True)
"""
    sandbox = Sandbox.create()
    sandbox.files.write("/tmp/attempts.py", attempts)

    results = dict(map(str.split, output_of(sandbox, "python3 /tmp/attempts.py", user="root").splitlines()))

    assert results == {
        **dict.fromkeys(["io_uring", "bpf", "userfaultfd", "keyctl"], "ENOSYS"),
        **dict.fromkeys(["setns", "unshare", "clone3", "mount", "mknod", "sethostname"], "EPERM"),
        "vsock": "EAFNOSUPPORT",
        "sysctl": "EROFS",
    }
