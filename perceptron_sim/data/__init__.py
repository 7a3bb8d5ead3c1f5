"""Read a user's examples from a file in any supported format, or from arrays in Python."""
