import os
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import cocolab
from cocolab.apps import Clip
from cocolab.apps.detection import COCO_NAMES, Boxes, Yolox, drawn, matches, side_by_side
from cocolab.apps.detection.boxes import average_precision, overlaps, without_duplicates

SMALL = Yolox(size=64)  # 8x8, 4x4 and 2x2 anchors
NEAR, FAR, ELSEWHERE = [0, 0, 10, 10], [20, 20, 30, 30], [50, 50, 60, 60]


def boxes_of(corners, scores=None, classes=None):
    scores = np.ones(len(corners)) if scores is None else np.array(scores)
    classes = np.zeros(len(corners), int) if classes is None else np.array(classes)
    return Boxes(np.array(corners, float).reshape(-1, 4), scores, classes)


def output_with(anchor, offsets=(0.5, 0.5, 1, 1), chance=0.9, kind=2):
    """An output of three classes, with one object."""
    output = torch.randn(84, 8)
    output[:, 4:] = 0.01
    output[anchor, :5], output[anchor, 5 + kind] = torch.tensor([*offsets, chance]), 0.8
    return output


def session_for(model):
    return pytest.importorskip("onnxruntime").InferenceSession(model)


def shared(name):
    path = Path(os.environ.get("COCOLAB_DATA", ""), name)
    return path if path.is_file() else pytest.skip(f"needs {name} under $COCOLAB_DATA")


@pytest.mark.parametrize("overlap", [0.1, 0.45, 0.7])
def test_suppression_keeps_what_onnx_runtimes_does(overlap):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        g (float[1, N, 4] boxes, float[1, 1, N] scores, float overlap) => (int64[K, 3] kept) {
            most = Constant <value_int = 1000> ()
            kept = NonMaxSuppression(boxes, scores, most, overlap)
        }""")
    chance = np.random.default_rng(0)
    low, scores = 60 * chance.random((300, 2), "f"), chance.random(300, "f")
    corners = np.hstack([low, low + 10 + 20 * chance.random((300, 2), "f")])
    given = {
        "boxes": corners[None],
        "scores": scores[None, None],
        "overlap": np.array(overlap, "f"),
    }
    wanted = session_for(model.SerializeToString()).run(None, given)[0][:, 2]
    assert 5 < len(wanted) < 290
    kept = without_duplicates(Boxes(corners, scores, np.arange(300)), overlap)
    assert kept.classes.tolist() == wanted.tolist()


def test_a_match_has_the_class_and_half_the_union_and_the_best_box_takes_it():
    found = boxes_of([NEAR, [0, 0, 10, 6], FAR, [50, 50, 60, 54]], [0.5, 0.9, 1, 1], [0, 0, 1, 0])
    assert matches(found, boxes_of([NEAR, FAR, ELSEWHERE])).tolist() == [False, True, False, False]
    assert not matches(found, boxes_of([])).any()


def test_average_precision_ranks_all_pictures_together():
    """By score: hit, miss, miss, hit, hit, of four wanted. The second hit's 2/4 rises to 3/5."""
    found = [boxes_of([NEAR, FAR, NEAR], [0.9, 0.5, 0.8]), boxes_of([FAR, NEAR], [0.7, 0.6])]
    wanted = [boxes_of([NEAR, FAR]), boxes_of([NEAR, ELSEWHERE])]
    assert average_precision(found, wanted) == pytest.approx((1 + 0.6 + 0.6) / 4)
    assert average_precision([boxes_of([])] * 2, wanted) == 0
    assert np.isnan(average_precision(found, [boxes_of([])] * 2))


def test_a_picture_lies_at_the_top_left_in_bgr():
    prepared = SMALL.prepared(Image.new("RGB", (200, 100), (250, 20, 3)))
    assert prepared.shape == (3, 64, 64) and prepared.dtype == torch.float32
    assert (prepared[:, :32] == torch.tensor([3, 20, 250])[:, None, None]).all()
    assert (prepared[:, 32:] == 114).all()


