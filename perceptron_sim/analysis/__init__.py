"""Analysis of results: comparison with the theory, fits, CSV export and parameter tuning."""
