"""Photograph every tab of the workbench at 1366x768, in the light and the dark theme.

    python -m figures.screenshots FOLDER

`workbench.png` and `inside.png` here are `light-results.png` and `dark-kernels.png`, cropped.
"""

import sys
import tempfile
from pathlib import Path

from tests.lab.jupyter import server, workbench

TABS = {
    "Results": "Prune",
    "Kernels": "Patterns",
    "Storage": "Layer",
    "Code": "Compile",
    "Profile": "Data",
    "History": "Prune",
}


def photograph(theme: str, folder: Path) -> None:
    with (
        tempfile.TemporaryDirectory() as home,
        server(Path(home), f"JupyterLab {theme.title()}") as address,
        workbench(*address) as lab,
    ):
        for share in (0, 0.45, 0.3, 0.18):
            lab.drag("connectivity", share)
            lab.settle()
        for view, controls in TABS.items():
            lab.open(controls)
            lab.open(view)
            lab.settle()
            lab.page.screenshot(path=folder / f"{theme}-{view.lower()}.png")


if __name__ == "__main__":
    for name in sys.argv[2:] or ("light", "dark"):
        photograph(name, Path(sys.argv[1]))
