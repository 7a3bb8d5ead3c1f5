"""An activation for the tests, which states no slope."""

import math


def soft(y):
    return math.tanh(y)


def ramp(y):
    return max(y, 0.0)


def wave(y):
    return math.sin(5 * y)


def cube(y):
    return y * y * y


def far_step(y):
    return 1.0 if y > 2.5 else -1.0
