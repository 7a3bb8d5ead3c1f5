"""Random variates without branches or libm calls, so that their generation is vectorised.

Variates are float32 and use 31 random bits each. The polynomials are accurate to float32
resolution. Normal variates are therefore truncated at 6.66, which omits a probability of 3e-11.
"""

import math
from typing import TypeVar

import numpy as np
from numpy import float32, int32, uint32, uint64
from numpy.typing import NDArray

from ..jit.primitives import polynomial, split_float

WordsT = TypeVar("WordsT", uint64, NDArray[uint64])

# fmt: off
_LOG1P_OVER_X = (
    0.999999974117738, -0.49999997321765033, 0.33334194277445833, -0.2500127176648366,
    0.19955828858057775, -0.16579727475545558, 0.14980236537421018, -0.14258426161211732,
    0.08512213572702163,
)
_SIN_OVER_X = (
    0.9999999946648781, -0.16666656659110565, 0.008333024662524864, -0.00019807388996832663,
    2.601844465486936e-06,
)
_COS = (
    1.0, -0.4999999996013428, 0.041666658875304144, -0.001388864194945909, 2.4773956204704282e-05,
    -2.6284958215992487e-07,
)
_SATURATION_OVER_X = (  # (1 − exp(−x))/x for 0 ≤ x ≤ 0.75
    0.9999999847866172, -0.49999860679311126, 0.16664556761943217, -0.041547897178024734,
    0.008025384392349923, -0.0010078660553524401,
)
# fmt: on
_LN2 = math.log(2)
# A jump in the Philox stream takes as long as drawing this many unused generator states.
_MIN_JUMP_DISTANCE = 500


def seed_generators(
    seed: int, students: NDArray[np.intp], generators_per_student: int
) -> NDArray[uint64]:
    """Return SFC64 states [student, word, generator] for the student indices `students`.

    Each state depends only on `seed` and the student's index. It is read from NumPy's Philox, which
    can jump to the student's offset in its stream.
    """
    key = np.random.SeedSequence(seed).generate_state(2, uint64)
    unique_students, inverse_indices = np.unique(students, return_inverse=True)
    is_jump = np.diff(unique_students) * generators_per_student > _MIN_JUMP_DISTANCE
    states = []
    for segment in np.split(unique_students, np.flatnonzero(is_jump) + 1):
        stream = np.random.Philox(key=key, counter=int(segment[0]) * generators_per_student)
        segment_states = stream.random_raw(
            (segment[-1] + 1 - segment[0], generators_per_student, 4)
        )
        states.append(segment_states[segment - segment[0]])
    return np.concatenate(states).transpose(0, 2, 1)[inverse_indices]


def create_student_generator(seed: int, *spawn_key: int) -> np.random.Generator:
    """Return an independent NumPy generator. `spawn_key` identifies the student and purpose."""
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed, spawn_key=spawn_key)))


def compute_splitmix64(key: WordsT, counter: WordsT) -> WordsT:
    """Return word number `counter` of the SplitMix64 stream `key` (Steele, Lea and Flood)."""
    word = key + counter * uint64(0x9E3779B97F4A7C15)
    word = (word ^ (word >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> uint64(27))) * uint64(0x94D049BB133111EB)
    return word ^ (word >> uint64(31))


def draw_word(generator: NDArray[uint64], lane: int) -> uint64:
    """Advance the SFC64 state (Doty-Humphrey) in `generator[:, lane]` and return 64 random bits."""
    a, b, c = generator[0, lane], generator[1, lane], generator[2, lane]
    counter = generator[3, lane]
    word = a + b + counter
    generator[0, lane] = b ^ (b >> uint64(11))
    generator[1, lane] = c + (c << uint64(3))
    generator[2, lane] = ((c << uint64(24)) | (c >> uint64(40))) + word
    generator[3, lane] = counter + uint64(1)
    return word


def convert_word_to_uniform(word: uint64) -> float:
    """Return a uniform float64 in (0, 1) from the top 31 bits of `word`."""
    return (float(int32(word >> uint64(33))) + 0.5) * 2.0**-31


def convert_low_bits_to_uniform(word: uint64) -> float32:
    """Return a float32 uniform on (0, 1] from bits 1 to 31.

    `convert_word_to_uniform` ignores those bits.
    """
    bits = int32((word >> uint64(1)) & uint64(2**31 - 1))
    return (float32(bits) + float32(0.5)) * float32(2.0**-31)


