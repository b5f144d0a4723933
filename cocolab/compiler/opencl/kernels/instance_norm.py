"""Instance norm. A work-group takes one plane, and adds up its sums in local memory."""

import numpy as np

from cocolab.compiler.opencl.buffers import Place
from cocolab.compiler.opencl.launch import Argument, Launch, Local, Reads, Table, Writes, code
from cocolab.compiler.opencl.precision import Numbers

_EACH_PIXEL = "for (int y = 0; y < height; y++) for (int x = item; x < width; x += items)"


def instance_norm_launch(
    affine: np.ndarray,  # the scales, and then the shifts
    eps: float,
    clamp: tuple[float, float],
    places: tuple[Place, Place, Place | None],  # the source, the result and the residual
    numbers: Numbers,
    items: int,
) -> Launch:
    floats, (source, result, residual) = numbers.in_float, places
    samples, channels, height, width = result.shape
    pixel = floats.load("source", _at("source"))
    apart = f"({pixel} - mean)"

    def average(name: str, term: str) -> str:
        return f"""
        sum = 0;
        {_EACH_PIXEL}
            sum += {term};
        sums[item] = sum;
        barrier(CLK_LOCAL_MEM_FENCE);
        float {name} = 0;
        for (int other = 0; other < items; other++) {name} += sums[other] / height / width;
        barrier(CLK_LOCAL_MEM_FENCE);"""

    body = f"""
        const int item = get_local_id(0), items = get_local_size(0);
        const int plane = get_global_id(1), sample = get_global_id(2);
        float sum;{average("mean", pixel)}{average("variance", f"{apart} * {apart}")}
        const float scale = affine[plane] * rsqrt(variance + eps);
        {_EACH_PIXEL} {{
            float value = {apart} * scale + affine[channels + plane];
            if (has_residual) value += {floats.load("residual", _at("residual"))};
            value = value < low ? low : value;
            {floats.store("value > high ? high : value", "result", _at("result"))}
        }}
    """
    other = residual or source
    arguments: dict[str, Argument] = {
        **{"source": Reads(source.buffer), **source.arguments("source")},
        **{"result": Writes(result.buffer), **result.arguments("result")},
        **{"residual": Reads(other.buffer), **other.arguments("residual")},
        "has_residual": int(residual is not None),
        "affine": Table(np.ascontiguousarray(affine, np.float32)),
        "sums": Local(items),
        **{"eps": float(eps), "low": float(clamp[0]), "high": float(clamp[1])},
        **{"channels": channels, "height": height, "width": width},
    }
    work = items, channels, samples
    return Launch("instance_norm", code(body), arguments, floats, work, (items, 1, 1))


def _at(name: str) -> str:
    return f"{name}_start + sample * {name}_sample + plane * {name}_plane + y * {name}_row + x"
