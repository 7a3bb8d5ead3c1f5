"""Load user-defined functions from files, and hash them together with all that they reference."""
