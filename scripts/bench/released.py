"""The last release, served beside this build as a baseline."""

from collections.abc import Iterator
from contextlib import contextmanager

from bench.measure import BenchError, Trial
from harness import RELEASED_BINARY, Server, scratch_folder


@contextmanager
def serve_like(server: Server, **settings: str) -> Iterator[Server]:
    """With the same settings but for these, and on the same disk."""
    if not RELEASED_BINARY.is_file():
        raise BenchError(f"{RELEASED_BINARY} is missing: run `make bench`, or set COPPICE_RELEASED_BINARY")
    with (
        scratch_folder() as folder,
        Server(folder / "data", env=server.env | settings, binary=RELEASED_BINARY) as released,
    ):
        yield released


def marked(trial: Trial) -> Trial:
    """The same trial, with "released" before the name of each figure."""
    return lambda: {f"released {name}": value for name, value in trial().items()}
