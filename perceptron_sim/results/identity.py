"""The identity that decides whether two configurations, or their results, are the same."""

from typing import NamedTuple

from ..hashing import compute_digest

_TAG_LENGTH = 8


class RunIdentity(NamedTuple):
    """The inputs that determine a run's numbers, which exclude thread counts, limits and paths.

    Attributes:
        model_hash: Hash of the models, their code, the engine, the recorded α and the outputs.
        student_count: Number of students in the full run; 0 for a theory without a simulation.
        seed: None for a theory, and for a result that pools several seeds.
        shard: (index, count) for a shard, and None for a full run.
    """

    model_hash: str
    student_count: int
    seed: int | None
    shard: tuple[int, int] | None

    def compute_tag(self) -> str:
        """Return a short hexadecimal hash of the identity, for file names and `merged_from`."""
        return compute_digest(tuple(self))[:_TAG_LENGTH]
