"""A linear fit with no negative weight, for a handful of terms."""

from collections.abc import Sequence
from operator import mul

RIDGE = 1e-4  # terms that have only ever changed together share their weight


def fit_non_negative(terms: Sequence[Sequence[float]], targets: Sequence[float]) -> list[float]:
    """`terms` has a row for each target. Terms that would get a negative weight are left out one by one."""
    columns = list(zip(*terms, strict=True))
    products = [[sum(map(mul, one, other)) for other in (*columns, targets)] for one in columns]
    kept = [term for term in range(len(columns)) if products[term][term]]
    while True:
        weights = _solve([[products[row][column] for column in (*kept, -1)] for row in kept])
        found = dict(zip(kept, weights, strict=True))
        if min(weights, default=0) >= 0:
            return [found.get(term, 0.0) for term in range(len(columns))]
        kept.remove(min(kept, key=lambda term: found[term] * products[term][term] ** 0.5))


def _solve(equations: list[list[float]]) -> list[float]:
    """The ridge makes the matrix positive definite, so elimination needs no pivoting."""
    for place, equation in enumerate(equations):
        equation[place] *= 1 + RIDGE
    for place, pivot in enumerate(equations):
        for equation in equations:
            if equation is not pivot:
                factor = equation[place] / pivot[place]
                equation[:] = [own - factor * other for own, other in zip(equation, pivot, strict=True)]
    return [equation[-1] / equation[place] for place, equation in enumerate(equations)]
