from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from cocolab import Error
from cocolab.apps import Clip
from cocolab.apps.frames import Yuv
from cocolab.apps.media import convert, planes, stream
from cocolab.errors import CocolabWarning
from tests.apps.media.clips import (
    TONE_HZ,
    assert_alike,
    doubled,
    read_clip,
    same,
    scene,
    write_clip,
)

pytestmark = pytest.mark.filterwarnings("error::cocolab.errors.CocolabWarning")
SCENES = [scene(number) for number in range(10)]


@pytest.fixture
def converted(tmp_path):
    def run(source, process=same, name="out.mp4", **options):
        report = convert(process, source, tmp_path / name, **{"quality": "best", **options})
        clip = read_clip(tmp_path / name)
        assert report.frames == len(clip.rgb)
        return clip

    return run


def test_ordinary_video_hands_over_the_decoders_planes(tmp_path, converted, monkeypatch):
    source, seen = write_clip(tmp_path / "in.mp4", size=(70, 50)), []
    monkeypatch.delattr(planes.Converter, "_converted")
    result = converted(source, lambda frame: seen.append(frame) or doubled(frame), quality="fast")
    original = read_clip(source)
    for frame, picture in zip(seen, original.pictures, strict=True):
        packed = np.concatenate([plane.ravel() for plane in (frame.y, frame.u, frame.v)])
        assert np.array_equal(packed, picture.to_ndarray().ravel())
    assert_alike(result.rgb, original.rgb.repeat(2, 1).repeat(2, 2), 3.5)
    content = (tmp_path / "out.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")
    assert result.pictures[0].format.name == "yuv420p"


@pytest.mark.parametrize("name", ["out.mp4", "out.mov", "out.mkv", "out.webm"])
def test_variable_timestamps_are_kept(tmp_path, converted, name):
    times = [0, 33, 50, 200, 233, 900, 910, 1000]
    result = converted(write_clip(tmp_path / "in.mkv", times=times), name=name)
    assert [1000 * time for time in result.times] == times
    assert_alike(result.rgb, SCENES[:8], 3)


@pytest.mark.parametrize("name", ["in.mp4", "in.avi", "in.ts", "in.h264"])
def test_the_frame_rate_is_kept(tmp_path, converted, name):
    rate = Fraction(30000, 1001)
    result = converted(write_clip(tmp_path / name, rate=rate))
    assert np.diff(result.times) == pytest.approx([1 / rate] * 9, rel=1e-3)
    assert result.seconds == pytest.approx(10 / rate, abs=0.002)


@pytest.mark.parametrize(
    ("source", "codec", "name", "wanted"),
    [
        ("in.mp4", "aac", "out.mp4", "aac"),
        ("in.ts", "aac", "out.mp4", "aac"),
        ("in.ts", "aac", "out.mkv", "aac"),
        ("in.mov", "pcm_s16le", "out.mkv", "pcm_s16le"),
        ("in.mov", "pcm_s16le", "out.mp4", "aac"),
        ("in.avi", "libmp3lame", "out.mp4", "mp3"),
        ("in.mkv", "ac3", "out.mp4", "aac"),
        ("in.mkv", "libopus", "out.webm", "opus"),
        ("in.mp4", "aac", "out.webm", "opus"),
    ],
)
def test_every_sound_track_is_kept(tmp_path, converted, source, codec, name, wanted):
    source = write_clip(tmp_path / source, sound=[codec, codec])
    original, result = read_clip(source), converted(source, name=name, quality="fast")
    assert [track.codec for track in result.sound] == [wanted, wanted]
    for before, after in zip(original.sound, result.sound, strict=True):
        if before.codec == wanted and source.suffix != ".ts":
            assert after.packets == before.packets
        assert len(after.wave) == pytest.approx(48000, abs=2500)
        loudest = np.abs(np.fft.rfft(after.wave)).argmax() * 48000 / len(after.wave)
        assert loudest == pytest.approx(TONE_HZ, abs=2)
        lead = before.frames[0].time - (0 if source.suffix == ".avi" else original.times[0])
        assert after.frames[0].time - result.times[0] == pytest.approx(lead, abs=0.03)


@pytest.mark.parametrize("limit", [{"frames": 12}, {"seconds": 1.2}])
def test_a_limit_cuts_pictures_and_sound_together(tmp_path, converted, limit):
    result = converted(write_clip(tmp_path / "in.mp4", count=50, sound=["aac"]), **limit)
    assert len(result.rgb) == 12
    assert len(result.sound[0].wave) / 48000 == pytest.approx(1.2, abs=0.03)


