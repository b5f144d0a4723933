"""One template makes the pattern, block, CSR and dense kernels, and those of linear layers.

A work-item keeps a tile of outputs in registers, as a vector for each of its lines and filters. It
walks its row of entries (see `packing.py`), and then applies the bias, the residual, the clamp and
the pool. A work-group is so many tiles by so many rows.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product

from cocolab.compiler.opencl.kernels.packing import Taps
from cocolab.compiler.opencl.launch import block, code
from cocolab.compiler.opencl.precision import Numbers
from cocolab.graph.windows import Window

_VECTOR_WIDTHS = (8, 4, 2, 1)


@dataclass(frozen=True)
class Schedule:
    """How a layer is computed on a device. Every schedule gives the same answer, up to rounding."""

    rows: int  # A work-item's tile: this many rows and columns of outputs...
    cols: int
    filters: int  # ...for each of this many filters.
    group_tiles: int  # A work-group has this many tiles...
    group_filters: int  # ...for each of this many filters, or blocks of them.
    weights: str = "global"  # Or "constant", or "local", where the work-group first copies them.
    inputs: str = "buffer"  # Or "image", which goes through the texture cache.


@dataclass(frozen=True)
class Convolution:
    """All that the code depends on. Of the schedule, that is not the size of a work-group."""

    patterns: tuple[Taps, ...]
    windows: tuple[Window, Window]
    schedule: Schedule
    numbers: Numbers
    is_dense: bool
    pool: bool
    switches: bool  # on each entry's pattern, as they are not sorted into runs
    reuse_loads: bool

    def body(self) -> list[str]:
        s = self.schedule
        sums = ", ".join(f"sum{f}_{r} = 0" for f, r in product(range(s.filters), range(s.rows)))
        return [
            *self._team(),
            *self._tile(),
            f"{self.numbers.vector(s.cols)} {sums};",
            *self._loops(),
            *(line for f in range(s.filters) for line in self._epilogue(f)),
        ]

    @property
    def runs(self) -> int:
        return 1 if self.switches else len(self.patterns)

    @property
    def _entry_size(self) -> int:
        return len(self.patterns[0]) * self.schedule.filters

    def _team(self) -> list[str]:
        lines = code(f"""
            // The loops' bounds are the work-group's, so all its work-items do equal work.
            __global const int *bound = bounds + get_group_id(1) * {self.runs};
            const int member = get_local_id(1), members = get_local_size(1);
        """)
        if self.schedule.weights == "local":
            lines += code(f"""
                const int first = bound[0] * members * {self._entry_size};
                const int count = bound[{self.runs}] * members * {self._entry_size} - first;
                const int helpers = members * get_local_size(0);
                for (int i = member * get_local_size(0) + get_local_id(0); i < count; i += helpers)
                    staged[i] = {self.numbers.load("weights", "first + i")};
                barrier(CLK_LOCAL_MEM_FENCE);
            """)
        return lines

    def _tile(self) -> list[str]:
        rows, cols = self.schedule.rows, self.schedule.cols
        down, across = (window.stride for window in self.windows)
        return code(f"""
            const int tile = get_global_id(0), filter = firsts[get_global_id(1)];
            if (tile >= tiles || filter < 0) return;
            // A tile that would hang over the edge moves back, and repeats a few outputs.
            const int sample = tile / (tiles_down * tiles_across);
            const int y = min(tile / tiles_across % tiles_down * {rows}, height - {rows});
            const int x = min(tile % tiles_across * {cols}, width - {cols});
            const int corner = source_start + sample * source_sample
                + filter / group_filters * group_channels * source_plane
                + y * {down} * source_row + x * {across};
        """)

    def _loops(self) -> Iterator[str]:
        start = [
            "const int entry = turn * members + member;",
            f"const int at = corner + offsets[{'turn - bound[0]' if self.is_dense else 'entry'}];",
        ]
        if self.switches:
            cases = (
                block(f"case {number}:", [*self._entry(taps), "break;"])
                for number, taps in enumerate(self.patterns)
            )
            bodies = [block("switch (patterns[entry])", [line for case in cases for line in case])]
        else:
            bodies = [self._entry(taps) for taps in self.patterns]
        for run, body in enumerate(bodies):
            head = f"for (int turn = bound[{run}]; turn < bound[{run + 1}]; turn++)"
            yield from block(head, [*start, *body])

    def _entry(self, taps: Taps) -> list[str]:
        """Loads each input once, for all the sums that need it, unless `reuse_loads` is off."""
        s, (down, across) = self.schedule, self.windows
        lines = [f"// Taps {' '.join(f'({y}, {x})' for y, x in taps)}"]
        weights = self._load(lines, "w", range(self._entry_size), self._weights)
        uses = [
            (r, tap, r * down.stride + y * down.dilation, x * across.dilation)
            for r in range(s.rows)
            for tap, (y, x) in enumerate(taps)
        ]
        steps = [col * across.stride for col in range(s.cols)]
        shared: dict[int, dict[int, str]] = {}
        for number, (r, tap, line, left) in enumerate(uses):
            at, cells = f"at + {line} * source_row", [left + step for step in steps]
            if not self.reuse_loads:  # `zero` hides from the driver that two loads are the same
                loaded = self._load(
                    lines, f"in{number}_", cells, self._at(f"{at} + {number} * zero")
                )
            elif not (loaded := shared.get(line, {})):
                wanted = {x + step for _, _, y, x in uses if y == line for step in steps}
                loaded = shared[line] = self._load(lines, f"in{line}_", wanted, self._at(at))
            inputs = self._joined([loaded[cell] for cell in cells])
            for f in range(s.filters):
                lines.append(f"sum{f}_{r} += {weights[tap * s.filters + f]} * {inputs};")
        return lines

    def _load(
        self, lines: list[str], prefix: str, cells: Iterable[int], read: Callable[[int, int], str]
    ) -> dict[int, str]:
        """Adds the widest loads that cover just these cells. Gives an expression for each cell."""
        wanted, found = set(cells), dict[int, str]()
        for cell in (cell for cell in sorted(wanted) if cell not in found):
            width = next(n for n in _VECTOR_WIDTHS if wanted.issuperset(range(cell, cell + n)))
            name = f"{prefix}{cell}"
            lines.append(f"const {self.numbers.vector(width)} {name} = {read(cell, width)};")
            found |= {cell + n: f"{name}.s{n}" if width > 1 else name for n in range(width)}
        return found

    def _weights(self, cell: int, width: int) -> str:
        at = f"entry * {self._entry_size} + {cell}"
        if self.schedule.weights != "local":
            return self.numbers.load("weights", at, width)
        converted = Numbers(self.numbers.computed, self.numbers.computed)
        return converted.load("staged", f"({at} - first)", width)

    def _at(self, line: str) -> Callable[[int, int], str]:
        def read(cell: int, width: int) -> str:
            if self.schedule.inputs == "buffer":
                return self.numbers.load("source", f"{line} + {cell}", width)
            function = f"read_image{self.numbers.computed[0]}"
            return self._joined(
                [f"{function}(source, {line} + {cell + n}).x" for n in range(width)]
            )

        return read

    def _joined(self, parts: list[str]) -> str:
        return f"({self.numbers.vector(len(parts))})({', '.join(parts)})" if parts[1:] else parts[0]

    def _epilogue(self, f: int) -> list[str]:
        """Write the epilogue and the stores, in float whatever the sums were.

        Comparisons let NaN through, as `fmax` would not.
        """
        s, floats, shrink = self.schedule, self.numbers.in_float, 2 if self.pool else 1
        vector = floats.vector(s.cols)

        def place(name: str, r: int) -> str:
            y, x = ("y / 2", "x / 2") if self.pool else ("y", "x")
            return f"{name}_at + ({y} + {r}) * {name}_row + {x}"

        lines = [f"const int plane = filter + {f};"] + [
            f"const int {name}_at = {name}_start + sample * {name}_sample + plane * {name}_plane;"
            for name in (("result",) if self.pool else ("result", "residual"))
        ]
        for r in range(s.rows):
            out, total = f"out{r}", self.numbers.as_floats(f"sum{f}_{r}", s.cols)
            lines.append(f"{vector} {out} = {total} + biases[plane];")
            if not self.pool:
                other = floats.load("residual", place("residual", r), s.cols)
                lines.append(f"if (has_residual) {out} += {other};")
            lines.append(f"{out} = {out} < low ? ({vector})low : {out};")
            lines.append(f"{out} = {out} > high ? ({vector})high : {out};")
        for r in range(0, s.rows, shrink):
            value = f"out{r}"
            if self.pool:
                lines.append(f"{value} = {larger(value, f'out{r + 1}')};")
                even, odd = (f"{value}.{part}" for part in ("even", "odd"))
                value = larger(even, odd)
            lines.append(
                floats.store(value, "result", place("result", r // shrink), s.cols // shrink)
            )
        return block(f"if (filter + {f} < filters)", lines)


def larger(a: str, b: str) -> str:
    return f"({a} > {b} || isnan({a})) ? {a} : {b}"
