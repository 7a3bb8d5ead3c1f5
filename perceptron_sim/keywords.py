"""The keywords of `simulate`, for editors and type checkers. scripts/keywords writes this file."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict


class Options(TypedDict, total=False):
    scenario: str
    sweep: Mapping[str, Any]
    schedule: Mapping[str, str | Sequence[Sequence[float]]]
    lam_schedule: str | Sequence[Sequence[float]]
    point_defaults: str | Mapping[str, Sequence[float]]
    drift: float
    lam: float
    omega: float
    teacher_spectrum: float
    sigma: float
    switch: float | str | Sequence[float]
    tasks: int
    similarity: float
    teacher: str | Callable[[float], float]
    teacher_units: int
    teacher_gram: float | str | Sequence[float] | Sequence[Sequence[float]]
    teacher_overlap: float
    teacher_head: float | str | Sequence[float]
    rho: float
    eta: float
    inputs: str
    n: int
    balance: float
    clusters: int
    cluster: str | Sequence[Mapping[str, Any]]
    spectrum: float
    training_set: float
    data: str | os.PathLike[str] | Mapping[str, object]
    label_column: str | int
    ignore_columns: str | int | Sequence[str | int]
    header: bool
    order: str
    raw_inputs: bool
    standardize: bool
    decay: float
    rule: str | Callable[..., Any]
    rate: float
    anneal: float
    anneal_power: float
    assume_lam: float
    assume_omega: float
    average: float
    batch: int
    bias_rate: float
    adapt_rate: float
    head: float | str | Sequence[float]
    head_rate: float
    momentum: float
    normalize: bool
    q0: float
    r0: float | str
    start: str | Mapping[str, object]
    activation: str | Callable[[float], float]
    units: int
    set: Mapping[str, float]
    alpha_max: float
    points: int
    spacing: str
    alphas: str | Iterable[float]
    passage: str | Sequence[str]
    students: int
    seed: int | str
    engine: str
    no_skip: bool
    stop: bool
    means_only: bool
    save_weights: bool
    no_theory: bool
    data_hash: str
    config: str | os.PathLike[str]
    output: str | os.PathLike[str]
    force: bool
    quiet: bool
    device: str
    threads: int
    shard: str
    time_limit: str
    checkpoint_every: str
