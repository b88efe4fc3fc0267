"""Installs the conda-forge packages of a lock file, whose lines are PATH SHA256, into a folder."""

import asyncio
import os
import sys
from pathlib import Path

from rattler import BuildString, Channel, ChannelConfig, PackageRecord, RepoDataRecord, install


def record(channel_url: str, path: str, sha256: str) -> RepoDataRecord:
    subdir, file_name = path.split("/")
    name, version, build = file_name.removesuffix(".conda").rsplit("-", 2)
    package = PackageRecord(name, version, BuildString(build), 0, subdir, sha256=bytes.fromhex(sha256))
    return RepoDataRecord(package, file_name, channel_url + path, channel_url)


def main(lock: str, folder: str) -> None:
    mirror = os.environ.get("CONDA_CHANNEL_ALIAS")
    channel_url = Channel("conda-forge", ChannelConfig(mirror) if mirror else None).base_url
    records = [record(channel_url, *line.split()) for line in Path(lock).read_text().splitlines()]
    asyncio.run(install(records, folder, cache_dir=Path("/tmp/conda"), show_progress=False))
    # rattler's threads may still hold Python's objects, and crash an orderly exit.
    os._exit(0)


main(*sys.argv[1:])
