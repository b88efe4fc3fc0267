"""Runs bash on a pseudo-terminal. Each line of input is JSON: keys to type, and the text to wait for."""

import json
import os
import pty
import select
import sys
import termios

PATIENCE_S = 30

pid, terminal = pty.fork()
if pid == 0:
    os.execvpe("bash", ["bash", "--norc", "-i"], os.environ | {"PS1": "prompt> ", "TERM": "dumb"})
termios.tcsetwinsize(terminal, (31, 113))

screen = ""
for line in sys.stdin:
    keys, awaited = json.loads(line)
    os.write(terminal, keys.encode())
    while awaited not in screen and select.select([terminal], [], [], PATIENCE_S)[0]:
        screen += os.read(terminal, 4096).decode()
    before, found, screen = screen.partition(awaited)
    print(json.dumps(before + found), flush=True)
