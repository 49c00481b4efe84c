"""The compiled loops.

Columns are `[S, K]`. Run i is the rows from `edges[i]` to `edges[i + 1]`, and `tails[i]` is the
value of what follows it. Results go into the last arguments.

Backward scans take the runs backward too. Memory is then read in one direction, which the
processor prefetches: with runs of 100 rows, that is over twice as fast.
"""

import functools

import numpy as np
from numpy import ndarray as Array

from trajkit._util.jit import kernel


@kernel
def sum_backward(edges: Array, rewards: Array, tails: Array, discounts: Array, out: Array) -> None:
    for k, discount in enumerate(discounts):
        for run in range(len(tails) - 1, -1, -1):
            total = tails[run, k]
            for row in range(edges[run + 1] - 1, edges[run] - 1, -1):
                total = rewards[row, k] + discount * total
                out[row, k] = total


@kernel
def sum_forward(edges: Array, rewards: Array, discounts: Array, out: Array) -> None:
    for k, discount in enumerate(discounts):
        for run in range(len(edges) - 1):
            total = 0.0
            for row in range(edges[run], edges[run + 1]):
                total = rewards[row, k] + discount * total
                out[row, k] = total


@functools.partial(kernel, fused=True)  # each row waits for the last one's multiply and add
def gae(
    edges: Array,
    rewards: Array,
    tails: Array,
    discounts: Array,
    values: Array,
    gae_lambda: float,
    advantages: Array,
    returns: Array,
) -> None:
    for k, discount in enumerate(discounts):
        decay = discount * gae_lambda
        for run in range(len(tails) - 1, -1, -1):
            next_value, advantage = tails[run, k], 0.0
            for position in range(edges[run + 1] - 1, edges[run] - 1, -1):
                row = np.uint64(position)  # spares numba its test for a negative index
                value = np.float64(values[row, k])
                advantage = rewards[row, k] + discount * next_value - value + decay * advantage
                advantages[row, k] = advantage
                returns[row, k] = advantage + value
                next_value = value


@kernel
def n_step(
    edges: Array, rewards: Array, tails: Array, discounts: Array, values: Array, n: int, out: Array
) -> None:
    for k, discount in enumerate(discounts):
        for run in range(len(tails) - 1, -1, -1):
            stop = edges[run + 1]
            total = tails[run, k]
            for row in range(stop - 1, edges[run] - 1, -1):
                if row + n >= stop:  # the window reaches the end, so it extends the next row's
                    total = rewards[row, k] + discount * total
                else:
                    total = values[row + n, k]
                    for later in range(row + n - 1, row - 1, -1):
                        total = rewards[later, k] + discount * total
                out[row, k] = total


@kernel
def vtrace(
    edges: Array,
    rewards: Array,
    tails: Array,
    discounts: Array,
    values: Array,
    weights: Array,
    trace_lambda: float,
    advantages: Array,
    returns: Array,
) -> None:
    """`weights` is `[S, 3]`: the ratio as clipped for the error, the trace and the advantage."""
    for k, discount in enumerate(discounts):
        for run in range(len(tails) - 1, -1, -1):
            next_value, correction = tails[run, k], 0.0
            for row in range(edges[run + 1] - 1, edges[run] - 1, -1):
                value = np.float64(values[row, k])
                error = rewards[row, k] + discount * next_value - value
                later = discount * trace_lambda * correction
                correction = weights[row, 0] * error + weights[row, 1] * later
                advantages[row, k] = weights[row, 2] * (error + later)
                returns[row, k] = value + correction
                next_value = value
