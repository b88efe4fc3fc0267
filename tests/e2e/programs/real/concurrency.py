"""Threads, an asyncio server with its clients and subprocesses, and a pool of processes, all at once."""

import asyncio
import hashlib
import multiprocessing
import random
from concurrent.futures import ThreadPoolExecutor

from rounds import keep_working

shared_total = multiprocessing.Value("q", 0)


def digest(seed):
    return hashlib.sha256(random.Random(seed).randbytes(50_000)).digest()


def count_and_digest(seed):
    with shared_total.get_lock():
        shared_total.value += 1
    return digest(seed)


def use_threads(number):
    seeds = range(number, number + 8)
    assert list(executor.map(digest, seeds)) == [digest(seed) for seed in seeds]


def use_processes(number):
    seeds = range(number, number + 8)
    assert pool.map(count_and_digest, seeds, 1) == [digest(seed) for seed in seeds]
    assert shared_total.value == 8 * (number + 1)


async def echo(reader, writer):
    while data := await reader.read(4096):
        writer.write(data)
        await writer.drain()


async def connect():
    server = await asyncio.start_server(echo, "127.0.0.1", 8000)
    return server, [await asyncio.open_connection("127.0.0.1", 8000) for _ in range(3)]


async def exchange(reader, writer, data):
    writer.write(data)
    await asyncio.sleep(0.001)
    assert await reader.readexactly(len(data)) == data


async def pipe_through_cat(data):
    cat = await asyncio.create_subprocess_exec("cat", stdin=-1, stdout=-1)
    assert await cat.communicate(data) == (data, None) and cat.returncode == 0


async def use_asyncio(number):
    data = random.Random(number).randbytes(100_000)
    await asyncio.gather(pipe_through_cat(data), *(exchange(*ends, data) for ends in connections))


with multiprocessing.Pool(2) as pool, ThreadPoolExecutor(3) as executor:
    loop = asyncio.new_event_loop()
    server, connections = loop.run_until_complete(connect())
    keep_working(use_threads, use_processes, lambda number: loop.run_until_complete(use_asyncio(number)))
    pool.close()
    pool.join()
print("passed", flush=True)
