"""Photograph the widgets at 1366x768, in the light and the dark theme.

    python -m figures.screenshots FOLDER [workbench] [accelerate] [training] [rewrites] [mlgo]
        [apps] [light] [dark]

`workbench.png` and `inside.png` here are `light-results.png` and `dark-kernels.png`, cropped.
`rewrites.png` is `light-rewrites.png`, and `training.png` is `light-training.png`.
`mlgo.png` is `light-mlgo.png`, and `player.png` is `light-player.png`.
"""

import re
import sys
import tempfile
from collections.abc import Collection
from itertools import product
from pathlib import Path

from tests.lab.jupyter import PATIENCE_MS, Lab, notebook, server

TABS = {
    "Results": "Prune",
    "Kernels": "Patterns",
    "Storage": "Layer",
    "Code": "Compile",
    "Profile": "Data",
    "History": "Prune",
}


def photograph_workbench(lab: Lab, theme: str, folder: Path) -> None:
    for share in (0, 0.45, 0.3, 0.18):
        lab.drag("connectivity", share)
        lab.settle()
    for view, controls in TABS.items():
        lab.open(controls)
        lab.open(view)
        lab.settle()
        lab.page.screenshot(path=folder / f"{theme}-{view.lower()}.png")


def photograph_accelerate(lab: Lab, theme: str, folder: Path) -> None:
    bench = lab.page.locator(".coco")
    lab.open("Accelerate")
    lab.press("Accelerate")
    lab.page.locator(".coco-findings").wait_for(timeout=5 * PATIENCE_MS)
    lab.settle()
    bench.screenshot(path=folder / f"{theme}-accelerate.png")
    lab.page.locator(".coco-findings tr").last.scroll_into_view_if_needed()
    bench.screenshot(path=folder / f"{theme}-accelerated-layers.png")
    lab.open("Layer")
    lab.open("Results")
    bench.screenshot(path=folder / f"{theme}-accelerated-results.png")


def photograph_training(lab: Lab, theme: str, folder: Path) -> None:
    lab.open("Training")
    lab.press("Train")
    lab.page.get_by_text(re.compile(r"Step \d\d of")).wait_for()
    lab.press("Stop")
    lab.page.get_by_text("Stopped.").wait_for()
    lab.page.screenshot(path=folder / f"{theme}-stopped.png")
    lab.press("Resume")
    lab.page.get_by_text("Finished.").wait_for()
    lab.page.locator(".coco").screenshot(path=folder / f"{theme}-training.png")


def photograph_rewrites(lab: Lab, theme: str, folder: Path) -> None:
    explorer = lab.page.locator(".coco")
    explorer.screenshot(path=folder / f"{theme}-all-steps.png")
    explorer.locator("option", has_text=". reorder_matrix_chain").click()
    lab.settle()
    explorer.screenshot(path=folder / f"{theme}-rewrites.png")
    lab.open("Rules")
    explorer.locator(".jupyter-widget-Collapse-header", has_text="identities").click()
    lab.press("Previous")
    lab.settle()
    explorer.screenshot(path=folder / f"{theme}-rules.png")


def photograph_mlgo(lab: Lab, theme: str, folder: Path) -> None:
    def play(explorer: int, view: str, *clicks: str) -> None:
        panel = lab.page.locator(".coco").nth(explorer)
        for words in clicks:
            panel.get_by_text(words, exact=True).first.click()
            lab.page.wait_for_timeout(1000)
        panel.screenshot(path=folder / f"{theme}-{view}.png")

    play(0, "mlgo", "Inline", "Inline", "Keep the call", "Keep the call", "Inline")
    play(0, "mlgo-sizes", "Inline", "Finish as LLVM")
    lab.run_cell(1)
    play(1, "mlgo-eviction", "Follow LLVM", "Follow LLVM")
    play(1, "mlgo-ranges", "Live ranges")
    play(1, "mlgo-spills", "rbx", "Finish as LLVM")


def photograph_apps(lab: Lab, theme: str, folder: Path) -> None:
    player = lab.page.locator(".coco")
    player.locator(".coco-times svg").wait_for()
    lab.press("Play")
    lab.page.wait_for_timeout(2000)
    lab.press("Pause")
    player.screenshot(path=folder / f"{theme}-player.png")
    player.locator("select").select_option(label="super-resolution")
    player.get_by_label("Zoom in").check()
    lab.settle()
    lab.page.screenshot(path=folder / f"{theme}-player-zoomed.png")


# The notebook to open, and what to do in it.
SCENES = {
    "workbench": ("workbench", photograph_workbench),
    "accelerate": ("workbench", photograph_accelerate),
    "training": ("workbench", photograph_training),
    "rewrites": ("rewrites", photograph_rewrites),
    "mlgo": ("mlgo", photograph_mlgo),
    "apps": ("apps", photograph_apps),
}


def chosen(names: Collection[str]) -> Collection[str]:
    return [name for name in names if name in sys.argv[2:]] or names


if __name__ == "__main__":
    for theme, name in product(chosen(("light", "dark")), chosen(SCENES)):
        opened, photograph = SCENES[name]
        with (
            tempfile.TemporaryDirectory() as home,
            server(Path(home), f"JupyterLab {theme.title()}") as address,
            notebook(*address, opened) as lab,
        ):
            photograph(lab, theme, Path(sys.argv[1]))
