"""The result of `accelerate` as text, for the terminal and the workbench."""

import math
from collections.abc import Sequence

from cocolab.explore.budget.acceleration import Acceleration

Table = tuple[Sequence[str], list[Sequence[str]]]  # its headings and its rows


def held_out_loss(result: Acceleration) -> str:
    """A sentence on the check against the budget, or none if there was no budget."""
    if (loss := result.loss) is None or result.budget is None:
        return ""
    return (
        f"{'Estimated loss' if loss.estimated else 'Loss'} on {loss.samples:,} held-out "
        f"calibration samples: {_rough(loss.value)} ± {_rough(loss.margin)}, for a budget of "
        f"{result.budget}."
    )


def front_rows(result: Acceleration) -> Table:
    headings = "Latency (ms)", "Speed-up", "Held-out loss", "Precision", ""
    return headings, [
        (
            _number(point["latency_ms"], "{:#.3g}"),
            _number(point["speed_up"], "{:.2f}x"),
            "about " * (not point["checked"]) + _rough(point["loss"]),
            point["choice"].precision,
            "chosen" * point["chosen"],
        )
        for point in result.front.to_dict("records")
    ]


def layer_rows(result: Acceleration) -> Table:
    headings = "Layer", "Scheme", "Kept", "Precision", "ms", "Dense ms"
    return headings, [
        (
            layer["layer"],
            layer["scheme"],
            f"{layer['kept']:.0%}",
            layer["precision"],
            _number(layer["ms"], "{:.3f}"),
            _number(layer["dense_ms"], "{:.3f}"),
        )
        for layer in result.layers.to_dict("records")
    ]


def reason_rows(result: Acceleration) -> Table:
    return ("Layer", "Why"), list(zip(result.layers["layer"], result.layers["why"], strict=True))


def _rough(loss: float) -> str:
    return f"{loss:.0f}" if abs(loss) >= 10 else f"{loss:.2g}"


def _number(value: float, form: str) -> str:
    """A time is NaN if the machine was too busy, and its cell is then empty."""
    return "" if math.isnan(value) else form.format(value)
