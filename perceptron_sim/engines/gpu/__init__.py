"""The engines for NVIDIA GPUs. They compile the CPU engines' steps, with threads instead of lanes.

engine.py is the Python side of all of them, and thread_entry.py is what each thread executes.

- The overlap engines (chain.py) use one thread per student, and otherwise the CPU's code unchanged.
- The explicit-weight engines (weights.py) use a *thread group* per student, in which each thread
  holds a *slice* of every vector. thread_groups.py defines that layout, and thread_slices.py
  accesses it in compiled code. algebra.py has the general engine's vector operations, and
  bit_state.py with bit_steps.py has the fast path for one unit with binary inputs.

A thread's `state` is a private record with a single lane. It stays in registers only as long as
every index into it is a compile-time constant after loop unrolling.
"""
