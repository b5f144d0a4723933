"""`cocolab app`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from tqdm.auto import tqdm
from typer import Argument, Option

from cocolab.cli import console
from cocolab.cli.groups import FlagOptions, with_groups
from cocolab.errors import InputError
from cocolab.support.files import require_writable

if TYPE_CHECKING:
    from cocolab.apps.frames import Frame

app = typer.Typer(
    help="Style transfer, colouring and super-resolution, on pictures, video and cameras.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

PURPOSES = {
    "style": "Repaint a picture or video in the style of a painting.",
    "colour": "Colour a grey picture or video.",
    "super-resolution": "Enlarge a picture or video.",
}
_CHARTS = (".png", ".svg", ".pdf")


@with_groups
def run(
    context: typer.Context,
    source: Annotated[
        str | None,
        Argument(
            help="A picture, a folder of them, a video, a camera's number or a stream's address. "
            "By default, a sample picture."
        ),
    ] = None,
    output: Annotated[
        str | None,
        Option("--output", "-o", help="The picture, video or folder to write."),
    ] = None,
    model: Annotated[
        Path | None,
        Option(help="Weights from `train`, an .onnx or .coco file, or file.py:factory."),
    ] = None,
    scale: Annotated[float, Option(help="The value of white for that model: 1 or 255.")] = 1.0,
    dense: Annotated[bool, Option("--dense", help="Run the unpruned network.")] = False,
    size: Annotated[
        str | None, Option(metavar="WxH", help="Scale the input to fit in this, such as 640x360.")
    ] = None,
    frames: Annotated[int | None, Option(help="Stop after so many frames.")] = None,
    seconds: Annotated[float | None, Option(help="Stop after so much of the video.")] = None,
    fps: Annotated[
        float | None, Option(help="For a video made of pictures. By default 30.")
    ] = None,
    quality: Annotated[str, Option(help="Of the encoding: fast, good or best.")] = "fast",
    live: Annotated[
        bool | None, Option(help="Drop frames that would be late. By default, for cameras.")
    ] = None,
    chart: Annotated[
        Path | None, Option(help="Draw where a frame's time goes, as .png, .svg or .pdf.")
    ] = None,
    *,
    flags: FlagOptions,
) -> None:
    from cocolab import apps
    from cocolab.apps.media import convert
    from cocolab.apps.media.samples import sample_picture

    name = str(context.info_name)
    output = _output(name, source, output)
    _check_chart(chart, source, output)
    limits: dict[str, Any] = {"size": _size(size), "frames": frames, "seconds": seconds}
    application = apps.load(name, model=model, pruned=not dense, scale=scale, **flags)
    latest: list[Frame] = []

    def process(frame: "Frame") -> "Frame":
        latest[:] = [frame]
        return application.process(frame)

    given = sample_picture(name) if source is None else source
    report = convert(process, given, output, fps=fps, quality=quality, live=live, **limits)
    console.say(f"{report}\nWrote {output}.")
    if chart is not None:
        from cocolab.apps.media.chart import save_chart, time_chart

        save_chart(time_chart(report, application.profile(latest[0]), title=name), chart)
        console.say(f"Wrote {chart}.")


for _name, _purpose in PURPOSES.items():
    app.command(_name, help=_purpose)(run)


@app.command()
def train(
    name: Annotated[str, Argument(help=f"One of {', '.join(PURPOSES)}.")],
    pictures: Annotated[Path, Argument(help="A folder or a tar of photographs.")],
    output: Annotated[Path, Option("--output", "-o", help="The .safetensors file to write.")],
    style: Annotated[Path | None, Option(help="The painting, for style.")] = None,
    steps: Annotated[int | None, Option(help="For the dense and for the pruned network.")] = None,
    batch_size: Annotated[int | None, Option(help="Crops in a step.")] = None,
    hold_out: Annotated[int, Option(help="With 10, every tenth picture is left out.")] = 0,
    device: Annotated[str, Option(help="Where to train, such as cuda.")] = "cpu",
    seed: Annotated[int, Option(help="For the first weights and the crops.")] = 0,
) -> None:
    """Train and prune an application on your pictures. Run it again to resume."""
    from cocolab import apps

    require_writable(output, pictures, style)
    how: dict[str, Any] = {"style": style, "steps": steps, "batch_size": batch_size}
    how |= {"hold_out": hold_out, "device": device, "seed": seed}
    with tqdm(desc="Training", unit="step", delay=1, disable=None) as bar:

        def report(step: int, total: int, loss: float) -> None:
            bar.total = total
            bar.set_postfix(loss=f"{loss:.4g}", refresh=False)
            bar.update(step - bar.n)

        apps.train(name, pictures, output=output, report=report, **how)
    console.say(f"Wrote {output}. Give it to `cocolab app {name}` as --model.")


def _output(name: str, source: str | None, output: str | None) -> str:
    if output is None and source is not None:
        raise InputError("Say where the result goes, as in -o result.mp4 or -o result.png.")
    if output is None and Path(f"{name}.png").exists():
        raise InputError(f"{name}.png exists. Replace it with -o {name}.png, or name another.")
    return f"{name}.png" if output is None else output


def _size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (sides := re.fullmatch(r"(\d{1,9})[xX](\d{1,9})", text)):
        raise InputError(f"--size takes a width and a height, such as 640x360, not {text!r}.")
    return int(sides[1]), int(sides[2])


def _check_chart(chart: Path | None, source: str | None, output: str) -> None:
    if chart is None:
        return
    if chart.suffix.lower() not in _CHARTS:
        raise InputError(f"A chart's name ends in one of {', '.join(_CHARTS)}, unlike {chart}.")
    if chart.resolve() == Path(output).resolve():
        raise InputError(f"The chart and the result would both be {chart}. Name another.")
    require_writable(chart, source)
