"""The generalization and prediction errors of students, as measured on fresh examples.

gaussian.py computes them from the order parameters, and counting.py counts them on binary inputs
where validity.py finds the Gaussian approximation too inaccurate. Both use the estimators in
estimators/, whose interface is in estimator.py.
"""
