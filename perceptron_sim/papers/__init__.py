"""Reproduce the figures of the 1995 and 1996 papers, and check their claims."""
