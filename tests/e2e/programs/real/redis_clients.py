"""Redis with four clients: counting, rewriting its log, inside MULTI, and blocked on a list."""

import socket
import subprocess
import time

from rounds import keep_working


class Client:
    def __init__(self):
        self.stream = socket.create_connection(("127.0.0.1", 6379)).makefile("rw", newline="\r\n")

    def send(self, command):
        print(command, file=self.stream, flush=True)

    def reply(self):
        line = self.stream.readline().strip()
        if line[0] == "*":
            return [self.reply() for _ in range(int(line[1:]))]
        if line[0] == "$":
            return self.stream.readline().strip()
        return int(line[1:]) if line[0] == ":" else line

    def ask(self, command):
        self.send(command)
        return self.reply()


def start_redis():
    redis = subprocess.Popen(["redis-server", "--appendonly", "yes", "--logfile", "redis.log"])
    while subprocess.run(["redis-cli", "ping"], capture_output=True).stdout != b"PONG\n":
        assert redis.poll() is None
        time.sleep(0.01)
    return redis


def stop(redis):
    redis.terminate()
    assert redis.wait() == 0


def count(number):
    assert counter.ask(f"RPUSH numbers {number}") == number + 1


def rewrite_log(_):
    assert rewriter.ask("BGREWRITEAOF").startswith(
        ("+", "-ERR Background append only file rewriting already")
    )
    time.sleep(0.02)


redis = start_redis()
counter, rewriter, transaction, waiter = (Client() for _ in range(4))
assert [transaction.ask("MULTI"), transaction.ask("RPUSH mail hello")] == ["+OK", "+QUEUED"]
waiter.send("BLPOP mail 0")

rounds, _ = keep_working(count, rewrite_log)
assert transaction.ask("EXEC") == [1]
assert waiter.reply() == ["mail", "hello"]
stop(redis)

redis = start_redis()
assert Client().ask("LRANGE numbers 0 -1") == [str(number) for number in range(rounds)]
stop(redis)
print("passed", flush=True)
