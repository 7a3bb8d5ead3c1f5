"""The distribution of the inputs: a mixture of spherical clusters.

A cluster is drawn with probability `weight`. The input is ξ = Σ_f centre[f] · e_f + spread · z,
where the e_f are the model's axes and z is standard normal.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from .. import limits, parsing
from ..errors import format_suggestion


class Cluster(NamedTuple):
    """One component of the mixture. Its `repr` is part of `model_hash`."""

    centre: tuple[float, ...]  # coordinates on the model's axes, of which the teacher's are first
    weight: float = 1.0
    spread: float = 1.0
    label: float = 0.0


class Mixture(NamedTuple):
    """Clusters whose weights sum to 1, and whose centres have the same number of coordinates."""

    clusters: tuple[Cluster, ...]
    is_clustered: bool = True  # False for the single cluster at the origin of the basic model
    is_mirror_pair: bool = False  # whether these are the two clusters with opposite centres of [96]

    @property
    def classes(self) -> tuple[float, ...]:
        """The distinct labels of the clusters, in increasing order."""
        return tuple(sorted({cluster.label for cluster in self.clusters}))

    @property
    def axis_count(self) -> int:
        return len(self.clusters[0].centre)

    def pad_axes(self, min_axis_count: int) -> "Mixture":
        """Return this mixture with its centres zero-padded to at least `min_axis_count` axes."""
        if min_axis_count <= self.axis_count:
            return self
        clusters = tuple(_pad_centre(cluster, min_axis_count) for cluster in self.clusters)
        return self._replace(clusters=clusters)


def _pad_centre(cluster: Cluster, axis_count: int) -> Cluster:
    """Return `cluster` with its centre zero-padded to `axis_count` coordinates."""
    return cluster._replace(centre=cluster.centre + (0.0,) * (axis_count - len(cluster.centre)))


@lru_cache(1000)
def build_mixture(
    explicit_clusters: tuple[Cluster, ...] | None,
    cluster_count: int,
    rho: float,
    eta: float | None,
    balance: float,
) -> Mixture:
    """Return the mixture that the options describe.

    Args:
        explicit_clusters: The value of `--cluster`, which overrides all other arguments.
        cluster_count: 2 for a mirror pair, or more for centres on orthogonal axes.
        rho: The distance of each centre from the origin. With 0 the inputs are not clustered,
            unless `eta` is None.
        eta: The overlap of the teacher with the axis of a mirror pair, or None if the labels of
            the clusters are the teacher. That axis is then the only one.
        balance: The weight of the cluster with label +1 in a mirror pair.
    """
    if explicit_clusters:
        total_weight = sum(cluster.weight for cluster in explicit_clusters)
        axis_count = max(len(cluster.centre) for cluster in explicit_clusters)
        clusters = [
            _pad_centre(cluster, axis_count)._replace(weight=cluster.weight / total_weight)
            for cluster in explicit_clusters
        ]
        return Mixture(tuple(clusters))
    if not rho and eta is not None:
        return Mixture((Cluster(centre=()),), is_clustered=False)
    if cluster_count > 2:
        clusters = [
            Cluster(
                centre=tuple(rho if axis == index else 0.0 for axis in range(cluster_count)),
                weight=1 / cluster_count,
                label=index,
            )
            for index in range(cluster_count)
        ]
        return Mixture(tuple(clusters))
    centre = (rho,) if eta is None else (rho * eta, rho * math.sqrt(1 - eta * eta))
    positive_cluster = Cluster(centre, weight=balance, label=1.0)
    negative_cluster = Cluster(tuple(-x for x in centre), weight=1 - balance, label=-1.0)
    return Mixture((positive_cluster, negative_cluster), is_mirror_pair=True)


def _parse_centre(value: object) -> tuple[float, ...]:
    parse_coordinate = parsing.make_float_parser(-1e4, 1e4)
    return tuple(map(parse_coordinate, parsing.parse_list(value, limits.MAX_AXES)))


_CLUSTER_FIELD_PARSERS: dict[str, parsing.Parser[object]] = {
    "centre": _parse_centre,
    "weight": parsing.make_float_parser(0, 1e300, exclude_min=True),
    "spread": parsing.make_float_parser(1e-6, 1e4),
    "label": parsing.make_float_parser(-1e9, 1e9),
}


def parse_clusters(value: object) -> tuple[Cluster, ...]:
    """Parse `--cluster`: a list of tables, or that list as inline TOML.

    The default labels are +1 and −1 for two clusters, and otherwise the clusters' indices.
    """
    example = "[{centre=[1,0]},{centre=[0,1]}]"
    tables = parsing.parse_list(parsing.parse_inline_toml(value, example), limits.MAX_CLUSTERS)
    default_labels = (1.0, -1.0) if len(tables) == 2 else range(len(tables))
    return tuple(
        _parse_cluster(table, index + 1, float(default_labels[index]))
        for index, table in enumerate(tables)
    )


def _parse_cluster(table: object, position: int, default_label: float) -> Cluster:
    """Parse the fields of one cluster. Error messages name it by its 1-based `position`."""
    if not isinstance(table, Mapping):
        raise ValueError(
            f"must be tables that each have a centre, not {parsing.format_value(table)}"
        )
    fields: dict[str, object] = {"label": default_label}
    for raw_key, value in table.items():
        key = parsing.normalize_name(str(raw_key)).replace("center", "centre")
        if key not in _CLUSTER_FIELD_PARSERS:
            suggestion = format_suggestion(key, _CLUSTER_FIELD_PARSERS)
            raise ValueError(f"{position} has no {parsing.format_value(raw_key)}; {suggestion}")
        try:
            fields[key] = _CLUSTER_FIELD_PARSERS[key](value)
        except ValueError as error:
            raise ValueError(f"{position}: its {key} {error}") from None
    if "centre" not in fields:
        raise ValueError(f"{position} needs a centre, as in centre = [1, 0]")
    return Cluster(**fields)  # type: ignore[arg-type]
