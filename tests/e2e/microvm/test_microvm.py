"""What only the microvm engine promises. These run under `--engine microvm`; see engines.py."""

import fcntl
import json
import os
import re
import shutil
import signal
import struct
import subprocess
import time
import zlib
from contextlib import suppress
from pathlib import Path

import pytest
from e2b_code_interpreter import Sandbox

from bundles import export, send
from command_line import LOCAL
from files.test_diff import changes, child_after, file_diff, shell
from forking import Conversation, fork_one, output_of
from harness import BINARY, CACHE, DAEMON_LOCKS, Server, ServerError, fork_through_sdk, wait_until
from internet import Internet
from island import OTHER_PUBLIC, PUBLIC
from network.test_egress import reached, start_dialler
from small_disk import serve_on_small_disk
from storage import PRODUCT_DEFAULTS, processes_of, stored
from stored_data import run, start_from
from web import fetch, start_web_server

pytestmark = pytest.mark.microvm_only

EXT4_IOC_SHUTDOWN, WITHOUT_FLUSH = 0x8004587D, 2
UNCACHED_SUM = "sync; echo 1 | sudo tee /proc/sys/vm/drop_caches >/dev/null; md5sum big"
# Keeps a count in memory and on the disk, which it reads past the guest's cache.
LEDGER = """
import mmap, os, select, sys
fd, page, count = os.open("ledger", os.O_RDWR | os.O_CREAT | os.O_DIRECT), mmap.mmap(-1, 4096), 0
while True:
    page[:8] = count.to_bytes(8, "little")
    os.pwrite(fd, page, 4096 * (count % 64))
    count += 1
    if count > 64:
        os.preadv(fd, [page], 4096 * (count % 64))
        assert int.from_bytes(page[:8], "little") == count - 64, "the disk is from another instant"
        if select.select([0], [], [], 0)[0]:
            print(sys.stdin.readline().strip(), flush=True)
"""


def monitor_of(server, sandbox):
    return server.call("GET", f"/v1/sandboxes/{sandbox.sandbox_id}")["pid"]


def end_of(server, sandbox):
    query = "SELECT state, end_reason FROM nodes WHERE id = ? AND end_reason IS NOT NULL"
    return wait_until(lambda: server.sql(query, sandbox.sandbox_id), "its end", 60)[0]


def disks_mib(server):
    """What all the machines' disks take on the host."""
    blocks = 0
    for folder in "unsealed", "objects":
        for layer in (server.data_dir / "microvm" / folder).iterdir():
            with suppress(FileNotFoundError):
                blocks += layer.stat().st_blocks
    return blocks / 2048


def borrow_cache(folder):
    """The same files under another ID, which is far quicker than a second image. Returns the setting."""
    (folder / "microvm").symlink_to(CACHE / "microvm")
    for disk in CACHE.glob("images/*/root.ext4"):
        image = folder / "images" / disk.parent.name
        image.mkdir(parents=True)
        (image / "id").write_text("0" * 32)
        (image / disk.name).symlink_to(disk)
    return {"COPPICE_CACHE": str(folder)}


def doctor(*flags, before=":"):
    command = [
        BINARY,
        "doctor",
        "--json",
        "--engine",
        "microvm",
        "--listen",
        "127.0.0.1:0",
        "--cache",
        CACHE,
        *flags,
    ]
    namespace = ["unshare", "--mount", "sh", "-ec", f'{before}; exec "$@"', "sh"] if before != ":" else []
    report = json.loads(subprocess.run([*namespace, *command], env=LOCAL, capture_output=True).stdout)
    return next(check for check in report["checks"] if check["name"] == "monitor")


@pytest.mark.qemu_only
def test_a_guest_has_its_own_kernel_and_emulation_is_announced(server):
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    release, guest_boot_id = output_of(Sandbox.create("base"), f"uname -r; cat {boot_id}").split()
    assert release.endswith("-cloud-amd64")
    assert guest_boot_id != boot_id.read_text().strip()
    assert "slow and no security boundary" in server.log()


def test_a_guest_has_the_processors_that_it_reports(server):
    sandbox = Sandbox.create("base")
    counts = output_of(sandbox, "nproc; grep -c ^processor /proc/cpuinfo").split()
    assert counts == [str(sandbox.get_info().cpu_count)] * 2


