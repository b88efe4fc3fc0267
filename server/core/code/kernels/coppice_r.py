"""Starts and interrupts the R kernel, which is kernel.R."""

import os
import signal
from contextlib import suppress

from coppice_driver import Driver


class Kernel(Driver):
    language = "R"
    command = ("Rscript",)

    def interrupt_child(self) -> None:
        assert self.child
        with suppress(OSError):
            os.killpg(self.child.pid, signal.SIGINT)
