"""What FKW's index saves over CSR's, on VGG-16's convolutions (PatDNN's Figure 16)."""

import warnings
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from cocolab.explore.tradeoff import add_legend, name_axes, new_figure
from cocolab.papers.drawing import grouped_bars
from cocolab.papers.result import Findings, Result
from cocolab.papers.runs import Run
from cocolab.papers.verdicts import Claim
from cocolab.pruning import Recipe, prune
from cocolab.storage import Csr, Fkw
from cocolab.zoo import load_model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SAVING = Claim("%", neutral=0)
FORMS = {"wide": "CSR, 32-bit index", "csr": "CSR, narrowest index", "fkw": "FKW"}


def index_bytes(weights: list[np.ndarray]) -> dict[str, int]:
    """Of each of `FORMS`, and the bytes of the values themselves."""
    rows = [Csr.from_dense(weight) for weight in weights]
    return {
        "wide": sum(4 * (form.offset.size + form.index.size) for form in rows),
        "csr": sum(form.index_bytes for form in rows),
        "fkw": sum(Fkw.from_dense(weight).index_bytes for weight in weights),
        "values": sum(form.weight.nbytes for form in rows),
    }


def _pruned_bytes(network: str, connectivity: float) -> dict[str, int]:
    with warnings.catch_warnings(action="ignore"):
        pruned = prune(load_model(network), Recipe(connectivity=connectivity))
    return index_bytes([w.detach().numpy() for w in pruned.parameters() if w.ndim == 4])


def fkw_against_csr(run: Run) -> Findings:
    network = run.pick(smoke="fashion-vgg", quick="vgg16-convs", full="vgg16-convs")
    lines, sizes = [], {}
    for rate in (3.6, 8):
        size = sizes[f"{rate:g}"] = run.step(f"{rate}", partial(_pruned_bytes, network, rate))
        for form in ("wide", "csr"):
            what = f"Index saved over {FORMS[form]}, connectivity {rate:g}"
            saved = 100 * (1 - size["fkw"] / size[form])
            lines.append(SAVING.judge(what, None, saved, setup=f"{network}, 8 patterns"))
    return Findings(lines, data=sizes)


def draw(findings: Findings) -> "Figure":
    figure, axes = new_figure(6.5, 3.6)
    sizes = findings.data
    series = {name: [size[form] / 1e6 for size in sizes.values()] for form, name in FORMS.items()}
    grouped_bars(axes, list(sizes), series)
    name_axes(axes, "Connectivity rate", "Index (MB)", findings.lines[0].setup)
    add_legend(axes, loc="upper right")
    return figure


FKW_AGAINST_CSR = Result("fkw-against-csr", "FKW's index against CSR's", fkw_against_csr, draw)