def test_an_idle_guest_stops_its_timer_tick(server):
    modes = output_of(Sandbox.create("base"), "grep nohz_mode /proc/timer_list", user="root")
    assert modes.split()[-1] != "0"


def test_siblings_draw_different_numbers_and_know_the_time(server):
    parent = Sandbox.create("python")
    parent.run_code("import os, time")
    snapshot = parent.create_snapshot()
    time.sleep(3)  # by which a clock that was not set would be behind
    drawn = set()
    for _ in range(2):
        before = time.time()
        child = Sandbox.create(snapshot.snapshot_id)
        now, numbers = json.loads(
            child.run_code("print([time.time(), list(os.getrandom(16))])").logs.stdout[0]
        )
        assert before - 1 < now < time.time() + 1
        drawn.add(bytes(numbers))
    assert len(drawn) == 2


def test_a_live_branch_goes_three_deep_and_each_has_its_own_disk(server):
    family = [Sandbox.create("python")]
    family[0].run_code("path = []")
    for depth in range(3):
        family[-1].run_code(f"path.append({depth}); print({depth}, file=open('path', 'a'), flush=True)")
        family.append(fork_one(family[-1]))
    family.append(fork_one(family[0]))
    for sandbox in family:
        sandbox.files.write("path-end", sandbox.sandbox_id)
    for sandbox, depth in zip(family, [1, 2, 3, 3, 1], strict=True):
        assert sandbox.run_code("path").text == str(list(range(depth)))
        files = output_of(
            sandbox,
            "sync; echo 1 >/proc/sys/vm/drop_caches; cat path path-end",
            user="root",
            cwd="/home/user",
        )
        assert files.split() == [*map(str, range(depth)), sandbox.sandbox_id]
    assert re.search(r"paused [\d.]+ ms .* merged in [\d.]+ ms into [\d.]+ MiB on disk", server.log())


def test_a_source_runs_on_after_captures_of_its_files_alone_and_a_later_child_misses_nothing(server):
    source = Sandbox.create("base")
    for name in "ab":
        source.files.write(f"/dev/shm/{name}", name * 100_000)
        Sandbox.delete_snapshot(source.create_snapshot(mode="filesystem").snapshot_id)
    for each in source, fork_one(source):
        assert [each.files.read(f"/dev/shm/{name}") for name in "ab"] == ["a" * 100_000, "b" * 100_000]


def test_a_disk_under_constant_writes_is_of_the_same_instant_as_memory(server):
    sandbox = Sandbox.create("base")
    sandbox.files.write("ledger.py", LEDGER)
    ledger = Conversation.start(sandbox, "exec python3 ledger.py")
    for _ in range(3):
        assert ledger.ask("source") == "source"
        child = fork_one(sandbox)
        sandbox.kill()
        sandbox, ledger = child, ledger.within(child)
    assert ledger.ask("child") == "child"


def test_a_killed_monitor_or_a_panic_ends_only_its_own_sandbox(server):
    parent = Sandbox.create("base")
    killed, panicked = fork_through_sdk(parent, 2)
    os.kill(monitor_of(server, killed), signal.SIGKILL)
    with suppress(Exception):
        panicked.commands.run("echo c >/proc/sysrq-trigger", user="root")
    assert end_of(server, killed) == ("failed", "its monitor was killed by signal 9")
    assert end_of(server, panicked) == ("failed", "its guest's kernel panicked: sysrq triggered crash")
    assert output_of(parent, "echo alive") == "alive\n"


def test_a_monitor_is_confined_and_cannot_write_its_snapshot(server):
    process = Path(f"/proc/{monitor_of(server, Sandbox.create('base'))}")
    status = dict(line.split(":\t") for line in (process / "status").read_text().splitlines())
    assert not {"0", str(os.getuid())} & set(status["Uid"].split())
    assert (int(status["CapEff"], 16), status["NoNewPrivs"], status["Seccomp"]) == (0, "1", "2")
    mounts = [line.split() for line in (process / "mountinfo").read_text().splitlines()]
    writable = [each[4] for each in mounts if "rw" in each[5].split(",") and not each[4].startswith("/dev/")]
    assert sorted(writable) == ["/vm", "/vm/disk"]
    assert "/vm/disk" not in Path(f"/proc/{server.pid}/mountinfo").read_text()
    assert "/ram" in [each[4] for each in mounts]
    assert "eth0" not in (process / "net/dev").read_text()


