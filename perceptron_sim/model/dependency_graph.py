"""The dependency graph of quantities: each depends on the arguments of its definitions."""

from functools import cache, cached_property

from .composer import QuantityDefinition


class DependencyGraph:
    """Dependency queries on `definitions`, which lists the definitions of each quantity by name.

    A name without a definition, such as a parameter or a value that an engine supplies, is a leaf.
    """

    def __init__(self, definitions: dict[str, list[QuantityDefinition]]) -> None:
        self.definitions = definitions

    @cached_property
    def all_definitions(self) -> list[QuantityDefinition]:
        """The definitions of all quantities. One that has several results is listed once."""
        definitions_by_id = {
            id(definition): definition
            for definitions in self.definitions.values()
            for definition in definitions
        }
        return [*definitions_by_id.values()]

    @cached_property
    def user_definitions(self) -> list[QuantityDefinition]:
        """The definitions by user-defined functions. A lane's `fault` is an index here, plus 1."""
        return [
            definition for definition in self.all_definitions if definition.function.is_user_defined
        ]

    @cache  # noqa: B019
    def collect_dependencies(
        self, names: tuple[str, ...], stop_at: frozenset[str] = frozenset()
    ) -> set[str]:
        """Return `names` and all names on which they depend, directly or indirectly.

        The quantities in `stop_at` are treated as leaves. The result is cached: do not modify it.
        """
        stack, visited = [*names], set()
        while stack:
            name = stack.pop()
            if name in visited:
                continue
            visited.add(name)
            if name not in stop_at:
                for definition in self.definitions.get(name, ()):
                    stack += definition.arguments.values()
        return visited
