"""The sanitized run is worth something only if a report fails a test."""

import os
import signal

import pytest

from support import ServerError
from wire import is_sanitized

pytestmark = pytest.mark.core


@pytest.mark.slow
def test_a_report_is_raised_even_if_the_server_is_then_killed(private_server):
    if not is_sanitized(private_server):
        pytest.skip("only `make e2e-sanitized` has a server that reports")
    os.kill(private_server.pid, signal.SIGSEGV)
    assert private_server.exits_within(60)
    with pytest.raises(ServerError, match=r"a sanitizer reported:\s.*AddressSanitizer: SEGV"):
        private_server.kill()