def test_ports_and_usage(server):
    sandbox = Sandbox.create("base")
    assert fetch(server, start_web_server(sandbox)).status == 200
    assert sandbox.get_metrics()[-1].mem_used > 0


def test_a_diff_sees_unflushed_writes_and_outlasts_the_parent_and_a_pause(server):
    child = child_after(server, "mkdir old; echo one | tee old/in same edited")
    shell(
        server,
        child,
        "mv old new; echo one >same; echo two >edited; rm /etc/issue",
        cwd="/tmp/work",
        user="root",
    )
    assert changes(server, child) == {
        "/etc/issue": "deleted",
        "/tmp/work/edited": "modified",
        **dict.fromkeys(["/tmp/work/new", "/tmp/work/new/in"], "added"),
        **dict.fromkeys(["/tmp/work/old", "/tmp/work/old/in"], "deleted"),
    }
    other_name = output_of(Sandbox.connect(child), "sudo chmod 700 /usr/bin/perl; ls /usr/bin/perl5.*[0-9]")
    server.call("POST", f"/v1/sandboxes/{child}/pause", {})
    assert file_diff(server, child, "edited")["diff"].endswith("\n-one\n+two\n")
    assert server.call("GET", f"/v1/sandboxes/{child}/diff?path={other_name.strip()}")["change"] == "modified"
    server.kill_sandboxes()
    wait_until(lambda: not stored(server, "baselines"), "its baseline to go")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can move between network namespaces")
def test_the_outbound_policy_holds_in_a_child(server, scratch, start_server):
    with Internet(scratch) as internet:
        online = start_server(**internet.server_options())
        source, dialler = start_dialler(network={"deny_out": [OTHER_PUBLIC]})
        hosts = [PUBLIC, OTHER_PUBLIC, "files.test"]
        for each in dialler, dialler.within(fork_one(source)):
            assert reached(each, hosts) == [PUBLIC, "files.test"]
        assert dialler.ask(f"Download({PUBLIC!r}).after(4 << 20)") == "flowing"
        online.stop()


def test_a_pause_survives_a_crash_and_is_refused_if_foreign_or_damaged(private_server):
    server = private_server
    sandbox, damaged = Sandbox.create("python"), Sandbox.create("base")
    sandbox.run_code("kept = 42; open('file', 'w').write('kept')")
    snapshots = server.data_dir / "microvm/snapshots"
    damaged.pause()
    [record] = snapshots.glob("*/record")
    os.truncate(record.with_name("ram"), 1 << 20)
    sandbox.pause()
    Sandbox.create("base")
    monitors = processes_of(server)
    server.kill()
    wait_until(lambda: not any(Path(f"/proc/{pid}/fd/1").exists() for pid in monitors), "its monitors to end")

    def resume(of, on, **body):
        return on.request("POST", f"/v1/sandboxes/{of.sandbox_id}/resume", body)

    with Server(server.data_dir, env={"COPPICE_ENGINE": "process"}) as other:
        assert (
            b"made by the microvm engine, and this server runs the process engine"
            in resume(sandbox, other).body
        )
    server.start()
    assert b"ram is truncated or damaged" in resume(damaged, server).body
    body = re.sub(rb"(qemu|firecracker) on ", lambda ours: ours[0].upper(), record.read_bytes()[:-8])
    record.write_bytes(body + zlib.crc32(body).to_bytes(8, "little"))
    assert re.search(
        rb"made by (QEMU|FIRECRACKER) ON .* this server runs \w+ on ", resume(damaged, server).body
    )
    assert sandbox.connect().run_code("kept").text == "42"
    sandbox.pause()
    assert resume(sandbox, server, memory=False).status == 200
    assert sandbox.connect().files.read("file") == "kept"
    server.kill_sandboxes()
    wait_until(lambda: not stored(server, "sandboxes"), "the machines' folders to go")


