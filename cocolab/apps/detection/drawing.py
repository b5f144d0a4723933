"""Draws boxes on pictures."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from PIL import Image, ImageColor, ImageDraw, ImageFont

from cocolab.apps.detection.boxes import Boxes
from cocolab.apps.media.pictures import split_picture

# The classes of COCO (Lin and others, 2014), in the order of a detector's outputs.
_COCO = """person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light,
    fire hydrant, stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant,
    bear, zebra, giraffe, backpack, umbrella, handbag, tie, suitcase, frisbee, skis, snowboard,
    sports ball, kite, baseball bat, baseball glove, skateboard, surfboard, tennis racket, bottle,
    wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange, broccoli, carrot,
    hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining table, toilet, tv, laptop,
    mouse, remote, keyboard, cell phone, microwave, oven, toaster, sink, refrigerator, book, clock,
    vase, scissors, teddy bear, hair drier, toothbrush"""
COCO_NAMES = tuple(name.strip() for name in _COCO.split(","))

_GOLDEN_ANGLE = 137.5  # degrees of hue, which keep neighbouring classes apart
_GAP = 6  # pixels between the panes


def drawn(picture: Any, boxes: Boxes, names: Sequence[str] = COCO_NAMES) -> Image.Image:
    """A copy of an image or an array, with each box, its class and its score."""
    image = Image.fromarray(split_picture(picture)[0])
    draw, height = ImageDraw.Draw(image), _text_height(image)
    boxes = boxes.best_first()[::-1]  # so that the best lies on top
    for corners, score, kind in zip(boxes.corners, boxes.scores, boxes.classes, strict=True):
        colour = ImageColor.getrgb(f"hsv({kind * _GOLDEN_ANGLE % 360:.0f}, 60%, 100%)")
        draw.rectangle(corners.tolist(), outline=colour, width=max(1, height // 7))
        text = f" {names[kind] if kind < len(names) else kind} {score:.2f} "
        width = draw.textlength(text, _font(height))
        left, top = max(0, min(corners[0], image.width - width)), max(0, corners[1] - 1.3 * height)
        draw.rectangle((left, top, left + width, top + 1.3 * height), fill=colour)
        draw.text((left, top), text, "black", _font(height))
    return image


def side_by_side(
    picture: Any, panes: Mapping[str, Boxes], names: Sequence[str] = COCO_NAMES
) -> Image.Image:
    """The picture with each set of boxes, under that set's title."""
    images = [drawn(picture, boxes, names) for boxes in panes.values()]
    height, step = _text_height(images[0]), images[0].width + _GAP
    strip = Image.new("RGB", (len(images) * step - _GAP, images[0].height + 2 * height))
    for left, title, image in zip(range(0, strip.width, step), panes, images, strict=True):
        strip.paste(image, (left, 2 * height))
        ImageDraw.Draw(strip).text((left + height, height), title, "white", _font(height), "lm")
    return strip


def _text_height(image: Image.Image) -> int:
    return max(10, max(image.size) // 32)


@cache
def _font(height: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(height)
