"""Results in memory and in files: their schema, and how they are written, read and merged."""
