"""printer START RATE COUNT: from the Unix time START, writes numbered lines with the time of each write."""

import os
import sys
import time

start, rate, count = float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
phase = os.urandom(1)[0] / 256
for number in range(count):
    time.sleep(max(0, start + (number + phase) / rate - time.time()))
    os.write(1, b"%d %.6f a line of output, about as long as one from a test run\n" % (number, time.time()))