def convert_word_to_exponential(word: uint64) -> float32:
    """Return a standard exponential variate, −ln `convert_low_bits_to_uniform(word)`."""
    mantissa, exponent = split_float(convert_low_bits_to_uniform(word))
    x = mantissa - float32(1)
    return abs(x * polynomial(x, _LOG1P_OVER_X) + exponent * float32(_LN2))


def convert_halves_to_polar(low: uint32, high: uint32) -> tuple[float32, float32]:
    """Return the Box–Muller polar coordinates for the 32-bit halves of a random word.

    Returns:
        The squared radius, which is twice an exponential variate and is signed by bit 0 of `low`,
            and a uniform angle within ±π/2 from `high`.
    """
    square = float32(2) * convert_word_to_exponential(uint64(low))
    signed_square = -square if low & uint32(1) else square
    angle = float32(int32(high)) * float32(math.pi * 2.0**-32)
    return signed_square, angle


def convert_polar_to_normals(signed_square: float32, angle: float32) -> tuple[float32, float32]:
    """Return two independent standard normals from random polar coordinates (Box–Muller)."""
    radius = float32(math.copysign(math.sqrt(abs(signed_square)), signed_square))
    squared_angle = angle * angle
    return radius * polynomial(squared_angle, _COS), radius * angle * polynomial(
        squared_angle, _SIN_OVER_X
    )


def _convert_word_to_polar(word: uint64) -> tuple[float32, float32]:
    return convert_halves_to_polar(uint32(word & uint64(2**32 - 1)), uint32(word >> uint64(32)))


def convert_word_to_normal_pair(word: uint64) -> tuple[float32, float32]:
    """Return two independent standard normals from one random `word`.

    A hot loop is faster with a pass each for `convert_halves_to_polar` and
    `convert_polar_to_normals`.
    """
    return convert_polar_to_normals(*_convert_word_to_polar(word))


def sample_sphere_coordinate(word: uint64, dimensions: int) -> float32:
    """Return one coordinate of a random unit vector in three or more dimensions.

    Its projection on a plane has a squared length 1 − U^(2/(dimensions − 2)) (Ulrich 1984).
    """
    # To compute 1 − exp(−u) for u up to 48, evaluate it at y = u/64 and double the argument six
    # times, using 1 − exp(−2y) = f(2 − f) with f = 1 − exp(−y).
    square, angle = _convert_word_to_polar(word)
    y = abs(square) * float32(1 / (64 * (dimensions - 2)))
    squared_length: float32 = y * polynomial(y, _SATURATION_OVER_X)
    for _ in range(6):
        squared_length *= float32(2) - squared_length
    return convert_polar_to_normals(float32(math.copysign(squared_length, square)), angle)[0]


def propose_chi_square(z: float32, word: uint64, degrees_of_freedom: int) -> float32:
    """Return a χ² variate from a standard normal `z` and a random `word`, or −1 if undecided.

    This is Marsaglia and Tsang's (2000) proposal with a squeeze test. With y = z/√(9d), the log of
    the acceptance probability is 3d(ln(1 + y) − y + y²/2 − y³/3), which is at least −z⁴/(108 d
    min(1, 1 + y)). That bound leaves a fraction of about 0.06/`degrees_of_freedom` undecided, for
    `resolve_chi_square`.
    """
    d = degrees_of_freedom / 2 - 1 / 3
    v, z2 = float32(1) + z * float32(1 / math.sqrt(9 * d)), z * z
    is_accepted = (
        convert_low_bits_to_uniform(word) * min(v, float32(1)) * float32(108 * d) > z2 * z2
    )
    proposal = float32(2 * d) * v * v * v if is_accepted else float32(-1)
    return z2 if degrees_of_freedom == 1 else proposal


def resolve_chi_square(
    z: float32, word: uint64, degrees_of_freedom: int, generator: NDArray[uint64], lane: int
) -> float32:
    """Return a χ² variate for a `z` and `word` that `propose_chi_square` left undecided.

    It applies the exact acceptance test, and redraws from `generator[:, lane]` after a rejection.
    """
    d, proposal = degrees_of_freedom / 2 - 1 / 3, float32(-1)
    while proposal < 0:
        y = z * (1 / math.sqrt(9 * d))
        if y > -1:
            log_acceptance = 3 * d * (math.log1p(y) - y + y * y / 2 - y * y * y / 3)
            if math.log1p(-1.0 * convert_low_bits_to_uniform(word)) < log_acceptance:
                return float32(2 * d * (1 + y) ** 3)
        z, word = (
            convert_word_to_normal_pair(draw_word(generator, lane))[0],
            draw_word(generator, lane),
        )
        proposal = propose_chi_square(z, word, degrees_of_freedom)
    return proposal