def test_memory_is_refused_over_a_root_disk_made_anew_and_files_are_not(server, scratch, start_server):
    own = start_server(env=borrow_cache(scratch))
    sandbox = Sandbox.create("base")
    output_of(sandbox, "echo kept | tee file | sudo tee -a /etc/issue")
    sandbox.pause()
    own.stop()
    shutil.rmtree(own.data_dir / "images")
    for disk in scratch.glob("images/*/root.ext4"):
        original = disk.resolve()
        disk.unlink()
        subprocess.run(["cp", "--sparse=always", original, disk], check=True)
        subprocess.run(["/sbin/tune2fs", "-U", "random", disk], check=True, capture_output=True)

    own.start()
    path = f"/v1/sandboxes/{sandbox.sandbox_id}/resume"
    assert b"its root disk was made anew" in own.request("POST", path).body
    assert own.request("POST", path, {"memory": False}).status == 200
    assert output_of(sandbox.connect(), "tail -qn1 file /etc/issue") == "kept\nkept\n"


@pytest.mark.qemu_only
def test_doctor_names_the_monitor_and_the_accelerator(server):
    found = doctor("--accel", "tcg")
    assert found["status"] == "warning"
    assert found["problem"].startswith("qemu under emulation (tcg), which is slow and no security boundary")
    assert "correct --firecracker" in doctor("--firecracker", "/nowhere")["remedy"]


@pytest.mark.qemu_only
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can hide /dev/kvm")
def test_a_kvm_that_opens_but_cannot_boot_is_not_used(server, scratch):
    broken = "[ ! -e /dev/kvm ] || mount --bind /dev/null /dev/kvm"
    found = doctor(before=broken)
    assert found["status"] == "failed" and "QEMU cannot use KVM" in found["problem"]
    assert "--accel tcg" in found["remedy"]
    insisting = Server(
        scratch / "data",
        env={"COPPICE_ACCEL": ""},
        prefix=["unshare", "--mount", "sh", "-ec", f'{broken}; exec "$@"', "sh"],
    )
    with pytest.raises(ServerError, match=r"the microvm engine cannot start: .*QEMU cannot use KVM"):
        insisting.start()


def test_an_exported_machine_runs_on_in_a_server_with_another_image(server, scratch, start_server):
    source = Sandbox.create("python")
    source.run_code("kept = 42; open('file', 'w').write('kept')")
    tag = server.call("POST", f"/v1/sandboxes/{source.sandbox_id}/branch")["tag"]
    archive = export(server, tag)
    server.call("DELETE", f"/v1/snapshots/{tag}")
    other = start_server(env=borrow_cache(scratch))

    before = set((other.data_dir / "microvm/snapshots").iterdir())
    assert send(other, archive[: 1 << 20]).status == 400
    assert set((other.data_dir / "microvm/snapshots").iterdir()) == before
    assert send(other, archive, "moved").status == 201
    assert len(list(other.data_dir.glob("builds/images/*/root.ext4"))) == 1
    assert Sandbox.create("moved").run_code("kept, open('file').read()").text == "(42, 'kept')"


def test_children_and_branches_share_a_disks_blocks_until_the_last_has_gone(private_server):
    server = private_server
    empty = disks_mib(server)
    parent = Sandbox.create("base")
    original = output_of(parent, f"yes | head -c 32M >big; {UNCACHED_SUM}")
    full = disks_mib(server)
    assert full > empty + 31
    changed, sibling = fork_through_sdk(parent, 2)
    edited = output_of(changed, f"printf x | dd of=big bs=1 seek=5000000 conv=notrunc; {UNCACHED_SUM}")
    branch = changed.create_snapshot(mode="filesystem").snapshot_id
    assert disks_mib(server) < full + 2
    assert (
        server.sql("SELECT stored_bytes FROM nodes WHERE parent_id = ?", changed.sandbox_id)[0][0] < 1 << 20
    )

    grandchild = fork_one(changed)
    parent.kill()
    changed.kill()
    Sandbox.delete_snapshot(branch)
    assert output_of(sibling, UNCACHED_SUM) == original != edited == output_of(grandchild, UNCACHED_SUM)
    server.kill_sandboxes()
    wait_until(lambda: disks_mib(server) <= empty, "the space to return")


@pytest.mark.qemu_only
def test_deleting_files_gives_space_back_even_after_a_capture_or_a_pause(private_server):
    server = private_server
    sandbox = Sandbox.create("base")
    empty = disks_mib(server)
    output_of(sandbox, "yes | head -c 16M >paused")
    sandbox.pause()
    output_of(sandbox.connect(), "yes | head -c 16M >captured")
    Sandbox.delete_snapshot(sandbox.create_snapshot(mode="filesystem").snapshot_id)
    output_of(sandbox, "yes | head -c 16M >new; sync")
    assert disks_mib(server) > empty + 47
    for name, left_mib in ("new", 32), ("captured", 16), ("paused", 0):
        output_of(sandbox, f"rm {name}; sync")
        wait_until(lambda most=empty + left_mib + 2: disks_mib(server) < most, f"the space of {name}")


