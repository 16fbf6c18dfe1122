"""Fit the approximations of src/math and write src/math/coefficients-inl.h.

Needs numpy, mpmath and clang-format. Prints each fit's largest weighted error.
"""

import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import mpmath as mp
import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from numpy.typing import NDArray

Array = NDArray[np.float64]
Function = Callable[[mp.mpf], mp.mpf]

OUTPUT = Path(__file__).resolve().parents[1] / "src/math/coefficients-inl.h"
ROUNDED: dict[str, type[np.float32 | np.float64]] = {"float": np.float32, "double": np.float64}
GELU_INTERCEPT = np.float32(np.sqrt(2 / np.pi) / np.log(2))


@dataclass(frozen=True)
class Fit:
    """An approximation that minimizes the largest |weight * error| on an interval."""

    name: str
    formula: str
    degrees: dict[str, int]
    interval: tuple[float, float]
    target: Function
    weight: Function


def nodes(low: float, high: float, count: int = 600) -> Array:
    """Chebyshev nodes, which avoid the ends and the middle, where targets may be 0 / 0."""
    return (low + high) / 2 - (high - low) / 2 * np.cos(np.pi * (np.arange(count) + 0.5) / count)


def minimax(basis: Array, values: Array) -> Array:
    """Minimize the largest |basis @ c - values| by Lawson's reweighted least squares."""
    orthonormal, triangle = np.linalg.qr(basis)
    emphasis = np.ones(len(values))
    for _ in range(500):
        weighted = orthonormal.T * emphasis
        solution = np.linalg.solve(weighted @ orthonormal, weighted @ values)
        emphasis *= np.abs(orthonormal @ solution - values) + 1e-300
        emphasis = emphasis / emphasis.max() + 1e-12
    return np.linalg.solve(triangle, solution).astype(np.float64)


def solve(fit: Fit, ctype: str) -> list[float]:
    """Round the coefficients lowest first, refitting the higher ones to absorb each rounding.

    Residuals are exact, so solving for corrections in float64 is enough even for float64 tables.
    """
    degree = fit.degrees[ctype]
    grid = nodes(*fit.interval)
    points = [(x, fit.target(x), fit.weight(x)) for x in map(mp.mpf, grid)]
    weights = np.array([float(weight) for _, _, weight in points])
    coefficients = [mp.mpf(0)] * (degree + 1)

    def residual() -> Array:
        return np.array([float(w * (y - mp.polyval(coefficients[::-1], x))) for x, y, w in points])

    def refit(first: int) -> None:
        terms = [Chebyshev.basis(n, fit.interval) for n in range(degree + 1 - first)]
        basis = np.stack([weights * grid**first * term(grid) for term in terms], axis=1)
        correction = Chebyshev(minimax(basis, residual()), fit.interval).convert(kind=Polynomial)
        for power, value in enumerate(correction.coef, first):
            coefficients[power] += value

    refit(0)
    for power in range(degree + 1):
        refit(power)
        coefficients[power] = mp.mpf(float(ROUNDED[ctype](float(coefficients[power]))))
    print(f"{fit.name}<{ctype}>, degree {degree}: {np.abs(residual()).max():.3g}")
    return [float(c) for c in coefficients]


def solve_rational(fit: Fit) -> tuple[list[float], list[float]]:
    """P / Q in float32, of equal degrees, linearized by weighting with the previous round's Q."""
    degree = fit.degrees["float"]
    grid = nodes(*fit.interval)
    target = np.array([float(fit.target(mp.mpf(x))) for x in grid])
    weights = np.array([float(fit.weight(mp.mpf(x))) for x in grid])
    powers = np.vander(grid, degree + 1, increasing=True)
    basis = np.hstack([powers, -target[:, None] * powers[:, 1:]])
    q = Polynomial([1])
    for _ in range(8):
        scale = weights / q(grid)
        c = minimax(basis * scale[:, None], target * scale).astype(np.float32)
        p, q = Polynomial(c[: degree + 1]), Polynomial([1, *c[degree + 1 :]])
    error = np.abs(weights * (p(grid) / q(grid) - target)).max()
    print(f"{fit.name}<float>, degrees {degree} / {degree}: {error:.3g}")
    return list(p.coef), list(q.coef)


