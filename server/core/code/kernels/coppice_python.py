"""The plain Python kernel: an ordinary process, which learns of a fork by its sandbox's new ID.

Every kernel speaks lines of JSON with the server on descriptor 3. A branch or an interrupt may cut a
line short, so each begins with a newline, and both sides skip what they cannot parse.

    request  {id, code, env?, sandbox_env?, settle?}
    answers  {id, type: "start", count}
             {id, type: "stdout" | "stderr", data}    any number; base64
             {id, type: "result", main, text?, formats?}    any number; see struct code_result
             {id, type: "end", result? | name, value, traceback}

SIGINT interrupts a run. "settle" asks for the count to start again.
Every page that a request writes to is copied in each child, so the path of a request stays short.
"""

from __future__ import annotations

import ast
import gc
import io
import json
import linecache
import os
import signal
import sys
import traceback
from binascii import b2a_base64
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from json.encoder import encode_basestring
from threading import RLock
from types import CodeType, FrameType, ModuleType
from typing import Any

CONTROL_FD = 3
MAX_TEXT_BYTES = 16 * 1024 * 1024
CUT_CHARACTERS = 1_000_000
OUTPUT_CHUNK_BYTES = 48 * 1024
CO_COROUTINE = 0x80
TWISTER_KEY_BYTES = 624 * 4
SMALL_BLOCK_SIZES = range(48, 513, 16)
MAX_PLUGS_OF_A_SIZE = 10_000
UNBROKEN_BYTES = 8192
REHEARSALS = 24
SEEDING_FUNCTIONS = {
    "random": ("seed", "setstate"),
    "numpy.random": ("seed", "set_state", "set_bit_generator"),
}


def fits(text: str) -> bool:
    return (
        len(text) <= MAX_TEXT_BYTES
        and len(json.dumps(text, ensure_ascii=False).encode("utf-8", "backslashreplace")) <= MAX_TEXT_BYTES
    )


def printable(text: str, whole: bool = False) -> str:
    """Cuts text to the limit and escapes what a C string of UTF-8 cannot hold."""
    if len(text) > CUT_CHARACTERS and not (whole and fits(text)):
        text = f"{text[:CUT_CHARACTERS]}... [cut from {len(text)} characters]"
    return text.encode("utf-8", "backslashreplace").decode().replace("\0", "\\x00")


def compile_cell(source: str, filename: str) -> list[CodeType]:
    """Returns code to run in order, of which the last gives the cell's value."""
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        # A lone expression needs no syntax tree.
        return [compile(source, filename, "eval", flags, dont_inherit=True)]
    except SyntaxError:
        pass
    tree = compile(source, filename, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True)
    last = []
    if tree.body and isinstance(tree.body[-1], ast.Expr):
        expression = ast.Expression(tree.body.pop().value)
        last = [compile(expression, filename, "eval", flags, dont_inherit=True)]
    return [compile(tree, filename, "exec", flags, dont_inherit=True), *last]


def describe(error: BaseException, hidden: tuple[str, ...] = ("<coppice>",)) -> dict[str, str]:
    try:
        value = str(error)
    except BaseException:
        value = "<str() failed>"
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(hidden)]
    return {
        "name": printable(type(error).__name__),
        "value": printable(value, whole=True),
        "traceback": printable("".join(report.format())),
    }


class Stream(io.RawIOBase):
    """Lies under sys.stdout or sys.stderr, and keeps their output in order with the answers."""

    def __init__(self, kernel: Kernel, kind: str, fd: int) -> None:
        self.kernel = kernel
        self.kind = kind
        self.fd = fd
        self.name = f"<{kind}>"

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.fd

    def close(self) -> None:
        """Stays open, since later runs need it."""

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        if self.kernel.forked:
            write_all(self.fd, view)
            return len(view)
        for start in range(0, len(view), OUTPUT_CHUNK_BYTES):
            chunk = b2a_base64(view[start : start + OUTPUT_CHUNK_BYTES], newline=False)
            self.kernel.send({"type": self.kind, "data": chunk.decode()})
        return len(view)


raw_decode = json.JSONDecoder().raw_decode


def parse(line: bytes) -> Any:
    """Like json.loads, less the pages that its search for blanks would touch."""
    text = line.decode("utf-8", "surrogateescape")
    request, end = raw_decode(text)
    if text[end:] != "\n":
        raise ValueError("the line is not one whole value")
    return request


