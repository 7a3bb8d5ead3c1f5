"""`Configuration`: the model at every point of a sweep, what to record, and how to sample it."""

from dataclasses import dataclass, replace
from functools import cached_property

from ..hashing import compute_digest
from ..model.conditions import PassageCondition
from ..model.model import Model
from ..model.step import StepGraph
from ..results.identity import RunIdentity
from ..user_code.function import ModelFunction
from .code_hash import hash_step
from .corrections import Correction, find_corrections

THEORY_ENGINE = "theory"  # the value of `engine` if only the N → ∞ curves are computed
BOOLEAN_OPTIONS = ("means_only", "save_weights", "no_theory", "no_skip")
_HASH_VERSION = 3  # raising it gives every configuration a new identity; see corrections.py
_TOML_INTEGER_LIMIT = 2**63  # TOML integers are signed and have 64 bits


@dataclass(frozen=True)
class Configuration:
    """A fully resolved and validated description of a run.

    Attributes:
        serialized_options: the model's options that are not swept, as TOML values.
        derived_names: the parameters of DERIVED_DEFAULTS that the user did not set.
        sweep_axes: the values of each swept option, in the order of the axes.
        models: one model for each point of the sweep, with the last axis varying fastest.
        alphas: the α at which the curves are recorded.
        exact_alphas: whether the run is theory only and has no N, so that α is not rounded to a
            learning step.
        student_count: the number of students at each point, which is 0 for the theory alone.
        seed: the random seed, or None until one is drawn.
        shard: the index of this shard and the number of shards.
        conditions: the conditions whose first-passage times are recorded.
        stop: whether a student stops once it has satisfied all `conditions`.
    """

    scenario: str
    serialized_options: dict[str, object]
    derived_names: tuple[str, ...]
    sweep_axes: dict[str, list[float | str]]
    models: list[Model]
    alphas: list[float]
    exact_alphas: bool
    engine: str
    student_count: int
    seed: int | None
    shard: tuple[int, int] | None
    means_only: bool
    save_weights: bool
    no_theory: bool
    no_skip: bool
    conditions: tuple[PassageCondition, ...] = ()
    stop: bool = False

    def with_seed(self, seed: int | None) -> "Configuration":
        """Return a copy with another seed."""
        seeded = replace(self, seed=seed)
        # The hash does not depend on the seed, so the copy inherits the cached property.
        vars(seeded)["model_hash"] = self.model_hash
        return seeded

    @cached_property
    def model_groups(self) -> list[list[Model]]:
        """The models, grouped by their step graph. Those of one group share their compiled step."""
        models_by_step: dict[StepGraph, list[Model]] = {}
        for model in self.models:
            models_by_step.setdefault(model.step, []).append(model)
        return [*models_by_step.values()]

    @cached_property
    def functions_by_role(self) -> dict[str, list[ModelFunction]]:
        """The distinct functions that serve as "rule", "teacher" and "activation".

        A role is absent if it has no function, as for the teacher `sign` or `data`.
        """
        models = [group[0] for group in self.model_groups]
        candidates: dict[str, list[ModelFunction | None]] = {
            "rule": [model.rule.function for model in models],
            "teacher": [model.teacher.g for model in models],
            "activation": [model.activation.g for model in models],
        }
        return {
            role: [function for function in dict.fromkeys(functions) if function]
            for role, functions in candidates.items()
            if any(functions)
        }

    @cached_property
    def uses_overlap_matrices(self) -> bool:
        """Whether overlaps are stored as matrices, because some model has several units."""
        return any(model.has_multiple_units for model in self.models)

    @cached_property
    def corrections(self) -> list[Correction]:
        """The reasons why an earlier release stored different numbers for this configuration."""
        return find_corrections(self.models, self.alphas)

    @cached_property
    def model_hash(self) -> str:
        """A hash of the configuration, apart from the number of students, the seed and the shard.

        It covers only values that differ from the defaults, so a new option does not change it.
        """
        step_hashes = [hash_step(group[0].step) for group in self.model_groups]
        identities = [model.get_identity() for model in self.models]
        flags = [name for name in (*BOOLEAN_OPTIONS, "exact_alphas") if getattr(self, name)]
        flags += map(str, self.conditions)
        if self.stop:
            flags.append("stop")
        flags += [correction.name for correction in self.corrections]
        return compute_digest(
            (
                _HASH_VERSION,
                step_hashes,
                identities,
                self.sweep_axes,
                self.alphas,
                self.engine,
                flags,
            )
        )

    @property
    def identity(self) -> RunIdentity:
        return RunIdentity(self.model_hash, self.student_count, self.seed, self.shard)

    def build_spec(self) -> dict[str, object]:
        """Return the content of a config file that reproduces this configuration."""
        spec = {"scenario": self.scenario, **self.serialized_options, "alphas": self.alphas}
        if self.engine != THEORY_ENGINE:
            assert self.seed is not None
            spec["students"] = self.student_count
            spec["seed"] = self.seed if self.seed < _TOML_INTEGER_LIMIT else str(self.seed)
            spec["engine"] = self.engine
            spec |= {name: getattr(self, name) for name in BOOLEAN_OPTIONS}
        if self.conditions:
            spec["passage"] = [*map(str, self.conditions)]
        if self.stop:
            spec["stop"] = True
        if self.shard:
            spec["shard"] = "{}/{}".format(*self.shard)
        if self.sweep_axes:
            spec["sweep"] = self.sweep_axes
        return spec
