"""Shrinks those of the product's sizes that would take the interpreter minutes."""

import sys


def install():
    dense_context = sys.modules["worker_runtime.models.gpu.dense_context"]
    dense_context.ROWS, dense_context.SPANS = (8, 16), (32, 16)
    ops = sys.modules["worker_runtime.models.gpu.ops"]
    ops._DECODE_PROGRAMS = ops._CHUNK_PROGRAMS = 1
