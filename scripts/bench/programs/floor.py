"""Times COUNT bare forks that each evaluate CODE. As sandboxes do, they live on until all have answered."""

import json
import os
import sys
import time
from importlib import import_module

count, code = int(sys.argv[1]), sys.argv[2]
names = {"numpy": import_module("numpy")}
answers_read, answers_write = os.pipe()
release_read, release_write = os.pipe()

started = time.perf_counter()
for _ in range(count):
    if os.fork() == 0:
        try:
            os.write(answers_write, f"{eval(code, names)!r}\n".encode())
        finally:
            os.close(answers_write)
            os.close(release_write)
            os.read(release_read, 1)
            os._exit(0)
os.close(answers_write)
with open(answers_read) as pipe:
    answers = [pipe.readline().strip() for _ in range(count)]
elapsed = time.perf_counter() - started

os.close(release_write)
for _ in range(count):
    os.wait()
print(json.dumps({"ms": elapsed * 1000, "answers": answers}))
