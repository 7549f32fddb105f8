from tests.support.pretended_cuda import is_pretended

# test_pretended_gpu.py runs them, in a process that has that GPU.
collect_ignore = [] if is_pretended() else ["pretended"]