def normal_cdf(z: mp.mpf) -> mp.mpf:
    return mp.erfc(-z / mp.sqrt(2)) / 2


def gelu_slope(z: mp.mpf) -> mp.mpf:
    return (mp.log(normal_cdf(z), 2) + 1) / z


def gelu_weight(z: mp.mpf) -> mp.mpf:
    """The error as a share of what is allowed, for gelu(z) and for gelu(-z), which share a fit."""
    tail = normal_cdf(z)
    allowed = 5e-8 if z > -1.02 else min(2e-5, 1.2e-7 * (1 - tail) / tail)
    return z * mp.ln2 / allowed


def gelu_brief_weight(z: mp.mpf) -> mp.mpf:
    """Half an ULP of float16, or of bfloat16 where that is less, minus the error of 2^f."""
    allowed = min(2**-9, max(2**-12, 2**-25 / abs(z * normal_cdf(z))))
    return z * mp.ln2 / (allowed - 1.05e-4)


def scaled_erfc(t: mp.mpf) -> mp.mpf:
    a = 3 * (1 + t) / (1 - t)
    return mp.erfc(a) * mp.exp(a * a) * (a + 3)


FITS = [
    Fit(
        "kExp2",
        "2^f = 1 + f P(f)",
        {"float": 5, "double": 10},
        (-0.5, 0.5),
        lambda f: (2**f - 1) / f,
        lambda f: f / 2**f,
    ),
    Fit(
        "kExp2Brief",
        "2^f = 1 + f P(f)",
        {"float": 2},
        (-0.5, 0.5),
        lambda f: (2**f - 1) / f,
        lambda f: f / 2**f,
    ),
    Fit(
        "kExpm1",
        "e^r - 1 = r + r^2 P(r)",
        {"float": 4, "double": 10},
        (-0.347, 0.347),
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / mp.expm1(r),
    ),
    Fit(
        "kLog1p",
        "log(1 + f) = f + f^2 P(f)",
        {"float": 7, "double": 20},
        (-0.293, 0.415),
        lambda f: (mp.log1p(f) - f) / f**2,
        lambda f: f**2 / mp.log1p(f),
    ),
    Fit(
        "kAtanh",
        "2 atanh(t) = t (2 + s (2/3 + s P(s))), s = t^2",
        {"float": 2, "double": 7},
        (0, 0.0295),
        lambda s: (2 * mp.atanh(mp.sqrt(s)) / mp.sqrt(s) - 2 - 2 * s / 3) / s**2,
        lambda s: s**2 / 2,
    ),
    Fit(
        "kSin",
        "sin(r) = r + r s P(s), s = r^2",
        {"float": 2, "double": 5},
        (0, 0.69),
        lambda s: (mp.sinc(mp.sqrt(s)) - 1) / s,
        lambda s: s / mp.sinc(mp.sqrt(s)),
    ),
    Fit(
        "kCos",
        "cos(r) = 1 + s P(s), s = r^2",
        {"float": 3, "double": 6},
        (0, 0.69),
        lambda s: (mp.cos(mp.sqrt(s)) - 1) / s,
        lambda s: s / mp.cos(mp.sqrt(s)),
    ),
    Fit(
        "kTanh",
        "tanh(r) = r (1 + s P(s)), s = r^2",
        {"float": 1, "double": 5},
        (0, 0.0301),
        lambda s: (mp.tanh(mp.sqrt(s)) / mp.sqrt(s) - 1) / s,
        lambda s: s,
    ),
    Fit(
        "kErfExponent",
        "-log(erfc(a)) = a + a P(a)",
        {"float": 7},
        (0, 4),
        lambda a: -mp.log(mp.erfc(a)) / a - 1,
        lambda a: a * mp.erfc(a) / mp.erf(a),
    ),
    Fit(
        "kErfCenter",
        "erf(x) = x + x P(s), s = x^2",
        {"double": 11},
        (0, 1),
        lambda s: mp.erf(mp.sqrt(s)) / mp.sqrt(s) - 1,
        lambda s: 1,
    ),
    Fit(
        "kErfcTail",
        "erfc(a) = e^(-a^2) P(t) / (a + 3), t = (a - 3) / (a + 3)",
        {"double": 21},
        (-0.62, 0.81),
        scaled_erfc,
        lambda t: 1 / scaled_erfc(t),
    ),
    Fit(
        "kGeluCenter",
        "Phi(x) = 1/2 + x P(s), s = x^2",
        {"double": 9},
        (0, 1),
        lambda s: (normal_cdf(mp.sqrt(s)) - 0.5) / mp.sqrt(s),
        lambda s: mp.sqrt(s) / normal_cdf(-mp.sqrt(s)),
    ),
    Fit(
        "kGeluBrief",
        "Phi(z) = 2^(z P(z) - 1)",
        {"float": 6},
        (-11.7, 0),
        gelu_slope,
        gelu_brief_weight,
    ),
]

