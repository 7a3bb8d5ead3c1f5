"""The overlap engines on a GPU: the CPU engines' own code, with one thread for each student.

The GPU performs the same IEEE operations as the CPU, so the results agree bit for bit.
"""

from ..overlaps.general import ChainArguments, GeneralChainEngine
from ..overlaps.single import SingleChainArguments, SingleChainEngine
from ..overlaps.skipping import SkippingState
from ..overlaps.state import ChainState
from .engine import GpuEngine


class GpuSingleChainEngine(SingleChainEngine, GpuEngine[SingleChainArguments, SkippingState]):
    """The fast overlap engine for one unit, on a GPU."""

    cpu_engine = SingleChainEngine
    is_bit_identical = True


class GpuGeneralChainEngine(GeneralChainEngine, GpuEngine[ChainArguments, ChainState]):
    """The general overlap engine, on a GPU."""

    cpu_engine = GeneralChainEngine
    is_bit_identical = True
