"""The output of the commands, as text for people or as JSON for scripts."""
