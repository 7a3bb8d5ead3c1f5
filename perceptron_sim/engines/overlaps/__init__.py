"""The overlap engines: an exact Markov chain for Gaussian inputs, whose cost is independent of N.

By rotational symmetry, an example matters only through its Gaussian components along the F axes and
along the residuals of the student's W vectors, and through the χ² of all its other components. The
*residual* of a vector is its part orthogonal to the axes.
"""
