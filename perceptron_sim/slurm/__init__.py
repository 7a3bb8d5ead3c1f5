"""Submission of a configuration as a Slurm job array of shards, followed by a merge job."""
