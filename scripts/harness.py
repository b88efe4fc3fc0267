"""Runs a real server, for the tests, the demo and the benchmarks."""

import fcntl
import http.client
import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

REPOSITORY = Path(__file__).resolve().parent.parent
BINARY = Path(os.environ.get("COPPICE_BINARY", REPOSITORY / "build/coppice")).resolve()
RELEASED_BINARY = Path(
    os.environ.get("COPPICE_RELEASED_BINARY", REPOSITORY / "build/released/coppice")
).resolve()
CACHE_HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("COPPICE_CACHE") or CACHE_HOME / "coppice")
DEFAULT_SETTINGS = {
    "COPPICE_CACHE": str(CACHE),
    "COPPICE_EGRESS": "off",
    # Quicker than the product's defaults, which an empty value brings back.
    "COPPICE_ON_STOP": "end",
    "COPPICE_RECOVERY_HOURS": "0",
}
# One image for all that needs more than the stock one, since each set of packages takes minutes to build.
TOOL_PACKAGES = (
    "default-jdk-headless,gdb,golang-go,libopenblas0-pthread,postgresql,redis-server,rsync,sqlite3,strace"
)
BROWSER_PACKAGES = "busybox-static,chromium,crun,firefox-esr,nginx,podman,python3-websocket,xauth,xvfb"

# The command prefix that lets an ordinary user act on files owned by sandboxes.
AS_ROOT = [] if os.geteuid() == 0 else ["unshare", "--map-root-user", "--map-auto"]

DAEMON_LOCKS = {"process": "engine/files.lock", "microvm": "microvm/machines.lock"}

START_LIMIT_S = 1800  # the first start builds the image
STOP_LIMIT_S = 60
REQUEST_LIMIT_S = 120
SDK_FORK_LIMIT = 20
SANITIZER_REPORT = re.compile(r"^(==\d+==\s*ERROR: \w+Sanitizer|\S+:\d+:\d+: runtime error: )", re.MULTILINE)

T = TypeVar("T")


class ServerError(Exception):
    pass


def wait_until(condition: Callable[[], T | None], what: str = "the condition", timeout_s: float = 30) -> T:
    """Polls until the condition gives something true, and returns that."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s for {what}")
        time.sleep(0.02)
    return value


def e2b_variables(url: str, key: str) -> dict[str, str]:
    """All five: the SDKs point any URL left unset at E2B's cloud."""
    return {
        "E2B_API_URL": url,
        "E2B_SANDBOX_URL": url,
        "E2B_VOLUME_API_URL": url,
        "E2B_DOMAIN": f"sbx.localhost:{url.rpartition(':')[2]}",
        "E2B_API_KEY": key,
    }


def prefetch(*arguments: str) -> None:
    subprocess.run([BINARY, "prefetch", "--cache", CACHE, *arguments], check=True)


