"""`make demo` asks an ordinary user for sudo only to install packages."""

import os
import re
import shutil
import subprocess

import pytest

from support import REPOSITORY

AS_ORDINARY_USER = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] * (os.geteuid() == 0)
DPKG_QUERY = 'for package; do :; done; [ "$package" = "$MISSING" ] || echo installed'


@pytest.fixture
def set_up(scratch):
    """Runs scripts/setup.sh on a host that lacks one package or none, and gives what it asked of sudo."""
    scratch.chmod(0o777)
    stand_ins = {"sudo": 'echo "$*" >>asked', "dpkg-query": DPKG_QUERY, "apt-get": "echo some list"}
    for name, script in stand_ins.items():
        (scratch / name).write_text(f"#!/bin/sh\n{script}\n")
        (scratch / name).chmod(0o755)
    script = shutil.copy(REPOSITORY / "scripts/setup.sh", scratch)

    def run(group, missing=""):
        env = {"PATH": f"{scratch}:/usr/bin:/bin", "MISSING": missing}
        subprocess.run([*AS_ORDINARY_USER, script, group], env=env, cwd=scratch, check=True)
        asked = scratch / "asked"
        return asked.read_text().splitlines() if asked.exists() else []

    return run


@pytest.mark.parametrize(("group", "package"), [("build", "uidmap"), ("python", "python3-venv")])
def test_set_up_asks_for_sudo_only_to_install_what_is_missing(set_up, group, package):
    assert set_up(group) == []
    update, install = set_up(group, missing=package)
    assert update.endswith(" apt-get -qq update")
    assert re.search(f" apt-get .* install --no-install-recommends {package}$", install)


def test_nothing_else_that_the_demo_runs_knows_of_sudo():
    env = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
    command = ["make", "--dry-run", "--always-make", "demo"]
    recipe = subprocess.run(
        command, cwd=REPOSITORY, env=env, capture_output=True, text=True, check=True
    ).stdout
    scripts = {*re.findall(r"scripts/\S+\.(?:sh|py)", recipe), "scripts/harness.py"}
    assert "sudo" not in recipe
    assert "scripts/demo.py" in scripts
    assert {name for name in scripts if "sudo" in (REPOSITORY / name).read_text()} == {"scripts/setup.sh"}
