"""Plot result datasets with matplotlib."""
