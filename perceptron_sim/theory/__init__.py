"""The N → ∞ theory of a model, the papers' closed forms, and the critical noise estimate.

solver.py is the entry point. It takes a `Theory` (base.py) from the ordered list in registry.py.
Most theories integrate an ODE system from systems/ along a trajectory (trajectory.py), and compute
the observables from it (ode_theory.py). stability.py finds the α up to which students of finite N
follow the solution.
"""
