"""The Python kernel with IPython's semantics, which sends results in all the formats that they have."""

import asyncio
import codecs
import json
import math
import os
import selectors
import signal
import subprocess
import sys
import warnings
from base64 import b64encode
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import wraps
from io import BytesIO
from types import ModuleType
from typing import Any
from uuid import UUID

import coppice_python
import IPython
from coppice_charts import describe_figure
from coppice_python import describe, printable
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.formatters import BaseFormatter
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display
from traitlets.config import Config

MAX_FORMATS_BYTES = 8 * 1024 * 1024
MAX_TABLE_CELLS = 500_000
HIDDEN_FRAMES = ("<coppice>", os.path.dirname(IPython.__file__))
FORMAT_NAMES = {
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/javascript": "javascript",
    "application/json": "json",
    "coppice/data": "data",
    "coppice/chart": "chart",
}
TOO_LARGE = "too large"


def as_text(value: Any) -> str:
    return b64encode(value).decode() if isinstance(value, bytes) else str(value)


def refuse(value: Any) -> str:
    raise TypeError(type(value))


def from_numpy(value: Any) -> Any:
    # Finer times would come out as numbers.
    return (value.astype("datetime64[us]") if value.dtype.kind == "M" else value).tolist()


def plain_key(key: Any, other: Callable[[Any], str]) -> str:
    name = plain(key, other)
    return (
        name if isinstance(name, str) else other(key) if isinstance(name, list | dict) else json.dumps(name)
    )


def plain(value: Any, other: Callable[[Any], str] = as_text) -> Any:
    """What strict JSON can hold of a value. A missing number is null, and `other` takes unknown objects."""
    if isinstance(value, Enum):
        return plain(value.value, other)
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {plain_key(key, other): plain(item, other) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item, other) for item in value]
    if type(value).__name__ in ("NaTType", "NAType"):
        return None
    if isinstance(value, UUID):
        return str(value)
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: plain(getattr(value, field.name), other) for field in fields(value)}
    is_numpy = type(value).__module__ == "numpy" and hasattr(value, "tolist")
    if is_numpy and value.size <= MAX_TABLE_CELLS and type(native := from_numpy(value)) is not type(value):
        return plain(native, other)
    return value.isoformat() if hasattr(type(value), "isoformat") else other(value)


def encode_formats(bundle: dict[str, Any]) -> str:
    """The members of a JSON object. Formats that do not fit are left out, and named in `extra`."""
    encoded, omitted = {}, []
    for kind, content in bundle.items():
        if content is TOO_LARGE:
            omitted.append(kind)
        elif kind != "text/plain":
            with suppress(RecursionError):  # A list that contains itself has only its text.
                encoded[kind] = json.dumps(plain(content), separators=(",", ":"))
    while sum(map(len, encoded.values())) > MAX_FORMATS_BYTES:
        omitted.append(max(encoded, key=lambda kind: len(encoded[kind])))
        del encoded[omitted[-1]]
    if omitted:
        encoded["coppice/omitted"] = json.dumps([FORMAT_NAMES.get(kind, kind) for kind in omitted])
    members = [f'"{FORMAT_NAMES[kind]}":{text}' for kind, text in encoded.items() if kind in FORMAT_NAMES]
    extra = [f"{json.dumps(kind)}:{text}" for kind, text in encoded.items() if kind not in FORMAT_NAMES]
    if extra:
        members.append(f'"extra":{{{",".join(extra)}}}')
    return ",".join(members)


def table_columns(frame: Any) -> Any:
    if frame.size > MAX_TABLE_CELLS:
        return TOO_LARGE
    return {name: column.tolist() for name, column in frame.items()}


def native_json(value: Any) -> Any:
    """A list or a dictionary is its own JSON form, if JSON can hold all that is in it."""
    with suppress(TypeError, RecursionError):
        return plain(value, refuse)
    return None


def show_saved_images(module: ModuleType) -> None:
    """As on E2B, a Pillow image that is saved under a name is also a result."""
    save = module.Image.save

    @wraps(save)
    def save_and_show(image: Any, fp: Any, *arguments: Any, **options: Any) -> None:
        save(image, fp, *arguments, **options)
        if isinstance(fp, str):
            with suppress(OSError), BytesIO() as png:  # PNG lacks some modes.
                save(image.copy(), png, "PNG")
                display({"image/png": png.getvalue(), "text/plain": repr(image)}, raw=True)

    module.Image.save = save_and_show


class StructureFormatter(BaseFormatter):
    """Gives data rather than text, for one class. Unlike `for_type`, it outlasts `%matplotlib`."""

    def __init__(self, module: str, name: str, convert: Callable[[Any], Any]) -> None:
        super().__init__()
        self.module, self.name, self.convert = module, name, convert

    def __call__(self, value: Any) -> Any:
        kind = getattr(sys.modules.get(self.module), self.name, ())
        return self.convert(value) if isinstance(value, kind) else None


