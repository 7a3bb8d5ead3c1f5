"""The built-in learning rules: all functions in this package that have `@builtin_rule`.

Each has the same form as a user-defined rule. For a sign student it returns the weight f of an
example, and the error signal is δ = f·S for the label S. For other students it returns δ itself.
With the student's field y, h = S·y is the aligned field and x = h/√Q is the stability.
"""

from ...user_code.function import ModelFunction
from ..part import import_submodules
from ..rule import Rule, inspect_rule

_ALL_RULES = [
    inspect_rule(ModelFunction.from_builtin(function))
    for module in import_submodules(__name__)
    for function in vars(module).values()
    if hasattr(function, "traits")
]
RULES: dict[str, Rule] = {rule.name: rule for rule in _ALL_RULES}
