"""The ordered list of theories. This is the only module that decides which theory applies."""

from collections.abc import Iterator

from ..model.model import Model
from .base import Theory
from .systems.adaptive_quadrature import AdaptiveQuadratureTheory
from .systems.committee import CommitteeTheory
from .systems.linear_spectrum import LinearSpectrumTheory
from .systems.multiclass_perceptron import MulticlassPerceptronTheory
from .systems.one_unit import OneUnitTheory
from .systems.qmc_quadrature import QMCTheory
from .systems.spectrum import SpectrumTheory

# In order of preference, so a special case precedes the more general theories. Every model is
# supported by `SpectrumTheory` or by `QMCTheory`. The benchmark's section `theories` measures each
# special case against the next theory.
THEORIES: tuple[Theory, ...] = (
    LinearSpectrumTheory(),
    SpectrumTheory(),
    OneUnitTheory(),
    CommitteeTheory(),
    MulticlassPerceptronTheory(),
    AdaptiveQuadratureTheory(),
    QMCTheory(),
)


def iter_supporting_theories(model: Model, *, general_first: bool = False) -> Iterator[Theory]:
    """Yield the theories that support `model` in order of preference, or else in reverse."""
    theories = reversed(THEORIES) if general_first else THEORIES
    return (theory for theory in theories if theory.supports_model(model))


def select_theory(model: Model) -> Theory:
    """Return the preferred theory that supports `model`."""
    return next(iter_supporting_theories(model))
