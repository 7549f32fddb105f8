"""What `python benchmarks/gpu.py` runs.

`main` runs parts, and a part is a few jobs, each in a process of its own. A job adds figures to
`results`, and `report` sets each beside its baseline and its target. Those modules import only the
standard library, so that a broken package costs only the jobs that use it.
"""
