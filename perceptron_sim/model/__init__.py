"""The definition of the model: its parameters, and the quantities of one learning step.

Each quantity is defined once, as a plain function of scalars, and serves the simulation engines,
the theory and the error estimators alike. part.py explains how to add one.

The docstrings of this package cite two papers:

[95] Biehl, Riegler and Stechert, Phys. Rev. E 52, R4624 (1995).
[96] Riegler, Biehl, Solla and Marangi, Proc. WIRN 1995, 87.
"""