def cut_power(server):
    """Its data folder loses all that has not reached the device, and is mounted again."""
    daemon = int((server.data_dir / DAEMON_LOCKS["microvm"]).read_text())
    fd = os.open(server.data_dir, os.O_RDONLY)
    fcntl.ioctl(fd, EXT4_IOC_SHUTDOWN, struct.pack("I", WITHOUT_FLUSH))
    os.close(fd)
    server.crash()
    os.kill(daemon, signal.SIGKILL)
    enter, folder = server.command[:4], Path(server.command[-1])
    unmount = [*enter, "umount", folder]
    wait_until(lambda: subprocess.run(unmount, capture_output=True).returncode == 0, "its monitors to end")
    subprocess.run([*enter, "mount", "-o", "loop", folder.with_name("image"), folder], check=True)


def test_what_a_guest_has_synced_survives_a_power_cut_of_the_host():
    with serve_on_small_disk(1024, PRODUCT_DEFAULTS) as server:
        parent = start_from(server, "base")
        run(server, parent, "echo inherited >first")
        child = server.call("POST", f"/v1/sandboxes/{parent}/fork")[0]["id"]
        wait_until(lambda: server.sql("SELECT id FROM nodes WHERE id = ? AND state = 'running'", child))
        subprocess.run(["sync", *filter(Path.is_file, server.data_dir.iterdir())], check=True)
        # The second write is to blocks that the disk has already.
        write = "echo {} | dd of=second conv=notrunc,fsync && echo synced"
        for word in "early", "later":
            assert run(server, child, write.format(word)) == "synced\n"
        (server.data_dir / "unsynced").write_text("lost")
        cut_power(server)
        assert not any(path.read_text() == "lost" for path in server.data_dir.glob("unsynced"))
        server.start()
        recovered = start_from(server, f"recovered-{child}")
        assert run(server, recovered, "cat first second") == "inherited\nlater\n"


def test_a_write_past_the_disk_limit_fails_and_a_disk_from_a_higher_limit_cannot_pass_it(start_server):
    server = start_server()
    larger = Sandbox.create("base").create_snapshot().snapshot_id
    server.stop()
    server.env["COPPICE_DISK_MIB"] = "32"
    server.start()
    empty, sandbox = disks_mib(server), Sandbox.create("base")
    fill = "yes | head -c {}M 2>&1 >filler && sync filler && echo written; true"
    assert "No space left on device" in output_of(sandbox, fill.format(80), user="root")
    output_of(sandbox, "sync")
    assert empty + 16 < disks_mib(server) < empty + 32
    assert output_of(sandbox, fill.format(16), user="root") == "written\n"

    unaware = Sandbox.create(larger)
    assert output_of(unaware, fill.format(16)) == "written\n"
    with suppress(Exception):  # it ends before it has answered
        unaware.commands.run(fill.format(80))
    assert end_of(server, unaware) == ("failed", "out of disk")
    assert output_of(sandbox, "echo alive") == "alive\n"


def test_a_server_starts_with_less_free_than_its_reserve(start_server):
    server = start_server(env={"COPPICE_RESERVE_MIB": str(1 << 30)})
    assert server.request("POST", "/v1/sandboxes", {"snapshot_tag": "base"}).status == 507


def test_a_snapshot_with_a_damaged_layer_is_refused(private_server):
    server = private_server
    sandbox = Sandbox.create("base")
    output_of(sandbox, "yes | head -c 4M >big")
    sandbox.pause()
    layer = max((server.data_dir / "microvm/objects").iterdir(), key=lambda path: path.stat().st_blocks)
    with layer.open("r+b") as file:
        os.pwrite(file.fileno(), b"damage", os.lseek(file.fileno(), 0, os.SEEK_DATA))
    refusal = server.request("POST", f"/v1/sandboxes/{sandbox.sandbox_id}/resume", {})
    assert b"its disk is truncated or damaged" in refusal.body