class MainResult(DisplayHook):
    def write_output_prompt(self) -> None:
        """There is no prompt."""

    def write_format_data(self, format_dict: dict[str, Any], md_dict: Any = None) -> None:
        self.shell.kernel.show(format_dict, main=True)

    def finish_displayhook(self) -> None:
        self._is_active = False


class Displays(DisplayPublisher):
    def publish(self, data: dict[str, Any], *_arguments: Any, **_options: Any) -> None:
        self.shell.kernel.show(data, main=False)

    def clear_output(self, wait: bool = False) -> None:
        """What has been sent cannot be taken back."""


def relay_output(process: "subprocess.Popen[bytes]") -> None:
    """Passes it through sys.stdout and sys.stderr, where it stays in order with print and can be captured."""
    with selectors.PollSelector() as pipes:
        for pipe, stream in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
            assert pipe
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            pipes.register(pipe, selectors.EVENT_READ, (decoder, stream))
        while pipes.get_map():
            has_exited = process.poll() is not None  # Something in the background may hold the pipes.
            for key, _ in pipes.select(0 if has_exited else 0.1):
                chunk = os.read(key.fd, 1024 * 1024)
                decoder, stream = key.data
                stream.write(decoder.decode(chunk, final=not chunk))
                stream.flush()
                if not chunk:
                    pipes.unregister(key.fd)
            if has_exited:
                return


class Shell(InteractiveShell):
    kernel: "Kernel"

    def showtraceback(self, exc_tuple: Any = None, *_arguments: Any, **_options: Any) -> None:
        self.kernel.error = (exc_tuple or sys.exc_info())[1]
        sys.last_type, sys.last_value, sys.last_traceback = exc_tuple or sys.exc_info()

    def showsyntaxerror(self, *_arguments: Any, **_options: Any) -> None:
        self.showtraceback()

    showindentationerror = showsyntaxerror

    def enable_gui(self, gui: str | None = None) -> None:
        """Figures are only ever inline."""

    def ask_exit(self) -> None:
        raise SystemExit

    def system(self, cmd: str) -> None:
        command = ["bash", "-c", self.var_expand(cmd, depth=1)]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdout=pipe, stderr=pipe, start_new_session=True) as process:
            try:
                relay_output(process)
                self.user_ns["_exit_code"] = process.wait()
            except BaseException:
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise


class Kernel(coppice_python.Kernel):
    def __init__(self) -> None:
        super().__init__()
        self.error: BaseException | None = None
        self.main_text: str | None = None
        self.loop: asyncio.AbstractEventLoop | None = None
        os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
        warnings.filterwarnings("ignore", "To exit: use")
        self.imports.hooks["PIL.Image"] = show_saved_images

        self.shell = Shell.instance(
            user_module=self.module,
            config=Config({"HistoryManager": {"enabled": False}}),
            displayhook_class=MainResult,
            display_pub_class=Displays,
            colors="NoColor",
        )
        self.shell.kernel = self
        self.shell.loop_runner = self.run_coroutine
        self.shell.set_hook("show_in_pager", lambda _, data, **__: print(data_text(data)))
        formatters = self.shell.display_formatter.formatters
        formatters["coppice/data"] = StructureFormatter("pandas", "DataFrame", table_columns)
        formatters["coppice/chart"] = StructureFormatter("matplotlib.figure", "Figure", describe_figure)
        for container in (dict, list):
            formatters["application/json"].for_type(container, native_json)

    def show(self, bundle: dict[str, Any], main: bool) -> None:
        if self.forked:
            return
        message: dict[str, Any] = {"type": "result", "main": main, "formats": encode_formats(bundle)}
        if "text/plain" in bundle:
            message["text"] = printable(str(bundle["text/plain"]), whole=True)
        if main:
            self.main_text = message.get("text")
        self.flush()
        self.send(message)

    def run_coroutine(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """One loop serves all cells, so that a later one can await what an earlier one started."""
        if not self.loop or self.loop.is_closed():
            self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        task = self.loop.create_task(coroutine)
        try:
            return self.loop.run_until_complete(task)
        finally:
            if task.cancel():  # It was interrupted, and must not wake up during another cell.
                self.loop.run_until_complete(asyncio.wait([task]))

    def evaluate(self, source: str) -> dict[str, str]:
        self.error = self.main_text = None
        self.shell.execution_count = self.count
        outcome = self.shell.run_cell(source, store_history=True)
        error = outcome.error_before_exec or outcome.error_in_exec or self.error
        if error is not None and self.forked:
            raise error
        if error is not None:
            return describe(error, HIDDEN_FRAMES)
        return {} if self.main_text is None else {"result": self.main_text}

    def settle(self) -> None:
        self.shell.reset()
        super().settle()


def data_text(data: str | dict[str, str]) -> str:
    return data if isinstance(data, str) else data["text/plain"]