RATIONAL_FITS = [
    Fit(
        "kTanhBrief",
        "tanh(x) = x P(s) / Q(s), s = x^2",
        {"float": 2},
        (0, 25),
        lambda s: mp.tanh(mp.sqrt(s)) / mp.sqrt(s),
        lambda s: mp.sqrt(s) / mp.tanh(mp.sqrt(s)),
    ),
    Fit(
        "kGelu",
        "Phi(z) = 2^(z (kGeluIntercept + z P(z) / Q(z)) - 1)",
        {"float": 3},
        (-13, 0),
        lambda z: (gelu_slope(z) - float(GELU_INTERCEPT)) / z,
        lambda z: z * gelu_weight(z),
    ),
]


def declare(name: str, formula: str, tables: dict[str, Sequence[float]]) -> Iterator[str]:
    """One array, or a variable template where both float types have a table."""

    def array(ctype: str) -> str:
        suffix = "f" if ctype == "float" else ""
        digits = (str(ROUNDED[ctype](value)) + suffix for value in tables[ctype])
        return f"std::array{{{', '.join(digits)}}}"

    yield f"\n// {formula}. Fitted by tools/fit_polynomials.py."
    if len(tables) == 1:
        yield f"inline constexpr auto {name}Terms = {array(*tables)};"
    else:
        yield f"template <class T> inline constexpr auto {name}Terms = {array('float')};"
        yield f"template <> inline constexpr auto {name}Terms<double> = {array('double')};"


def two_over_pi(width: int, count: int) -> str:
    """The first words of 2 / pi, from a word of zeros before the point."""
    with mp.workprec(width * count + 64):
        bits = int(mp.ldexp(2 / mp.pi, width * (count - 1)))
    words = (f"{bits >> width * k & 2**width - 1:#0{width // 4 + 2}x}" for k in range(count)[::-1])
    return f"std::array<std::uint{width}_t, {count}>{{{', '.join(words)}}}"


def main() -> None:
    mp.mp.dps = 40
    lines = ["// Written by tools/fit_polynomials.py; do not edit. The constant term comes first."]
    for fit in FITS:
        lines += declare(fit.name, fit.formula, {ctype: solve(fit, ctype) for ctype in fit.degrees})
    for fit in RATIONAL_FITS:
        p, q = solve_rational(fit)
        lines += declare(f"{fit.name}Numerator", f"P in {fit.formula}", {"float": p})
        lines += declare(f"{fit.name}Denominator", "Its Q", {"float": q})
    lines.append(f"\ninline constexpr float kGeluIntercept = {GELU_INTERCEPT!s}f;")
    lines += [
        "\n// The bits of 2 / pi, from one word before the point, as far as any T needs them.",
        f"template <class T> inline constexpr auto kTwoOverPiWords = {two_over_pi(32, 8)};",
        f"template <> inline constexpr auto kTwoOverPiWords<double> = {two_over_pi(64, 20)};",
    ]
    OUTPUT.write_text("\n".join(lines) + "\n")
    subprocess.run(["clang-format", "-i", OUTPUT], check=True)


if __name__ == "__main__":
    main()
