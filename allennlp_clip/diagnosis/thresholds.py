"""Every threshold of the diagnosis. docs/reports.md says how each is used."""

# What counts as a real difference, in standard errors

SURE_Z_SCORE = 3.0
RISE_Z_SCORE = 4.0
"""A rise needs more, because the best level is the luckiest of many."""

# Sizes of a change, as shares

NEGLIGIBLE_CHANGE = 0.01
SMALL_CHANGE = 0.05
LARGE_CHANGE = 0.25
HALF = 0.5
MOST = 0.75

EXPLOSION = 10
"""A loss that is so many times another is of another order."""

# How long something must last

WINDOW_STEPS = 10
"""The level of a curve is the median of so many steps."""
LASTING_WINDOWS = 3
LEAP_WINDOWS = 5
"""A leap with no sign from the optimizer must last longer, since it may be a new task."""
NONFINITE_STEPS = 10
OVERFLOWS_OF_A_NEW_SCALER = 30
"""A new scaler overflows about 16 times before it has found its scale."""
IDLE_STEPS = 20

# Signs from the optimizer

RATE_CHANGE_FACTOR = 1.5
"""A rate that is so many times another is no longer the same."""
LONG_UPDATE = 0.1
"""A step is long if it moves the weights by this share of their size."""

# What is known of classifiers

LOW_ACCURACY = 0.25
LARGEST_VOCABULARY = 2**18
