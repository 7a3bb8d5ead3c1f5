"""Execution of a configuration: scheduling, threads, checkpoints, signals and the output file.

`job.py` is the entry point. `plan.py` defines the terms run, family, position and block.
"""
