"""Kernels that treat every plane of a picture alike: pools, resizes and pads.

Each has a work-item for each output, and tables that say what each row and each column reads.
"""

from collections.abc import Sequence

import numpy as np

from cocolab.compiler.opencl.buffers import Place
from cocolab.compiler.opencl.kernels.convolution import larger
from cocolab.compiler.opencl.kernels.elementwise import items_for
from cocolab.compiler.opencl.launch import Argument, Launch, Reads, Table, Writes, code, integers
from cocolab.compiler.opencl.precision import Numbers
from cocolab.graph.windows import Spans, Window
from cocolab.kernels.operators.resampling import Taps
from cocolab.kernels.sums import LONGEST_PLAIN_SUM

_START = code("""
    const int x = get_global_id(0), y = get_global_id(1);
    const int sample = (int)get_global_id(2) / channels, plane = (int)get_global_id(2) % channels;
    if (x >= width || y >= height || sample >= samples) return;
    const int corner = source_start + sample * source_sample + plane * source_plane;
""")
_CELL = "corner + row * source_row + col"
_RESULT = "result_start + sample * result_sample + plane * result_plane + y * result_row + x"
# Kahan's summation, as a device may have no float64.
_COMPENSATED = (
    "{{ const float term = {term} - {sum}_excess, next = {sum} + term; "
    "{sum}_excess = isfinite(next) ? (next - {sum}) - term : 0; {sum} = next; }}"
)


def max_pool_launch(
    windows: tuple[Window, Window], source: Place, result: Place, numbers: Numbers
) -> Launch:
    def spans(window: Window, size: int, outputs: int) -> np.ndarray:
        """Where each window starts and ends, without the taps that fall on padding."""
        start = np.arange(outputs) * window.stride - window.before
        inside = np.where(start < 0, start % window.dilation, start)
        return np.stack([inside, np.minimum(start + window.reach, size)], axis=1)

    rows, cols = map(spans, windows, source.shape[2:], result.shape[2:])
    body = f"""
        float value = -INFINITY;
        for (int row = rows[2 * y]; row < rows[2 * y + 1]; row += row_step)
            for (int col = cols[2 * x]; col < cols[2 * x + 1]; col += col_step) {{
                const float cell = {numbers.in_float.load("source", _CELL)};
                value = {larger("value", "cell")};
            }}
    """
    tables: dict[str, Argument] = {"rows": integers(rows), "cols": integers(cols)}
    tables |= {"row_step": windows[0].dilation, "col_step": windows[1].dilation}
    return _launch("max_pool", body, tables, source, result, numbers)


def average_launch(
    spans: Sequence[Spans], source: Place, result: Place, numbers: Numbers
) -> Launch:
    rows, cols = (integers(np.stack([s.start, s.stop, s.divisor], axis=1)) for s in spans)
    is_long = max(int((s.stop - s.start).max()) for s in spans) > LONGEST_PLAIN_SUM
    add = (_COMPENSATED if is_long else "{sum} += {term};").format
    body = f"""
        float value = 0, value_excess = 0;
        for (int row = rows[3 * y]; row < rows[3 * y + 1]; row++) {{
            float line = 0, line_excess = 0;  // short sums round less
            for (int col = cols[3 * x]; col < cols[3 * x + 1]; col++)
                {add(sum="line", term=numbers.in_float.load("source", _CELL))}
            {add(sum="value", term="line")}
        }}
        value /= (float)rows[3 * y + 2] * cols[3 * x + 2];
    """
    return _launch("average", body, {"rows": rows, "cols": cols}, source, result, numbers)


def resample_launch(taps: Sequence[Taps], source: Place, result: Place, numbers: Numbers) -> Launch:
    body = f"""
        float value = 0;
        for (int i = y * row_taps; i < (y + 1) * row_taps; i++)
            for (int j = x * col_taps; j < (x + 1) * col_taps; j++) {{
                const int row = rows[i], col = cols[j];
                const float weight = row_weights[i] * col_weights[j];
                if (weight != 0)  // else the pixel may lie outside the picture
                    value += weight * {numbers.in_float.load("source", _CELL)};
            }}
    """
    tables: dict[str, Argument] = {}
    for name, (pixels, weights, *_) in zip(("row", "col"), taps, strict=True):
        tables[f"{name}s"], tables[f"{name}_taps"] = integers(pixels), pixels.shape[1]
        tables[f"{name}_weights"] = Table(np.ascontiguousarray(weights, np.float32))
    return _launch("resample", body, tables, source, result, numbers)


def _launch(
    name: str,
    body: str,
    tables: dict[str, Argument],
    source: Place,
    result: Place,
    numbers: Numbers,
) -> Launch:
    arguments: dict[str, Argument] = {
        "source": Reads(source.buffer),
        **source.arguments("source"),
        "result": Writes(result.buffer),
        **result.arguments("result"),
        **dict(zip(("samples", "channels", "height", "width"), result.shape, strict=True)),
    }
    lines = [*_START, *code(body), numbers.store("value", "result", _RESULT)]
    return Launch(name, lines, arguments | tables, numbers.in_float, items_for(result.shape))