def test_sound_that_outlasts_the_pictures_is_kept(tmp_path, converted):
    source = write_clip(tmp_path / "in.mkv", times=[0, 100], count=80, sound=["pcm_s16le"])
    result = converted(source, name="out.mkv")
    assert np.array_equal(result.sound[0].wave, read_clip(source).sound[0].wave)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_phones_video_is_turned_upright(tmp_path, converted, turns, mirrored):
    def prepare(video):
        video.set_display_rotation(90 * turns, hflip=mirrored)

    source = write_clip(tmp_path / "in.mp4", count=2, prepare=prepare)
    wanted = np.rot90(scene(), turns)[:, :: -1 if mirrored else 1]
    result = converted(source)
    assert result.pictures[0].rotation == 0
    assert_alike(result.rgb[0], wanted, 3)
    assert_alike(next(stream(same, source)), wanted, 3)
    assert converted(source, size=(32, 1000)).pictures[0].width == 32


def test_wide_pixels_are_stated_or_made_square(tmp_path, converted):
    def prepare(video):
        video.codec_context.sample_aspect_ratio = Fraction(3, 2)

    source = write_clip(tmp_path / "in.mp4", count=2, prepare=prepare)
    for name, aspect, width in [("a.mp4", 1.5, 64), ("a.mkv", 1.5, 64), ("a.webm", 1, 96)]:
        result = converted(source, name=name)
        assert (result.aspect, result.rgb.shape[1:3]) == (aspect, (48, width))
    assert converted(source, size=(48, 48)).rgb.shape[1:3] == (24, 48)
    assert next(stream(same, source)).shape == (48, 96, 3)


@pytest.mark.parametrize("form", ["yuv420p", "yuv422p10le"])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(
    ("matrix", "tag", "told"),
    [
        ("itu601", 6, "bt601"),
        ("itu709", 1, "bt709"),
        ("bt2020", 9, "bt2020"),
        ("smpte240m", 7, "bt601"),
    ],
)
def test_colour_is_told_to_the_process_and_kept(
    tmp_path, converted, matrix, tag, told, full_range, form
):
    def prepare(video):
        video.colorspace, video.color_range = tag, 1 + full_range
        video.color_primaries, video.color_trc = 9, 18

    how = {"matrix": matrix, "full_range": full_range, "form": form, "prepare": prepare}
    source, seen = write_clip(tmp_path / "in.mp4", count=2, **how), []
    result = converted(source, lambda frame: seen.append(frame) or same(frame))
    assert (seen[0].matrix, seen[0].full_range) == (told, full_range)
    first = result.pictures[0]
    assert (first.colorspace, first.color_range) == (planes.TAGS[told], 1 + full_range)
    assert (first.color_primaries, first.color_trc) == (9, 18)
    assert_alike(result.rgb, SCENES[:2])
    assert_alike(list(stream(same, source)), SCENES[:2])


def test_an_untagged_matrix_is_the_one_that_players_guess_from_the_source(tmp_path, converted):
    small = write_clip(tmp_path / "small.mp4", count=1, size=(640, 16))
    assert converted(small, doubled).pictures[0].colorspace == 6
    large = write_clip(tmp_path / "large.mp4", count=1, size=(1280, 16), matrix="itu709")
    result = converted(large, size=(640, 16))
    assert result.pictures[0].colorspace == 1
    assert_alike(result.rgb[0], Image.fromarray(scene(0, 1280, 16)).resize((640, 8)), 4)


@pytest.mark.parametrize(
    ("codec", "form"),
    [("ffv1", form) for form in ("yuv420p10le", "yuv422p", "yuv444p", "gray", "gray16le", "bgr0")]
    + [("mjpeg", "yuvj422p"), ("mjpeg", "yuvj420p"), ("rawvideo", "yuyv422")],
)
def test_other_pixel_formats(tmp_path, converted, codec, form):
    full = form.startswith(("yuvj", "gray"))
    source = write_clip(tmp_path / "in.avi", count=2, codec=codec, form=form, full_range=full)
    wanted = Image.fromarray(scene()).convert("L" if "gray" in form else "RGB").convert("RGB")
    assert_alike(converted(source).rgb[0], wanted, 3)


@pytest.mark.parametrize("size", [(63, 47), (64, 47), (1, 1)])
def test_odd_sides_are_padded_only_where_they_must_be(tmp_path, converted, size):
    source = write_clip(tmp_path / "in.mkv", count=2, size=size, codec="ffv1", form="yuv444p")
    (width, height), wanted = size, scene(0, *size)
    result = converted(source).rgb[0]
    assert result.shape == (height + height % 2, width + width % 2, 3)
    assert_alike(result[:height, :width], wanted, 3)
    assert_alike(converted(source, doubled).rgb[0], doubled(wanted), 3)
    assert_alike(next(stream(same, source)), wanted)


