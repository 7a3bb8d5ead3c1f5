"""The engines, which simulate students. Start with step.py, which has one learning step.

The package `overlaps` represents a student by a few overlaps, and `weights` by explicit N-vectors.
Each has a general engine, which supplies the vector algebra for step.py, and a tuned engine for
single-unit students. The package `gpu` runs both on a GPU.

Compiled code uses these indices: lane `i` (one student of a group), student unit `k`, teacher unit
`m`, axis `f`, cluster `c`, and `w` for one of the W vectors of a student.
"""
