"""Multiplies and solves on OpenBLAS's threads. Whole numbers make the products exact in any order."""

import ctypes
import os

import numpy
from rounds import keep_working

THREADS = 3
SIZE = 300

openblas = ctypes.CDLL("libopenblas.so.0", os.RTLD_NOLOAD)
openblas.openblas_set_num_threads(THREADS)  # the variable gives no more threads than there are cores


def multiply(number):
    left, right = numpy.random.default_rng(number).integers(-99, 99, (2, SIZE, SIZE))
    product = left.astype(float) @ right.astype(float)
    # Integers do not go through BLAS.
    assert (product.astype(int) @ left[0] == left @ (right @ left[0])).all()
    assert numpy.allclose(numpy.linalg.solve(left, product), right, atol=1e-3)


helpers = [tid for tid in os.listdir("/proc/self/task") if int(tid) != os.getpid()]
assert len(helpers) >= THREADS - 1
keep_working(multiply)
assert set(helpers) <= set(os.listdir("/proc/self/task"))
print("passed", flush=True)