def test_joined_recordings_of_two_sizes_play_on(tmp_path, converted):
    parts = [
        write_clip(tmp_path / "part.ts", size=size, sound=["aac"]).read_bytes()
        for size in ((64, 48), (128, 96))
    ]
    (tmp_path / "in.ts").write_bytes(b"".join(parts))
    result = converted(tmp_path / "in.ts")
    assert_alike(result.rgb, SCENES * 2, 3)
    assert np.diff(result.times) == pytest.approx([0.1] * 19)
    assert len(result.sound[0].wave) / 48000 == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(
    ("name", "options"), [("in.mkv", {}), ("in.mp4", {"movflags": "faststart"}), ("in.avi", {})]
)
def test_a_truncated_file_says_so_and_gives_what_it_has(tmp_path, converted, name, options):
    source = write_clip(tmp_path / name, count=60, codec="mpeg4", container_options=options)
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 2 // 3])
    with pytest.warns(CocolabWarning, match="cut short"):
        assert 10 < len(converted(source).rgb) < 50


def test_files_without_video_are_refused(tmp_path):
    whole = write_clip(tmp_path / "in.mp4").read_bytes()
    for content in (b"", b"some words", whole[: len(whole) // 2]):
        (tmp_path / "in.mp4").write_bytes(content)
        with pytest.raises(Error, match=r"in\.mp4 is not a video, or is damaged or cut short"):
            convert(same, tmp_path / "in.mp4", tmp_path / "out.mp4")
    with av.open(tmp_path / "in.wav", "w") as output:
        output.add_stream("pcm_s16le")
        output.start_encoding()
    with pytest.raises(Error, match="holds no video"):
        convert(same, tmp_path / "in.wav", tmp_path / "out.mp4")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.mp4", "in.wav"]


def test_a_name_is_never_taken_for_a_protocol_or_pattern(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "in.mp4").rename("concat:é %d.mp4")
    convert(same, "concat:é %d.mp4", "pipe:1 %d.MP4")
    assert len(read_clip(tmp_path / "pipe:1 %d.MP4").rgb) == 10


def test_frames_of_any_kind_and_size_make_one_video(converted):
    grey = Yuv(
        *(np.full(shape, 128, np.uint8) for shape in ((48, 64), (24, 32), (24, 32))), "bt709", True
    )
    clear = np.zeros((48, 64, 4), np.uint8)
    frames = [scene(), Image.fromarray(scene(1)), scene(2, 128, 96) / 255, grey, clear]
    result = converted(iter(frames), fps=12.5)
    wanted = [*SCENES[:3], np.full((48, 64, 3), 128), np.full((48, 64, 3), 255)]
    for found, frame in zip(result.rgb, wanted, strict=True):
        assert_alike(found, frame, 3)
    assert result.rate == 12.5


def test_a_tag_that_is_not_utf8_does_not_stop_a_video(converted, tmp_path):
    def titled(stream):
        stream.container.metadata["title"] = stream.metadata["title"] = "cafe-noir"

    path = write_clip(tmp_path / "in.mkv", sound=["aac"], prepare=titled)
    path.write_bytes(path.read_bytes().replace(b"cafe-noir", b"caf\xe9-noir"))
    assert len(converted(path).rgb) == 10


def test_a_video_keeps_the_mode_and_the_link_of_the_one_it_replaces(converted, tmp_path):
    (private := tmp_path / "private.mp4").touch(0o600)
    (tmp_path / "out.mp4").symlink_to(private)
    converted(write_clip(tmp_path / "in.mp4"))
    assert len(read_clip(private).rgb) == 10
    assert private.stat().st_mode & 0o777 == 0o600


def test_a_clip_holds_the_first_frames_and_keeps_their_rate(tmp_path):
    clip = Clip.read(write_clip(tmp_path / "in.mp4", rate=12), size=(32, 32), frames=6)
    wanted = [scene(number, 32, 24) for number in range(6)]
    assert_alike(clip.frames, wanted, levels=4)
    clip.save(tmp_path / "out.mp4")
    again = read_clip(tmp_path / "out.mp4")
    assert again.rate == 12
    assert_alike(again.rgb, wanted, levels=6)
    with pytest.raises(Error, match="No frame came"):
        Clip.read([])
