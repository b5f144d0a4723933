"""Print the applications' quality and speed as Markdown, and draw what they make.

    python -m figures.apps [quality] [speed] [video] [picture]

`quality` and `video` need Set5, imagenet-nips17 and bottle-detection.mp4 under $COCOLAB_DATA.
"""

import argparse
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from PIL import Image
from skimage import color, data, metrics

import cocolab
from cocolab import apps
from cocolab.apps.training.dataset import PictureDataset, as_tensor
from cocolab.apps.training.loop import read_painting
from cocolab.apps.training.style_loss import StyleLoss
from cocolab.explore.bench.rivals import RIVALS
from cocolab.explore.bench.rivals.subject import Subject
from cocolab.measure.agreement import relative_error
from cocolab.measure.timing import cpu_name, race
from cocolab.tuning.records import without_records
from figures.speed import milliseconds, print_headings, print_row

DATA = Path(os.environ.get("COCOLAB_DATA", "."))
# What each network is given, for a frame of 640x360.
SHAPES = {
    "style": (1, 3, 360, 640),
    "colour": (1, 1, 144, 256),
    "super-resolution": (1, 1, 180, 320),
}
THREADS, ROUNDS = 2, 15


def both(name: str) -> dict[str, apps.App]:
    return {"Dense": apps.load(name, pruned=False), "Pruned": apps.load(name)}


def halved(picture: Image.Image) -> Image.Image:
    return picture.resize((picture.width // 2, picture.height // 2), Image.Resampling.BICUBIC)


def greyed(picture: Image.Image) -> Image.Image:
    return picture.convert("L").convert("RGB")


def quality() -> None:
    """Through the whole compiled application, from bytes to bytes."""
    print_headings("Measure", "Without a network", "Dense", "Pruned")
    dataset, forms = (
        PictureDataset(DATA / "super-resolution" / "Set5"),
        both("super-resolution").values(),
    )
    decibels = []
    for whole in map(dataset.picture, dataset.names):
        small = halved(whole)
        made = small.resize(whole.size, Image.Resampling.BICUBIC), *(app(small) for app in forms)
        true, *lumas = (color.rgb2ycbcr(np.array(x))[2:-2, 2:-2, 0] for x in (whole, *made))
        decibels.append([metrics.peak_signal_noise_ratio(true, y, data_range=255) for y in lumas])
    print_row("Set5 at 2x, dB", *(f"{mean:.2f}" for mean in np.mean(decibels, 0)))

    dataset = PictureDataset(DATA / "imagenet-nips17" / "imagenet-nips17.tar", hold_out=10)
    photographs, forms = list(map(dataset.picture, dataset.held_out)), both("colour").values()
    tint = np.mean([chroma(dataset.picture(name)).mean((0, 1)) for name in dataset.names], 0)
    squares = []
    for true in photographs:
        guesses = 0, tint, *(chroma(app(greyed(true))) for app in forms)
        squares.append([np.square(chroma(true) - guess).sum(2) for guess in guesses])
    by_guess = np.moveaxis(squares, 1, 0).reshape(4, -1)
    errors = {"root mean square": by_guess.mean(1) ** 0.5, "mean": np.sqrt(by_guess).mean(1)}
    for kind, (grey, tinted, *ours) in errors.items():
        cells = (f"{error:.1f} ({error / grey - 1:+.1%})" for error in ours)
        print_row(f"Chroma error, {kind}", f"{grey:.1f} grey, {tinted:.1f} tinted", *cells)

    loss = StyleLoss(read_painting(DATA / "paintings" / "starry_night.jpg"))
    losses = []
    for app in (lambda picture: picture, *both("style").values()):
        torch.manual_seed(0)
        pairs = ((as_tensor(app(true)), as_tensor(true)) for true in photographs)
        losses.append(statistics.fmean(loss(*pair).item() for pair in pairs))
    print_row("Style loss", *(f"{each:.2f}" for each in losses))


def chroma(picture: Image.Image) -> np.ndarray:
    return color.rgb2lab(np.array(picture))[..., 1:]


def speed() -> None:
    times = "ONNX Runtime", "OpenVINO", "cocolab, dense", "cocolab, pruned"
    print_headings("Network", "GFLOPs", *times, "Beside ONNX Runtime")
    for name, shape in SHAPES.items():
        x, (dense, pruned) = torch.rand(shape), (app.network for app in both(name).values())
        subject = Subject(dense, x)
        rivals = (RIVALS[rival].load(subject, THREADS) for rival in ("onnxruntime", "openvino"))
        ours = (partial(cocolab.compile(net, x, threads=THREADS), x) for net in (dense, pruned))
        contenders = dict(zip(times, (*rivals, *ours), strict=True))
        for (entry, run), net in zip(contenders.items(), [dense] * 3 + [pruned], strict=True):
            if not relative_error(run(), net(x)) < 1e-3:
                raise RuntimeError(f"{entry} gives another answer than torch for {name}.")
        taken = list(race(contenders, ROUNDS).values())
        work = " to ".join(f"{cocolab.flops(net, x) / 1e9:.2f}" for net in (dense, pruned))
        print_row(
            name, work, *map(milliseconds, taken), f"{taken[0].median / taken[3].median:.1f}x"
        )


def video() -> None:
    """From an H.264 file to another, whose frames are 640x360."""
    print_headings(
        "Application", "Frames a second", "Decode, ms", "Process", "Encode", "Dense, fps"
    )
    for name in apps.NAMES:
        size = (320, 180) if name == "super-resolution" else None
        with tempfile.TemporaryDirectory() as folder:
            clip, result = DATA / "video" / "bottle-detection.mp4", Path(folder, "result.mp4")
            dense, pruned = (app.convert(clip, result, size=size) for app in both(name).values())
        stages = (f"{1e3 * each:.1f}" for each in (pruned.decode, pruned.process, pruned.encode))
        print_row(name, f"{pruned.fps:.0f}", *stages, f"{dense.fps:.0f}")


def picture() -> None:
    coffee, cat, face = map(Image.fromarray, (data.coffee(), data.chelsea(), data.astronaut()))
    small = halved(face.crop((135, 60, 315, 180)))
    inputs = {"style": coffee, "colour": greyed(cat), "super-resolution": small}
    figure, grid = plt.subplots(3, 3, figsize=(11, 7.9), layout="constrained")
    for row, (name, given) in zip(grid, inputs.items(), strict=True):
        before = {"Bicubic": small.resize((180, 120))} if given is small else {"Input": given}
        shown = before | {form: app(given) for form, app in both(name).items()}
        for axes, (title, each) in zip(row, shown.items(), strict=True):
            axes.imshow(each, interpolation="antialiased")
            axes.set(xticks=[], yticks=[], title=title)
        row[0].set_ylabel(name)
    figure.savefig(Path(__file__).with_name("apps.jpg"), dpi=130, pil_kwargs={"quality": 90})


if __name__ == "__main__":
    parts = {part.__name__: part for part in (quality, speed, video, picture)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)!r}")
    print(cpu_name())
    with torch.no_grad(), without_records():
        for part in given.parts or parts:
            parts[part]()
