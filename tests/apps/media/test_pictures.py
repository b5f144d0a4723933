import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps, ImageSequence

from cocolab import Error
from cocolab.apps.media import convert, destinations, process_picture
from tests.apps.media.clips import assert_alike, doubled, read_clip, same, scene, write_clip

IMAGE = Image.fromarray(scene(width=33, height=21))


def swapped_profile():
    """sRGB with its red and blue primaries exchanged."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")


def pages_of(path):
    with Image.open(path) as image:
        pages = [(p.convert("RGBA"), p.info.get("duration")) for p in ImageSequence.Iterator(image)]
        return [np.asarray(page) for page, _ in pages], [time for _, time in pages], image.info


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "RGBX", "CMYK", "YCbCr", "HSV"])
def test_every_mode_reaches_the_process_as_rgb(mode):
    image = IMAGE.convert(mode)
    result = process_picture(doubled, image)
    assert result.mode == "RGB"
    assert np.array_equal(result, doubled(np.asarray(image.convert("RGB"))))


@pytest.mark.parametrize(
    ("dtype", "white"), [("uint8", 255), ("uint16", 65535), (">u2", 65535), ("f2", 1), ("f8", 1)]
)
@pytest.mark.parametrize("channels", [0, 1, 2, 3, 4])
def test_an_array_comes_back_in_its_own_type(dtype, white, channels):
    levels = np.random.default_rng(0).integers(1, 256, (5, 3, channels or 1))
    array = (levels * white / 255).astype(dtype)
    given = array if channels else array[..., 0]
    result = process_picture(lambda rgb: 255 - rgb, given)
    assert result.dtype == dtype and result.shape == (5, 3, 4 if channels in (2, 4) else 3)
    colours = levels[..., :3] if channels > 2 else levels[..., :1].repeat(3, 2)
    assert np.array_equal(np.rint(result[..., :3].astype(float) * 255 / white), 255 - colours)
    if channels in (2, 4):
        assert np.allclose(result[..., 3], array[..., -1], rtol=1e-6)


@pytest.mark.parametrize("name", ["deep.png", "deep.tif", "deep.pgm"])
def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path, name):
    grey = scene()[..., 0]
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / name)
    assert np.array_equal(np.asarray(process_picture(same, tmp_path / name))[..., 1], grey)


def test_alpha_grows_with_the_picture_and_hidden_colours_do_not_matter():
    def blurred(rgb):
        return doubled(rgb // 2 + np.roll(rgb, 1, 1) // 2)

    results = []
    for hidden in (0, 255):
        rgba = np.full((8, 12, 4), (200, 100, 50, 255), np.uint8)
        rgba[:, :6] = hidden, hidden, hidden, 0
        results.append(np.asarray(process_picture(blurred, Image.fromarray(rgba))))
    assert np.array_equal(*results)
    assert_alike(results[0][:, 12:14, :3], np.full((16, 2, 3), (200, 100, 50)))
    assert_alike(results[0][..., 3], Image.fromarray(rgba[..., 3]).resize((24, 16)), 0.5)


def test_a_palettes_transparent_colour_becomes_alpha(tmp_path):
    palette = IMAGE.quantize(4)
    palette.save(tmp_path / "in.png", transparency=1)
    alpha = np.asarray(process_picture(same, tmp_path / "in.png"))[..., 3]
    assert np.array_equal(alpha == 0, np.asarray(palette) == 1)


@pytest.mark.parametrize("name", ["in.jpg", "in.tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(tmp_path, orientation, name):
    exif = Image.Exif()
    exif[0x0112] = orientation
    IMAGE.save(tmp_path / name, exif=exif)
    convert(same, tmp_path / name, tmp_path / "out.png")
    with Image.open(tmp_path / name) as image, Image.open(tmp_path / "out.png") as result:
        assert np.array_equal(process_picture(same, image), result)
        assert np.array_equal(ImageOps.exif_transpose(result), ImageOps.exif_transpose(image))
        assert result.size == ((21, 33) if orientation > 4 else (33, 21))


def test_a_profile_is_kept_where_it_can_be_and_applied_elsewhere(tmp_path):
    source, profile = tmp_path / "in.png", swapped_profile()
    Image.fromarray(scene()).save(source, icc_profile=profile)
    assert process_picture(same, source).info["icc_profile"] == profile
    for name in ("out.png", "out.jpg", "out.webp", "out.tif", "out.bmp", "out.mp4"):
        convert(same, source, tmp_path / name, quality="best")
    for name in ("out.png", "out.jpg", "out.webp", "out.tif"):
        pages, _, info = pages_of(tmp_path / name)
        assert info["icc_profile"] == profile
        assert_alike(pages[0][..., :3], scene())
    assert_alike(pages_of(tmp_path / "out.bmp")[0][0][..., :3], scene()[..., ::-1])
    assert_alike(read_clip(tmp_path / "out.mp4").rgb[0], scene()[..., ::-1])


def test_a_damaged_profile_and_a_phones_second_picture_are_ignored(tmp_path):
    IMAGE.save(tmp_path / "in.jpg", "MPO", save_all=True, append_images=[IMAGE], icc_profile=b"?")
    assert convert(same, tmp_path / "in.jpg", tmp_path / "out.jpg").frames == 1
    assert_alike(process_picture(same, tmp_path / "out.jpg"), IMAGE, 4)


@pytest.mark.parametrize("name", ["out.gif", "out.png", "out.webp"])
@pytest.mark.parametrize("repeats", [{}, {"loop": 0}, {"loop": 2}])
def test_an_animation_keeps_its_timing_and_transparency(tmp_path, name, repeats):
    frames = np.zeros((3, 8, 24, 4), np.uint8)
    for number, frame in enumerate(frames):
        frame[:, 8 * number : 8 * number + 8] = 200, 80 * number, 0, 255
        frame[3, 8 * number + 3] = 0
    first, *rest = map(Image.fromarray, frames)
    timing = {"duration": [50, 300, 120], "disposal": 2, **repeats}
    first.save(tmp_path / "in.gif", save_all=True, append_images=rest, **timing)
    convert(same, tmp_path / "in.gif", tmp_path / name, quality="best")
    pages, durations, info = pages_of(tmp_path / name)
    assert durations == [50, 300, 120]
    assert np.array_equal(np.array(pages)[..., 3], frames[..., 3])
    assert_alike(np.array(pages)[frames[..., 3] > 0], frames[frames[..., 3] > 0])
    loop = repeats.get("loop")
    assert info.get("loop") == (loop if name == "out.gif" else {None: 1, 0: 0, 2: 3}[loop])
    convert(same, tmp_path / "in.gif", tmp_path / "out.mp4")
    assert [1000 * time for time in read_clip(tmp_path / "out.mp4").times] == [0, 50, 350]
    with pytest.raises(Error, match="holds several pictures"):
        process_picture(same, tmp_path / "in.gif")


def test_a_video_becomes_an_animation_frames_or_one_picture(tmp_path, monkeypatch):
    source = write_clip(tmp_path / "in.mp4", count=12, rate=30, sound=["aac"])
    convert(same, source, tmp_path / "out.gif")
    assert sum(pages_of(tmp_path / "out.gif")[1]) == 400
    convert(same, source, tmp_path / "frames")
    assert_alike(process_picture(same, tmp_path / "frames" / "000012.png"), scene(11))
    with pytest.raises(Error, match="already holds frames"):
        convert(same, source, tmp_path / "frames", frames=3)
    with pytest.raises(Error, match="holds one picture"):
        convert(same, source, tmp_path / "out.jpg")
    assert not (tmp_path / "out.jpg").exists()
    assert convert(same, source, tmp_path / "out.jpg", frames=1).size == (64, 48)
    monkeypatch.setattr(destinations, "MOST_ANIMATED_PIXELS", 5 * 64 * 48)
    with pytest.raises(Error, match="which is 5 of these frames"):
        convert(same, source, tmp_path / "out.gif")


def test_a_folder_keeps_its_names_or_plays_in_their_order(tmp_path):
    (folder := tmp_path / "in").mkdir()
    Image.fromarray(scene(0)).save(folder / "f2.png")
    Image.fromarray(scene(9, 32, 48)).save(folder / "F10.JPG", quality=100)
    for clutter in ("notes.txt", "._f2.png"):
        (folder / clutter).write_text("not a picture")
    convert(doubled, folder, tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["F10.JPG", "f2.png"]
    assert process_picture(same, tmp_path / "out" / "F10.JPG").size == (64, 96)
    convert(same, folder, tmp_path / "out.mp4", fps=2, quality="best")
    clip = read_clip(tmp_path / "out.mp4")
    assert clip.times == [0, 0.5]
    assert_alike(clip.rgb[1], np.pad(scene(9, 32, 48), [(0, 0), (16, 16), (0, 0)]), 4)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 100_000])
def test_a_decompression_bomb_is_refused_from_its_header(tmp_path, side):
    Image.new("L", (1, 1)).save(content := io.BytesIO(), "PNG")
    png = content.getvalue()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    (tmp_path / "in.png").write_bytes(png[:12] + header + zlib.crc32(header).to_bytes(4) + png[33:])
    with pytest.raises(Error, match="67,108,864 pixels"):
        process_picture(same, tmp_path / "in.png")


@pytest.mark.parametrize(
    ("picture", "message"),
    [
        (np.zeros((3, 8, 8), np.uint8), "height, width"),
        (np.zeros((0, 8), np.uint8), "8x0"),
        (np.zeros((8, 8), np.int64), "not int64"),
        (np.full((8, 8), 255.0), "from 0 to 1"),
        (np.full((8, 8), np.nan), "from 0 to 1"),
        ([[0]], "Pillow image or a NumPy array"),
        ("absent.png", "No such file"),
        (__file__, "is not a picture"),
    ],
)
def test_what_is_not_a_picture_is_refused(picture, message):
    with pytest.raises(Error, match=message):
        process_picture(same, picture)


def test_a_truncated_picture_is_refused(tmp_path):
    Image.fromarray(scene()).save(path := tmp_path / "in.jpg", quality=100)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(Error, match=r"in\.jpg, which is damaged or cut short"):
        convert(same, path, tmp_path / "out.png")
