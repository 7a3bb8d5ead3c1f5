"""Averages over examples with Gaussian fields, shared by the error estimators and the theory."""
