"""Keeps jobs at work in rounds that check themselves, and speaks a scenario's lines."""

import os
import sys
import threading
import time
import traceback
from itertools import count


def keep_working(*jobs):
    """Repeats each job(round) on a thread, from before "ready" until some rounds after a line comes in.

    Returns the number of rounds that each job did.
    """
    done = [0] * len(jobs)
    stopping = threading.Event()

    def repeat(index):
        try:
            for number in count():
                jobs[index](number)
                done[index] += 1
                if stopping.is_set():
                    return
        except BaseException:
            traceback.print_exc()
            print("failed", flush=True)
            os._exit(1)

    def await_more_rounds():
        for index, goal in enumerate([rounds + 3 for rounds in done]):
            while done[index] < goal:
                time.sleep(0.005)

    threads = [threading.Thread(target=repeat, args=[index]) for index in range(len(jobs))]
    for thread in threads:
        thread.start()
    await_more_rounds()
    print("ready", flush=True)
    sys.stdin.readline()
    await_more_rounds()
    stopping.set()
    for thread in threads:
        thread.join()
    return done
