"""Shows figures, tables and text in a lesson, and redraws them when a control moves."""

import base64
import html
import inspect
import io
import os
from collections.abc import Callable
from typing import Any, TypeVar

from cocolab.errors import Error

Size = TypeVar("Size")
_DOTS_PER_PIXEL = 2


def scaled(usual: Size, *, smoke: Size) -> Size:
    """`usual`, or else `smoke` in a run that only asks whether the notebook works."""
    return smoke if os.environ.get("COCOLAB_SCALE") == "smoke" else usual


def show(*things: Any) -> None:
    """Displays figures, tables, graphs and text, one below the other."""
    from IPython.display import HTML, display

    display(HTML(_as_html(things)))


def play(view: Callable[..., Any], **controls: Any) -> Any:
    """A widget that shows `view(**values)`, which may be a tuple of things as for `show`.

    A control is a widget, a list to choose from, a bool, or a slider's (least, most, step). It
    starts at the argument's default.
    """
    import ipywidgets as widgets

    parameters, made = inspect.signature(view).parameters, {}
    for name, control in controls.items():
        if not isinstance(control, widgets.Widget):
            control = widgets.interactive.widget_from_abbrev(control, parameters[name].default)
        control.description = control.description or name.replace("_", " ")
        control.style.description_width = "initial"
        if control.has_trait("continuous_update"):
            control.continuous_update = False
        made[name] = control
    panel = widgets.HTML()

    def redraw(change: Any = None) -> None:
        try:
            panel.value = _as_html(view(**{name: made[name].value for name in made}))
        except Error as error:
            panel.value = _as_html(str(error))
        except Exception as error:
            if change is None:
                raise
            panel.value = _as_html(repr(error))  # Jupyter would hide it, and keep the old picture

    for control in made.values():
        control.observe(redraw, "value")
    redraw()
    row = widgets.HBox(list(made.values()), layout={"flex_flow": "row wrap", "grid_gap": "0 24px"})
    return widgets.VBox([row, panel])


def _as_html(thing: Any) -> str:
    if isinstance(thing, tuple):
        return "".join(f"<div>{_as_html(part)}</div>" for part in thing)
    if hasattr(thing, "savefig"):
        dots = 96 * _DOTS_PER_PIXEL
        thing.savefig(png := io.BytesIO(), format="png", dpi=dots, facecolor="white")
        source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        return f'<img src="{source}" width="{96 * thing.get_figwidth():.0f}" alt="A figure">'
    if hasattr(thing, "_repr_svg_"):
        return thing._repr_svg_()
    if hasattr(thing, "_repr_html_"):
        return f'<div class="jp-RenderedHTMLCommon">{thing._repr_html_()}</div>'
    return f'<pre style="line-height: 1.35">{html.escape(str(thing))}</pre>'