def write_all(fd: int, data: bytes | memoryview) -> None:
    while data:
        data = data[os.write(fd, data) :]


def python_seeder(module: ModuleType) -> Callable[[], None]:
    generator = module._inst
    seed_in_c = super(module.Random, generator).seed

    def reseed() -> None:
        seed_in_c(int.from_bytes(os.urandom(16), "little"))
        generator.gauss_next = None

    return reseed


def numpy_seeder(module: ModuleType) -> Callable[[], None]:
    """Overwrites the twister's key in place: `seed` would touch a hundred more pages in each child."""
    seed: Callable[[], None] = module.seed
    if not hasattr(module, "get_bit_generator") or type(module.get_bit_generator()) is not module.MT19937:
        return seed
    import ctypes  # numpy has loaded it.

    get_bits, set_bits = module.get_bit_generator, module.set_bit_generator
    twister = get_bits()
    key = memoryview((ctypes.c_char * TWISTER_KEY_BYTES).from_address(twister.ctypes.state_address)).cast("B")

    def reseed() -> None:
        if get_bits() is twister:
            key[:] = os.urandom(TWISTER_KEY_BYTES)
            set_bits(twister)  # Forgets a normal deviate that was drawn ahead.
        else:
            seed()

    return reseed


class ImportHooks:
    """Calls a function with a module once that is imported, without importing anything itself."""

    def __init__(self) -> None:
        self.hooks: dict[str, Callable[[ModuleType], None]] = {}

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for name in self.hooks.keys() & sys.modules.keys():
            self.hooks[name](sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in self.hooks else None
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                self.hooks[name](module)

        loader.exec_module = execute_and_call
        return spec


class Generators:
    """Reseeds the global random generators in a child, except those that the code has seeded."""

    def __init__(self) -> None:
        self.seeders: dict[str, Callable[[], None]] = {}
        self.seeded: set[str] = set()

    def watch(self, module: ModuleType) -> None:
        if module.__name__ == "random" and hasattr(module, "_inst"):
            self.seeders["random"] = python_seeder(module)
        elif hasattr(module, "RandomState"):
            self.seeders["numpy.random"] = numpy_seeder(module)
        else:
            return  # The code's own module of that name.
        for name in SEEDING_FUNCTIONS[module.__name__]:
            if hasattr(module, name):
                setattr(module, name, self.noting_calls(module, name))

    def noting_calls(self, module: ModuleType, name: str) -> Callable[..., Any]:
        original = getattr(module, name)

        def noted(*arguments: Any, **keywords: Any) -> Any:
            result = original(*arguments, **keywords)
            given = arguments[0] if arguments else keywords.get("a", keywords.get("seed"))
            if name == "seed" and given is None:
                self.seeded.discard(module.__name__)
            else:
                self.seeded.add(module.__name__)
            return result

        # Under its public name, by which pickle finds it.
        noted.__module__, noted.__name__, noted.__qualname__ = module.__name__, name, name
        noted.__doc__ = original.__doc__
        return noted

    def reseed(self) -> None:
        for name, seed in list(self.seeders.items()):
            if name not in self.seeded:
                seed()


def fill_holes() -> list[bytes]:
    """Takes the allocator's scattered free blocks, so that the next objects of each size share a page."""
    plugs: list[bytes] = []
    for size in SMALL_BLOCK_SIZES:
        in_a_row = previous = 0
        for _ in range(MAX_PLUGS_OF_A_SIZE):
            plugs.append(plug := bytes(size - sys.getsizeof(b"")))
            in_a_row = in_a_row + 1 if id(plug) == previous + size else 0
            previous = id(plug)
            if in_a_row * size >= UNBROKEN_BYTES:
                break
    return plugs


class Kernel:
    def __init__(self) -> None:
        self.module = ModuleType("__main__")
        self.send_lock = RLock()
        self.request_id = ""
        self.count = 0
        self.interruptible = False
        self.forked = False
        self.sandbox_env: dict[str, str] = {}
        self.generators = Generators()
        self.imports = ImportHooks()
        self.imports.hooks.update(dict.fromkeys(SEEDING_FUNCTIONS, self.generators.watch))
        self.plugs: list[bytes] = []
        self.streams = [
            io.TextIOWrapper(Stream(self, kind, fd), "utf-8", "backslashreplace", line_buffering=True)
            for kind, fd in (("stdout", 1), ("stderr", 2))
        ]

    def send(self, message: dict[str, Any]) -> None:
        """Its values are texts, integers and booleans. json.dumps would touch many more pages."""
        line = f'\n{{"id":{encode_basestring(self.request_id)}'
        for key, value in message.items():
            line += f',"{key}":{encode_basestring(value) if isinstance(value, str) else f"{value}".lower()}'
        data = f"{line}}}\n".encode()
        with self.send_lock:
            write_all(CONTROL_FD, data)

    def on_interrupt(self, _number: int, _frame: FrameType | None) -> None:
        if self.interruptible:
            raise KeyboardInterrupt

    def on_fork(self) -> None:
        """A process that the code forks must leave the control socket to its parent."""
        self.forked = True

    def flush(self) -> None:
        for stream in (*self.streams, sys.__stdout__, sys.__stderr__):
            try:
                if stream is not None:
                    stream.flush()
            except (OSError, ValueError):
                continue  # The code closed or detached it.

    def update_env(self, sandbox_env: dict[str, str]) -> None:
        """Applies what differs in this sandbox, and so keeps what the code itself has changed."""
        for key, value in sandbox_env.items():
            if self.sandbox_env.get(key) != value:
                os.environ[key] = value
        if sandbox_env["E2B_SANDBOX_ID"] != self.sandbox_env.get("E2B_SANDBOX_ID"):
            self.generators.reseed()
        self.sandbox_env = sandbox_env

    def evaluate(self, source: str) -> dict[str, str]:
        filename = f"<cell {self.count}>"
        linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
        value = None
        for code in compile_cell(source, filename):
            value = eval(code, self.module.__dict__)
            if code.co_flags & CO_COROUTINE:
                import asyncio  # Large, and seldom needed.

                value = asyncio.run(value)
        return {} if value is None else {"result": printable(repr(value), whole=True)}

    def run(self, request: dict[str, Any]) -> dict[str, str]:
        env = request.get("env", {})
        outer_env = {key: os.environ.get(key) for key in env}
        try:
            try:
                self.interruptible = True
                self.send({"type": "start", "count": self.count})
                if env:
                    os.environ.update(env)
                return self.evaluate(request["code"])
            finally:
                self.interruptible = False
        except BaseException as error:
            self.interruptible = False
            if self.forked:
                self.flush()
                raise
            return describe(error)
        finally:
            for key, value in outer_env.items():
                if value is None:
                    os.environ.pop(key, None)
                else:
                    os.environ[key] = value

    def settle(self) -> None:
        self.count = 0
        linecache.clearcache()
        # Python rewrites code during its first runs, so a child's first steps should not be those.
        own = self.sandbox_env
        for _ in range(REHEARSALS):
            self.update_env(own | {"E2B_SANDBOX_ID": ""})
            self.update_env(own)
        # A collection writes to every object that it visits, which would unshare their pages.
        gc.collect()
        self.plugs = fill_holes()
        gc.freeze()

    def answer(self, request: dict[str, Any]) -> None:
        self.request_id = request["id"]
        self.count += 1
        if "sandbox_env" in request:
            self.update_env(request["sandbox_env"])
        outcome = self.run(request)
        self.flush()
        if self.forked:
            os._exit(0)
        if "settle" in request:
            self.settle()
        self.send({"type": "end", **outcome})

    def serve(self, prelude: str) -> None:
        os.set_inheritable(CONTROL_FD, False)
        os.register_at_fork(after_in_child=self.on_fork)
        signal.signal(signal.SIGINT, self.on_interrupt)
        sys.modules["__main__"] = self.module
        sys.path.insert(0, "")
        sys.argv = [""]
        self.imports.install()
        # The code may have broken those packages, and needs an interpreter to mend them.
        with suppress(Exception):
            exec(prelude, self.module.__dict__)
        sys.stdout, sys.stderr = self.streams

        with open(CONTROL_FD, "rb", closefd=False) as requests:
            for line in requests:
                if line == b"\n":
                    continue
                try:
                    request = parse(line)
                except ValueError:
                    continue
                self.answer(request)
