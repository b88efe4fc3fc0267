"""A warm interpreter for others to checkpoint. It evaluates each line of its input."""

import os
import sys
from contextlib import suppress
from importlib import import_module

names = {"numpy": import_module("numpy")}
# CRIU wants the leader of a session, and a stand-in for every open pipe. Under runsc it leads one already.
with suppress(PermissionError):
    os.setsid()
os.close(2)

print("ready", flush=True)
for line in sys.stdin:
    print(repr(eval(line, names)), flush=True)
