"""Numbers as people read them."""

PERPLEXITY = "Perplexity (lower is better)"
TOO_BUSY = "too busy to time"


def perplexity(value: float) -> str:
    return f"{value:.1f}" if value < 1000 else f"{value:,.0f}" if value < 1e6 else f"{value:.1e}"


def quantity(value: float, unit: str = "", *, digits: int = 4) -> str:
    value = float(f"{value:.{digits}g}")  # first, so that 999,999 becomes 1 M
    prefixes = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))
    size, prefix = next((pair for pair in prefixes if value >= pair[0]), (1, ""))
    return f"{value / size:g} {prefix}{unit}".rstrip()


def with_spread(median: float, spread: float) -> str:
    """The median, and half the distance between the quartiles."""
    decimals = 1 if median >= 10 else 2 if median >= 0.1 else 3
    return f"{median:.{decimals}f} ± {spread / 2:.{decimals}f}"