def is_locked(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def end_sandboxes_without_server(data_dir: Path) -> None:
    """They last as long as their engine's daemon, whose lock has its PID."""

    def have_ended() -> bool:
        locks = [lock for name in DAEMON_LOCKS.values() if is_locked(lock := data_dir / name)]
        for lock in locks:
            with suppress(ProcessLookupError, IndexError):
                os.kill(int(lock.read_text().split()[0]), signal.SIGTERM)
        return not locks

    wait_until(have_ended, "the sandboxes to end")


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


class Server:
    """One `coppice serve` process. Its log goes to a file beside the data folder, unless show_log is set."""

    def __init__(
        self,
        data_dir: Path,
        *,
        listen: str = "127.0.0.1:0",
        env: Mapping[str, str] | None = None,
        prefix: Sequence[str] = (),
        binary: Path = BINARY,
        show_log: bool = False,
    ) -> None:
        self.data_dir = data_dir
        self.binary = binary
        self.listen = listen
        self.env = dict(env or {})
        self.command = [*prefix, str(binary), "serve", "--data", str(data_dir)]
        self.log_path = None if show_log else data_dir.with_name(f"{data_dir.name}.log")
        self.process: subprocess.Popen[bytes] | None = None
        self.url = ""
        self.key = ""
        self.checked_log_length = 0

    def __enter__(self) -> "Server":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int:
        assert self.process, "the server is not running"
        return self.process.pid

    @property
    def address(self) -> str:
        """HOST:PORT"""
        return self.url.removeprefix("http://")

    @property
    def port(self) -> int:
        return int(self.address.rpartition(":")[2])

    @property
    def dashboard_url(self) -> str:
        return f"{self.url}/#key={self.key}"

    @property
    def e2b_env(self) -> dict[str, str]:
        return e2b_variables(self.url, self.key)

    def log(self) -> str:
        return self.log_path.read_text(errors="replace") if self.log_path and self.log_path.exists() else ""

    def check_log(self) -> None:
        """Raises, once, if a sanitizer has reported on the server or on a process that it started."""
        log = self.log()
        report = SANITIZER_REPORT.search(log, self.checked_log_length)
        self.checked_log_length = len(log)
        if report:
            raise ServerError(f"a sanitizer reported:\n{log[report.start() :]}")

    def start(self) -> None:
        self.launch()
        self.wait_until_ready()

    def launch(self) -> None:
        """A later launch uses the same port."""
        (self.data_dir / "url").unlink(missing_ok=True)
        env = {name: value for name, value in os.environ.items() if not name.startswith("COPPICE_")}
        with open(self.log_path or os.devnull, "ab") as log:
            output = log if self.log_path else None
            self.process = subprocess.Popen(
                [*self.command, "--listen", self.address or self.listen],
                env=env | DEFAULT_SETTINGS | self.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def wait_until_ready(self) -> None:
        try:
            wait_until(self._is_ready, "the server to be ready", START_LIMIT_S)
        except BaseException:
            self.kill()
            raise
        self.key = self.env.get("COPPICE_API_KEY") or (self.data_dir / "api-key").read_text().strip()

    def _is_ready(self) -> bool:
        assert self.process
        if self.process.poll() is not None:
            raise ServerError(f"the server exited with status {self.process.returncode}\n{self.log()}")
        try:
            self.url = (self.data_dir / "url").read_text().strip()
            return bool(self.url) and self.request("GET", "/health").status == 200
        except (FileNotFoundError, ConnectionError):
            return False

    def stop(self) -> None:
        """Sends SIGTERM and insists on a clean exit."""
        if not self.process:
            self.kill()
            return
        try:
            self.process.terminate()
            status = self.process.wait(STOP_LIMIT_S)
        finally:
            self.kill()
        if status != 0:
            raise ServerError(f"the server exited with status {status}\n{self.log()}")

    def exits_within(self, timeout_s: float) -> bool:
        assert self.process
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout_s)
        return self.process.returncode is not None

    def crash(self) -> None:
        """Kills the server alone, so its sandboxes run on."""
        if self.process:
            self.process.kill()
            self.process.wait()
        self.process = None
        self.check_log()

    def kill(self) -> None:
        """Kills the server and ends its sandboxes, whose files are left to be recovered."""
        try:
            self.crash()
        finally:
            if not self._has_other_server():
                end_sandboxes_without_server(self.data_dir)

    def _has_other_server(self) -> bool:
        """A child that a killed server was starting has its lock for a moment longer."""
        with suppress(TimeoutError):
            return not wait_until(lambda: not is_locked(self.data_dir / "lock"), timeout_s=1)
        return True

    def reload(self) -> None:
        """Has it restart in place."""
        assert self.process
        url = self.data_dir / "url"
        url.unlink()
        self.process.send_signal(signal.SIGUSR2)
        self.wait_until_ready()

    def restart(self) -> None:
        self.stop()
        self.start()

    def request(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> Reply:
        """Sends bytes as they are and any other body as JSON. Given headers replace the key's."""
        payload = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        if headers is None:
            headers = {"Authorization": f"Bearer {self.key}"}
        with closing(http.client.HTTPConnection(self.address, timeout=REQUEST_LIMIT_S)) as connection:
            connection.request(method, path, payload, {"Content-Type": "application/json", **headers})
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def call(self, method: str, path: str, body: object = None) -> Any:
        """A request that must succeed. Returns its JSON, if it has any."""
        reply = self.request(method, path, body)
        if reply.status >= 300:
            raise ServerError(f"{method} {path}: {reply.status} {reply.body.decode(errors='replace')}")
        return reply.json() if reply.body else None

    def metric(self, name: str) -> float:
        """One sample of /metrics, by its name and labels."""
        lines = self.request("GET", "/metrics").body.decode().splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(f"{name} "))

    def sandbox_ids(self) -> set[str]:
        return {sandbox["id"] for sandbox in self.call("GET", "/v1/sandboxes")}

    def kill_sandboxes(self, keep: set[str] | None = None) -> None:
        for sandbox_id in self.sandbox_ids() - (keep or set()):
            reply = self.request("DELETE", f"/v1/sandboxes/{sandbox_id}")
            if reply.status >= 300 and reply.status != 404:
                raise ServerError(f"delete {sandbox_id}: {reply.status} {reply.body!r}")

    def sql(self, query: str, *parameters: object) -> list[tuple[Any, ...]]:
        """Reads the lineage database."""
        uri = f"{(self.data_dir / 'lineage.db').resolve().as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, uri=True)) as database:
            return database.execute(query, parameters).fetchall()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder that may come to hold files of sandboxes. /tmp is often in memory, so not there."""
    folder = Path(tempfile.mkdtemp(prefix="coppice-", dir=os.environ.get("TMPDIR", "/var/tmp")))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        if folder.exists():
            subprocess.run([*AS_ROOT, "rm", "-rf", "--one-file-system", folder], check=True)


def fork_through_sdk(sandbox: Any, count: int, timeout_s: int | None = None) -> list[Any]:
    """The SDKs refuse more than SDK_FORK_LIMIT children a call, and return failures instead of raising."""
    children: list[Any] = []
    while len(children) < count:
        for child in sandbox.fork(timeout=timeout_s, count=min(SDK_FORK_LIMIT, count - len(children))):
            if isinstance(child, Exception):
                raise child
            children.append(child)
    return children