def test_an_anchor_becomes_a_box_in_the_pictures_pixels():
    output = output_with(64 + 4 + 2, (0.5, 0.25, np.log(2), 0))  # stride 16, row 1, column 2
    box = SMALL.boxes(output)
    assert box.corners == pytest.approx(np.array([[24, 12, 56, 28]]))
    assert (box.scores.tolist(), box.classes.tolist()) == (pytest.approx([0.72]), [2])
    cut = SMALL.boxes(output[None], (640, 240))
    assert cut.corners == pytest.approx(np.array([[240, 120, 560, 240]]))
    assert len(Yolox(64, score=0.75).boxes(output)) == 0


def test_agreement_counts_boxes_and_nothing_else():
    def agreement(**changes):
        return SMALL.agreement(torch.stack([output_with(9), output_with(70, **changes)]), dense)

    dense = torch.stack([output_with(9), output_with(70)])
    assert agreement() == agreement(chance=0.25) == 1  # though all empty anchors differ
    assert agreement(chance=0.1) == agreement(kind=0) == agreement(offsets=(2, 2, 1, 1)) == 0.5


def test_only_an_objects_own_outputs_are_important():
    factors = SMALL.agreement.importance(output_with(9)[None])[0]
    assert factors[9, [0, 1, 2, 3, 4, 7]].min() > 0.3
    factors[9, [0, 1, 2, 3, 4, 7]] = 0
    assert factors.max() < 0.03


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Yolox(size=100), "multiple of 32"),
        (lambda: Yolox(score=30), "between 0 and 1"),
        (lambda: Yolox().boxes(output_with(0)), r"gives \[3549, 5 \+ classes\]"),
        (lambda: SMALL.prepared("photo.jpg"), "A picture is"),
    ],
)
def test_bad_input_is_refused(call, cause):
    with pytest.raises(cocolab.Error, match=cause):
        call()


def test_each_pane_has_its_own_boxes():
    picture, box = np.zeros((100, 200, 3), np.uint8), boxes_of([[40, 30, 150, 80]], classes=[99])
    pane = np.asarray(drawn(picture, box))
    assert pane[30:81, [40, 150]].any(-1).all() and pane[[30, 80], 40:151].any(-1).all()
    assert not pane[35:75, 45:145].any() and not picture.any()
    strip = np.asarray(side_by_side(picture, {"None": boxes_of([]), "One": box}))
    assert not strip[-100:, :200].any() and (strip[-100:, -200:] == pane).all()
    assert strip[:-100, :200].any()


def test_yolox_finds_the_cars():
    """The asphalt is dark and grey, so a white and a red car show by their pixels."""
    session = session_for(shared("onnx-detectors/yolox_nano.onnx"))
    frames = Clip.read(shared("video/car-detection.mp4"), size=(384, 216), frames=225).frames
    white, red = frames[80].astype(int), frames[224].astype(int)
    cars = (white.min(-1) > 200) & (np.arange(384) < 250), red[..., 0] > red[..., 1] + 50
    for frame, is_car in zip((frames[80], frames[224]), cars, strict=True):
        output = session.run(None, {"images": Yolox().prepared(frame)[None].numpy()})[0]
        car = np.percentile(np.argwhere(is_car)[:, ::-1], [0.5, 99.5], axis=0)
        assert overlaps(boxes_of([car]), Yolox().boxes(output, (384, 216)))[0, 0] > 0.7


def test_yolox_names_a_cat_and_a_cup():
    from skimage import data

    session = session_for(shared("onnx-detectors/yolox_nano.onnx"))
    for picture, name in (data.chelsea(), "cat"), (data.coffee(), "cup"):
        output = session.run(None, {"images": Yolox().prepared(picture)[None].numpy()})[0]
        assert name in [COCO_NAMES[kind] for kind in Yolox().boxes(output).classes]
    assert len(COCO_NAMES) == output.shape[-1] - 5
