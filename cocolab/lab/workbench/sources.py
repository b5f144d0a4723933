"""Which network and data a workbench studies, each given as an object or by name."""

import copy
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import ipywidgets as widgets

from cocolab.errors import InputError
from cocolab.explore.study.splits import calibration_data, split_for_calibration
from cocolab.explore.study.study import Study
from cocolab.lab.page import explained, text
from cocolab.zoo import load_dataset, load_model, preprocessing_for
from cocolab.zoo.data.classes import ORDERS, as_typed
from cocolab.zoo.datasets import is_text
from cocolab.zoo.preprocessing import BY_NAME

DEFAULT_MODEL, DEFAULT_DATA = "fashion-vgg", "fashion-mnist-sample"
# Few enough for calibration and scoring to answer before the user lets go of the slider.
DEFAULT_SCORED, DEFAULT_CALIBRATED = 1000, 96
TEXT_WINDOWS = 32  # likewise, since each is a whole run of a language model

_SUGGESTIONS = {
    "model": (
        DEFAULT_MODEL,
        "digits-gru",
        "distilbert/distilgpt2",
        "timm/resnet18.a1_in1k",
        "timm/resnet50.a1_in1k",
        "vgg16-convs",
    ),
    "weights": (),
    "data": (DEFAULT_DATA, "fsdd", "ptb", "tinyshakespeare", "fashion-mnist", "cifar10"),
    "calibration": (),
    "preprocessing": tuple(BY_NAME),
    "classes": ORDERS,
}
_HINTS = {
    "model": "A zoo name, timm/NAME, torchvision/NAME, a hub id, an .onnx file or file.py:factory.",
    "weights": "A checkpoint's path, if the network needs one.",
    "data": "To score on: a name, a folder, a tar, an .npz or a .txt.",
    "calibration": "To calibrate on. Empty: the data's train split, or a part.",
    "preprocessing": "As in training. Empty: the network's own.",
    "classes": "In the outputs' order: cat,dog; or sorted; or numbers.",
}


def is_name(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _from_the_start(source: Any) -> Any:
    return copy.copy(source) if isinstance(source, Iterator) else source


@dataclass(frozen=True)
class Sources:
    model: Any
    data: Any
    calibration: Any = None
    weights: Any = None
    preprocessing: Any = None
    classes: Any = None

    @classmethod
    def given(
        cls, model: Any, data: Any, calibration: Any, preprocessing: Any = None, classes: Any = None
    ) -> "Sources":
        """The sources as they were passed.

        A stream remembers what it gave, since loading may be cancelled and begun again.
        """
        data, calibration = (
            itertools.tee(source, 1)[0] if isinstance(source, Iterator) else source
            for source in (data, calibration)
        )
        return cls(model, data, calibration, preprocessing=preprocessing, classes=classes)

    def usual_method(self, *, suits_data_free: bool = False) -> str:
        """The method to start with. Magnitude would cost a trained network most of its accuracy."""
        if self.calibration is not None or is_name(self.data):
            return "calibrate"
        return "data-free" if suits_data_free else "magnitude"

    def study(self, **options: Any) -> Study:
        """The study of these, with whatever is given by name loaded. `options` are the study's."""
        if self.data is None:
            raise InputError("A network needs data to be scored on. Give it under Data.")
        data, calibration = _from_the_start(self.data), _from_the_start(self.calibration)
        if is_name(model := self.model):
            model = load_model(model, weights=self.weights)
        elif self.weights is not None:
            raise InputError(
                "Weights are loaded only into a network that is given by name. Name it under "
                "Data, or load them into your module before you pass it."
            )
        if is_name(named := data if is_name(data) else calibration):
            reading: dict[str, Any] = {
                "transform": preprocessing_for(model, named, self.preprocessing),
                "classes": as_typed(self.classes),
            }
        elif self.preprocessing is not None or self.classes is not None:
            raise InputError(
                "Preprocessing and classes apply only to data that is given by name. Name it "
                "under Data, or give them to load_dataset."
            )
        if is_name(data):
            data = load_dataset(data, **reading).for_network(model)
            if calibration is None or is_name(calibration):
                calibration, data, _ = split_for_calibration(
                    data, self.data, calibration, model, **reading
                )
        elif is_name(calibration):
            calibration = calibration_data(calibration, model, **reading)
        if is_name(self.data) and self.data == DEFAULT_DATA and self.calibration is None:
            options["samples"] = options["samples"] or DEFAULT_SCORED
            options["calibration_samples"] = options["calibration_samples"] or DEFAULT_CALIBRATED
        if is_text(self.data):
            for name in ("samples", "calibration_samples"):
                options[name] = options[name] or TEXT_WINDOWS
        return Study(model, data, calibration=calibration, **options)


class SourceForm(widgets.VBox):
    """The Data tab. A box left empty keeps the object that was passed in, if there was one."""

    def __init__(self, given: Sources, load: Callable[[Sources], None]) -> None:
        self._given, self.boxes = given, {}
        for name, suggestions in _SUGGESTIONS.items():
            source = getattr(given, name)
            self.boxes[name] = widgets.Combobox(
                value=os.fspath(source) if is_name(source) else "",
                placeholder="" if is_name(source) or source is None else "(the object passed in)",
                options=suggestions,
                description=name,
                style={"description_width": "106px"},  # room for "preprocessing"
            )
        self.load = widgets.Button(description="Load", button_style="primary")
        self.load.on_click(lambda _: load(self._typed()))
        note = "Workbench(..., preprocessing=) also takes your own."
        rows = [explained(box, _HINTS[name]) for name, box in self.boxes.items()]
        super().__init__([*rows, self.load, widgets.HTML(text(note, "coco-hint"))])

    def _typed(self) -> Sources:
        typed = {}
        for name, box in self.boxes.items():
            earlier = getattr(self._given, name)
            # A file manager's "copy as path" adds the quotes.
            typed[name] = box.value.strip().strip("\"'") or (None if is_name(earlier) else earlier)
        return replace(self._given, **typed)
