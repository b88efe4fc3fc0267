"""Pins the newest versions of what the stock images take from PyPI and conda-forge. It needs micromamba."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

STOCK = Path(__file__).parent.parent / "server/image/stock"
CREATE = ("micromamba", "create", "--json", "--yes", "--channel", "conda-forge")
NODE = "nodejs=24"
# Those of the images' Debian release.
PYTHON, GLIBC_MINOR = "3.13", 41


def answer_of(*command: str | Path) -> Any:
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def lock_wheels(python: Path, wanted: Path) -> list[str]:
    platforms = [f"manylinux_2_{minor}" for minor in range(GLIBC_MINOR, 4, -1)] + ["manylinux2014"]
    report = answer_of(
        *(python, "-m", "pip", "install", "--quiet", "--dry-run", "--ignore-installed"),
        *("--report", "-", "--target", "/nonexistent", "--only-binary", ":all:"),
        *(f"--platform={platform}_x86_64" for platform in platforms),
        *("--requirement", wanted),
    )
    return [
        f"{wheel['metadata']['name'].lower()}=={wheel['metadata']['version']} "
        f"--hash=sha256:{wheel['download_info']['archive_info']['hashes']['sha256']}"
        for wheel in report["install"]
    ]


def lock_node() -> list[str]:
    plan = answer_of(*CREATE, "--dry-run", "--name", "node", NODE)
    return [f"{each['subdir']}/{each['fn']} {each['sha256']}" for each in plan["actions"]["LINK"]]


def write(name: str, lines: list[str]) -> None:
    (STOCK / f"{name}.lock").write_text("".join(f"{line}\n" for line in sorted(lines)))


if __name__ == "__main__":
    # pip judges a requirement's conditions by the Python that runs it.
    with tempfile.TemporaryDirectory() as folder:
        answer_of(*CREATE, "--prefix", f"{folder}/env", f"python={PYTHON}", "pip")
        for wanted in STOCK.glob("*.in"):
            write(wanted.stem, lock_wheels(Path(folder, "env/bin/python"), wanted))
    write("node", lock_node())
