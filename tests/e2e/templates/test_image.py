"""The root image: what a sandbox finds in it, and how its cache survives mishaps."""

import fcntl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from e2b import Sandbox, ServiceBusyException

from api.test_deadlines import SkippingServer
from harness import AS_ROOT, CACHE
from stored_data import image_of
from support import Server, ServerError, point_sdks_at, wait_until

HIDE_BOOTSTRAPPERS = "for tool in $(which mmdebstrap debootstrap); do mount --bind /dev/null $tool; done"


@pytest.fixture(scope="module")
def sandbox(server):
    created = Sandbox.create("base")
    yield created
    created.kill()


def output_of(sandbox, command):
    result = sandbox.commands.run(command)
    assert result.stderr == ""
    return result.stdout.strip()


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ('echo "$(id -un) $(id -u) $HOME"', "user 1000 /home/user"),
        ("stat -c %a ~", "755"),
        ("sudo id -u", "0"),
        ("git init -q -b main repo && git -C repo branch --show-current", "main"),
        ("curl -s file:///etc/hostname", "coppice"),
        ("node -p '6 * 7'", "42"),
        ("python -c 'import numpy; print(numpy.arange(5).sum())'", "10"),
        ("pip --version | cut -d' ' -f1", "pip"),
        ("ps -o pid= -p 1", "1"),
        ("grep -m1 -c CERTIFICATE /etc/ssl/certs/ca-certificates.crt", "1"),
        ("stat -c %h /usr/bin/perl", "2"),
        ("head -c 3 /dev/zero | od -An -tx1", "00 00 00"),
        ("head -c 9 /dev/urandom | tee /dev/null | wc -c", "9"),
        ("cat <(echo through /dev/fd)", "through /dev/fd"),
        ("stat -c %a /dev/shm /tmp | xargs", "1777 1777"),
        ("find / -xdev \\( -nouser -o -nogroup \\) 2>/dev/null | wc -l", "0"),
    ],
)
def test_the_usual_tools_work(sandbox, command, expected):
    assert output_of(sandbox, command) == expected


def test_python_imports_numpy_without_compiling(sandbox):
    log = output_of(sandbox, "python3 -v -c 'import numpy' 2>&1")
    loaded = [line for line in log.splitlines() if line.startswith("# code object from")]
    assert len(loaded) > 50
    assert [line for line in loaded if not line.endswith(".pyc'")] == []


def test_a_sandbox_can_read_its_own_id(sandbox):
    [child] = sandbox.fork()
    for each in sandbox, child:
        assert output_of(each, "cat /run/coppice/sandbox-id") == each.sandbox_id


def test_nothing_of_the_host_is_in_the_image(sandbox):
    assert output_of(sandbox, "hostname; cat /etc/hostname").split() == ["coppice", "coppice"]
    assert output_of(sandbox, "grep nameserver /etc/resolv.conf") == "nameserver 192.0.0.1"  # the gateway
    assert output_of(sandbox, "ls /etc | grep machine-id || true") == ""
    names = {name for line in output_of(sandbox, "cat /etc/hosts").splitlines() for name in line.split()[1:]}
    assert names == {"coppice", "localhost", "ip6-localhost", "ip6-loopback"}
    assert output_of(sandbox, "sudo find /var/log /etc/apt/auth.conf.d -type f") == ""
    assert (
        output_of(sandbox, "grep -rilE 'proxy|netrc|://[^/]*@' /etc/apt/*.list /etc/apt/apt.conf.d || true")
        == ""
    )


@pytest.fixture
def cache(scratch):
    return scratch / "cache"


@pytest.fixture
def launch(scratch, cache):
    """Launches servers on a cache of their own, without waiting for them."""
    servers = []

    def launch_one(**options):
        servers.append(Server(scratch / f"data{len(servers)}", env={"COPPICE_CACHE": str(cache)}, **options))
        servers[-1].launch()
        return servers[-1]

    yield launch_one
    for each in servers:
        each.kill()


@pytest.fixture
def tarball(server):
    """The stock one of this build. The cache may also hold the last release's."""
    return CACHE / "tarballs" / f"{image_of(server).name.partition('-')[0]}.tar"


def seed(cache, tarball):
    (cache / "tarballs").mkdir(parents=True, exist_ok=True)
    (cache / "tarballs" / tarball.name).symlink_to(tarball)


def processes_working_in(folder):
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            if link.readlink().is_relative_to(folder):
                found.append(link.parent.name)
    return found


def wait_for_mmdebstrap(builder, cache):
    wait_until(lambda: "apt-get update" in builder.log(), "mmdebstrap's progress in the log")
    assert processes_working_in(cache)


def test_stopping_during_the_build_leaves_nothing(launch, cache):
    builder = launch()
    wait_for_mmdebstrap(builder, cache)
    builder.stop()
    assert processes_working_in(cache) == []
    assert [path.name for path in cache.iterdir()] == ["lock"]


def test_a_killed_build_is_cleared_away_and_two_servers_share_the_next(launch, cache, tarball):
    builder = launch()
    wait_for_mmdebstrap(builder, cache)
    builder.kill()
    wait_until(lambda: not processes_working_in(cache), "mmdebstrap to end with the server")
    assert sorted(path.name for path in cache.iterdir()) == ["lock", "work"]

    seed(cache, tarball)
    rivals = [launch(), launch()]
    for rival in rivals:
        rival.wait_until_ready()
        rival.stop()
    assert sorted("unpacking" in rival.log() for rival in rivals) == [False, True]
    assert sorted(path.name for path in cache.iterdir()) == ["images", "lock", "tarballs"]


def test_a_truncated_tarball_is_named_and_gives_no_image(launch, cache, tarball):
    damaged = cache / "tarballs" / tarball.name
    damaged.parent.mkdir(parents=True)
    with tarball.open("rb") as whole:
        damaged.write_bytes(whole.read(5_000_001))
    with pytest.raises(ServerError, match=f"unpack {damaged}: .*[Tt]runcated"):
        launch().wait_until_ready()
    assert not (cache / "images").exists()


@pytest.mark.parametrize(
    ("hide", "remedy"),
    [
        ("mount -t tmpfs none /etc/ssl/certs", "no certificates"),
        (HIDE_BOOTSTRAPPERS, "apt-get install mmdebstrap"),
    ],
)
def test_a_host_that_cannot_build_is_told_the_remedy(launch, hide, remedy):
    if AS_ROOT:
        pytest.skip("hiding the host's files from the server takes root")
    prefix = ["unshare", "--mount", "sh", "-c", f'{hide} && exec "$@"', "sh"]
    with pytest.raises(ServerError, match=f"build the image: .*{remedy}"):
        launch(prefix=prefix).wait_until_ready()


def test_a_client_is_told_when_its_template_is_still_being_built(scratch, cache, tarball, monkeypatch):
    seed(cache, tarball)
    with SkippingServer(scratch, COPPICE_CACHE=str(cache)) as server, (cache / "lock").open() as lock:
        point_sdks_at(server, monkeypatch)
        fcntl.flock(lock, fcntl.LOCK_EX)
        with ThreadPoolExecutor() as pool:
            for _ in range(2):
                asking = pool.submit(Sandbox.create, "desktop", retries=0)
                wait_until(lambda asking=asking: server.leap(10) or asking.done(), "the answer")
                with pytest.raises(
                    ServiceBusyException, match=r"desktop is being built.*waiting for another build"
                ):
                    asking.result()
        assert server.log().count("waiting for another build") == 1
        assert output_of(Sandbox.create("base"), "echo served") == "served"
    assert len(list((cache / "images").iterdir())) == 1
