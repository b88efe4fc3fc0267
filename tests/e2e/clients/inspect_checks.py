"""Runs Inspect's self-check over the plainest use of E2B's SDK, and prints each outcome as JSON."""

import asyncio
import json
import shlex

from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    FileNotFoundException,
    InvalidArgumentException,
    TimeoutException,
)
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
)
from inspect_ai.util._sandbox import self_check

STDIN_CHUNK_BYTES = 1 << 20
NOT_EXECUTABLE = 126


class Environment(SandboxEnvironment):
    def __init__(self, sandbox):
        super().__init__()
        self.sandbox = sandbox

    async def exec(self, cmd, input=None, cwd=None, env=None, user=None, timeout=None, **_):
        commands = self.sandbox.commands
        options = {"cwd": cwd, "envs": env, "user": user, "timeout": timeout, "stdin": input is not None}
        try:
            handle = await commands.run(shlex.join(cmd), background=True, **options)
        except AuthenticationException as error:
            return ExecResult(False, 1, "", str(error))
        if input is not None:
            for start in range(0, len(input), STDIN_CHUNK_BYTES):
                await commands.send_stdin(handle.pid, input[start : start + STDIN_CHUNK_BYTES])
            await commands.close_stdin(handle.pid)
        try:
            result = await handle.wait()
        except CommandExitException as failed:
            result = failed
        except TimeoutException as error:
            await handle.kill()
            raise TimeoutError from error
        if result.exit_code == NOT_EXECUTABLE:
            raise PermissionError(result.stderr)
        return ExecResult(result.exit_code == 0, result.exit_code, result.stdout, result.stderr)

    async def write_file(self, file, contents, user=None):
        try:
            await self.sandbox.files.write(file, contents, user=user)
        except InvalidArgumentException as error:
            raise IsADirectoryError(str(error)) from error

    async def read_file(self, file, text=True, user=None):
        try:
            contents = bytes(await self.sandbox.files.read(file, format="bytes", user=user))
        except FileNotFoundException as error:
            raise FileNotFoundError(file) from error
        except InvalidArgumentException as error:
            raise IsADirectoryError(str(error)) from error
        if len(contents) > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return contents.decode() if text else contents

    @classmethod
    async def sample_cleanup(cls, *_):
        """Each check kills its own sandbox."""


async def outcome_of(check):
    async with await AsyncSandbox.create("base") as sandbox:
        try:
            await check(Environment(sandbox))
        except Exception as error:
            return f"{type(error).__name__}: {error}"[:300]
    return "passed"


async def main():
    outcomes = await asyncio.gather(*(outcome_of(getattr(self_check, name)) for name in self_check.__all__))
    print(json.dumps(dict(zip(self_check.__all__, outcomes, strict=True))))


asyncio.run(main())
