"""`make install` and `make deb`. Nothing is installed on this host: all goes into the tests' folders."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from command_line import COMMANDS, LOCAL, Client, coppice
from harness import AS_ROOT, BINARY, REPOSITORY, scratch_folder, wait_until

UNIT = "lib/systemd/system/coppice.service"


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def make(*arguments):
    """With the program under test, as it is."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
    run("make", "-C", REPOSITORY, f"BUILD={BINARY.parent}", "--old-file", BINARY, *arguments, env=env)


def flags_of(command):
    return set(re.findall(r"^ .{5}(--[\w-]+)", coppice(command, "--help").stdout, re.MULTILINE))


@pytest.fixture(scope="module")
def package():
    make("deb")
    return BINARY.parent / "coppice.deb"


@pytest.fixture(scope="module")
def unpacked(package):
    with scratch_folder() as folder:
        run("dpkg-deb", "--raw-extract", package, folder / "root")
        yield folder / "root"


def brought_by(depends):
    """The installed packages that these lead to."""
    found, waiting = set(), [depends]
    while waiting:
        names = set(re.findall(r"(?:^|[,|\n] *)([a-z0-9][\w.+-]+)", waiting.pop())) - found
        found |= names
        if names:
            query = ["dpkg-query", "--show", "--showformat=${Depends}\n${Pre-Depends}\n", *names]
            waiting.append(subprocess.run(query, capture_output=True, text=True).stdout)
    return found


def test_the_package_runs_the_demo_without_the_checkout_and_depends_on_all_that_it_loads(
    package, unpacked, start_server
):
    program = unpacked / "usr/bin/coppice"
    hide = f'mount -t tmpfs none {shlex.quote(str(REPOSITORY))} && cd / && exec "$@"'
    away = [*AS_ROOT, "unshare", "--mount", "sh", "-c", hide, "sh"]
    server = start_server(binary=program, prefix=away if os.geteuid() == 0 else ())

    story = run(*away, program, "demo", "--step-ms", "0", env=Client(server).env)
    wait_until(lambda: server.sql("SELECT 1 FROM nodes WHERE metadata ->> 'demo' = 'solved'"), story)
    assert b"<html" in server.request("GET", "/").body

    depends = run("dpkg-deb", "--field", package, "Depends")
    assert "satisfy" not in run("dpkg-checkbuilddeps", "-I", "-d", depends.strip(), "/dev/null")
    brought = brought_by(depends)
    libraries = set(re.findall(r"/\S+\.so\S*$", Path(f"/proc/{server.pid}/maps").read_text(), re.MULTILINE))
    assert any("evlib_uv" in library for library in libraries), "the plugin, which no linker knows of"
    listing = run(
        "dpkg-query", "--search", *(f"*/{Path(library).name}" for library in libraries), "bin/mmdebstrap"
    )
    owners = {}
    for line in listing.splitlines():
        owners.setdefault(Path(line).name, set()).update(re.findall(r"(?:^|, )([\w.+-]+)", line))
    assert [name for name, packages in owners.items() if not packages & brought] == []


def test_the_package_is_roots_and_its_settings_are_the_servers(package, unpacked):
    listing = [line.split() for line in run("dpkg-deb", "--contents", package).splitlines()]
    assert {(mode, owner) for mode, owner, *_ in listing} == {
        (mode, "root/root") for mode in ("drwxr-xr-x", "-rwxr-xr-x", "-rw-r--r--", "lrwxrwxrwx")
    }
    assert (unpacked / "DEBIAN/conffiles").read_text() == "/etc/default/coppice\n"
    settings = (unpacked / "etc/default/coppice").read_text() + (unpacked / "usr" / UNIT).read_text()
    assert "ExecStart=/usr/bin/coppice serve\n" in settings
    known = coppice("serve", "--help").stdout
    assert [name for name in re.findall(r"COPPICE_\w+", settings) if f"[{name}]" not in known] == []


def test_make_install_gives_a_unit_that_systemd_accepts_and_a_page_with_every_flag(tmp_path):
    make("install", f"PREFIX={tmp_path}/prefix")
    make("install", f"DESTDIR={tmp_path}/staged", "PREFIX=/opt")
    assert "ExecStart=/opt/bin/coppice serve\n" in (tmp_path / "staged/opt" / UNIT).read_text()
    env = LOCAL | {"MANPATH": f"{tmp_path}/prefix/share/man", "MANWIDTH": "200", "LC_ALL": "C.UTF-8"}
    unit = tmp_path / "prefix" / UNIT
    if (
        int(run("systemd-analyze", "--version", env=env).split()[1]) < 254
    ):  # it would say that it ignores the key
        unit.write_text(re.sub("^DelegateSubgroup=.*", "", unit.read_text(), count=1, flags=re.MULTILINE))
    assert run("systemd-analyze", "verify", "--recursive-errors=no", unit, env=env) == ""

    page = run("man", "--warnings", "coppice", env=env)
    assert "warning" not in page
    sections = dict(re.findall(r"^   coppice (\w+)(.*?)Example", page, re.MULTILINE | re.DOTALL))
    assert list(sections) == COMMANDS
    for command, text in sections.items():
        assert set(re.findall(r"^ {7}(?:-\w, )?(--[\w-]+)", text, re.MULTILINE)) == flags_of(command)
    assert "coppice run python python3 -c 'print(6 * 7)'" in page


def test_bash_completes_commands_flags_values_and_ids(server, unpacked):
    client = Client(server)

    def offered(line):
        script = 'set -u; . "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _coppice; echo "${COMPREPLY[@]}"'
        completion = unpacked / "usr/share/bash-completion/completions/coppice"
        return set(run("bash", "-c", script, completion, BINARY, *line.split(" "), env=client.env).split())

    assert offered("") == {*COMMANDS, "--help", "--version"}
    for command in COMMANDS:
        assert offered(f"{command} --") == flags_of(command)
    assert offered("serve --engine ") == {"process", "microvm"}
    assert offered("snapshot ") == {"export", "import"}
    assert offered("template ") == {"build", "ls", "rm"}
    assert offered("snapshot export pyt") == offered("fork -n 3 pyt") == {"python"}
    sandbox = client("run", "base")
    assert offered(f"kill other {sandbox[:9]}") == {sandbox}
    assert offered("snapshot import ") == offered("$(false) ") == offered("fork -n ") == set()
