"""Pins the newest versions of what the stock images take from PyPI and conda-forge. It needs micromamba."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

STOCK = Path(__file__).parent.parent / "server/image/stock"
NODE = "nodejs=24"
# Those of the images' Debian release.
PYTHON, GLIBC_MINOR = "3.13", 41


def answer_of(*command: str | Path) -> Any:
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def lock_wheels(wanted: Path) -> list[str]:
    platforms = [f"manylinux_2_{minor}" for minor in range(GLIBC_MINOR, 4, -1)] + ["manylinux2014"]
    report = answer_of(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--ignore-installed"),
        *("--report", "-", "--target", "/nonexistent", "--only-binary", ":all:"),
        *(f"--platform={platform}_x86_64" for platform in platforms),
        *("--python-version", PYTHON, "--requirement", wanted),
    )
    return [
        f"{wheel['metadata']['name'].lower()}=={wheel['metadata']['version']} "
        f"--hash=sha256:{wheel['download_info']['archive_info']['hashes']['sha256']}"
        for wheel in report["install"]
    ]


def lock_node() -> list[str]:
    plan = answer_of("micromamba", "create", "--dry-run", "--json", "-yn", "node", "-c", "conda-forge", NODE)
    return [f"{each['subdir']}/{each['fn']} {each['sha256']}" for each in plan["actions"]["LINK"]]


def write(name: str, lines: list[str]) -> None:
    (STOCK / f"{name}.lock").write_text("".join(f"{line}\n" for line in sorted(lines)))


if __name__ == "__main__":
    for wanted in STOCK.glob("*.in"):
        write(wanted.stem, lock_wheels(wanted))
    write("node", lock_node())
