"""The ODE systems, each with the registry's `Theory` that uses it.

ode_system.py defines the interface of a system. multi_unit.py has the equations for any number of
units, whose subclasses differ only in how they compute the averages over examples.
"""
