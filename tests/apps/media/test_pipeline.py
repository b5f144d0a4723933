import itertools
import os
import threading
import weakref

import av
import numpy as np
import pytest
from PIL import Image

from cocolab import Error
from cocolab.apps.frames import Yuv
from cocolab.apps.media import convert, decoding, encoding, stream
from cocolab.apps.media.threads import DEPTH
from cocolab.apps.media.timed_frames import FrameRequest
from tests.apps.media.clips import assert_alike, doubled, read_clip, same, scene, write_clip

PATIENCE = 30  # seconds, reached only on failure


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert not [t for t in set(threading.enumerate()) - before if t.name.startswith("cocolab")]


@pytest.fixture
def clip(tmp_path):
    return write_clip(tmp_path / "in.mp4", count=30, sound=["aac"])


@pytest.fixture
def devices(clip, monkeypatch):
    """Every camera and address is that clip. Gives the list of what was asked for."""
    asked, really_open = [], av.open

    def pretend(target, *mode, **how):
        if target.startswith("file:"):
            return really_open(target, *mode, **how)
        asked.append((how.get("format"), target))
        return really_open(clip)

    monkeypatch.setattr(av, "open", pretend)
    return asked


def failing_at(count, error):
    calls = itertools.count()

    def process(frame):
        if next(calls) == count:
            raise error
        return same(frame)

    return process


def test_a_stream_is_lazy_reads_a_little_ahead_and_stops_when_closed():
    read, is_ahead = [], threading.Event()

    def endless():
        for number in itertools.count():
            read.append(number)
            if number == 2:
                is_ahead.set()
            yield scene(number)

    results = stream(lambda frame: is_ahead.wait(PATIENCE) and doubled(frame), endless())
    assert not read
    for number in range(3):
        assert np.array_equal(next(results), doubled(scene(number)))
    results.close()
    assert len(read) <= 3 + DEPTH + 1


@pytest.mark.parametrize("kind", ["rgb", "yuv"])
def test_a_source_may_fill_one_buffer_again(kind):
    buffer, read_all = np.zeros((4, 6, 3), np.uint8), threading.Event()
    frame = buffer if kind == "rgb" else Yuv(buffer[..., 0], *[buffer[::2, ::2, 1]] * 2, "bt709")

    def frames():
        for level in range(DEPTH):
            buffer[:] = level
            yield frame
        read_all.set()

    results = list(stream(lambda frame: read_all.wait(PATIENCE) and same(frame), frames()))
    assert [getattr(result, "v", result).mean() for result in results] == list(range(DEPTH))
    assert getattr(results[0], "matrix", "bt709") == "bt709"


def test_a_stream_gives_what_came_before_an_error():
    def frames():
        yield Image.fromarray(scene())
        raise KeyError("the source's own")

    results = stream(same, frames())
    assert isinstance(next(results), Image.Image)
    with pytest.raises(KeyError, match="the source's own"):
        next(results)


def test_the_three_stages_work_at_once(tmp_path, monkeypatch):
    meeting, write = threading.Barrier(3, timeout=PATIENCE), encoding.VideoFile.write

    def frames():
        yield from (scene(0), scene(1))
        meeting.wait()
        yield scene(2)

    def process(frame):
        if np.array_equal(frame, scene(1)):
            meeting.wait()
        return frame

    def write_after_meeting(file, timed):
        if timed.time == 0:
            meeting.wait()
        write(file, timed)

    monkeypatch.setattr(encoding.VideoFile, "write", write_after_meeting)
    report = convert(process, frames(), tmp_path / "out.mp4")
    assert (report.frames, report.dropped, report.size) == (3, 0, (64, 48))
    assert "3 frames of 64x48" in str(report)


def test_few_frames_are_alive_at_once(tmp_path):
    source, made, most = write_clip(tmp_path / "in.mp4", count=200), [], 0

    def process(frame):
        nonlocal most
        made.extend(map(weakref.ref, (frame, result := same(frame))))
        most = max(most, sum(each() is not None for each in made))
        return result

    assert convert(process, source, tmp_path / "out.mp4").frames == 200
    assert most <= 2 * DEPTH + 4


@pytest.mark.parametrize("stage", ["read", "process", "write", "finish", "interrupt", "result"])
def test_a_failure_surfaces_and_leaves_the_old_file(tmp_path, clip, monkeypatch, stage):
    (out := tmp_path / "out.mp4").write_text("old")
    error = KeyboardInterrupt() if stage == "interrupt" else ZeroDivisionError()
    source, process, wanted = clip, failing_at(20, error), type(error)
    if stage == "read":
        source, process = map(process, itertools.repeat(scene())), same
    elif stage == "result":
        process, wanted = lambda frame: frame.y, Error
    elif stage in ("write", "finish"):
        process = same
        monkeypatch.setattr(encoding.VideoFile, stage, lambda *_, **__: 1 / 0)
    with pytest.raises(wanted):
        convert(process, source, out)
    assert sorted(tmp_path.iterdir()) == [clip, out] and out.read_text() == "old"


def test_ctrl_c_ends_an_endless_source_with_a_whole_file(tmp_path):
    endless = map(scene, itertools.count())
    assert convert(failing_at(7, KeyboardInterrupt), endless, tmp_path / "out.mp4").frames == 7
    assert_alike(read_clip(tmp_path / "out.mp4").rgb, [scene(n) for n in range(7)], 4)


def test_a_live_source_drops_stale_frames(tmp_path):
    busy, sent, seen = threading.Semaphore(0), threading.Semaphore(0), []

    def camera():
        """Five frames come while each is processed."""
        yield np.zeros((4, 4), np.uint8)
        for first in (1, 6, 11):
            assert busy.acquire(timeout=PATIENCE)
            yield from (np.full((4, 4), first + later, np.uint8) for later in range(5))
            sent.release()
        sent.release()

    def process(frame):
        seen.append(frame[0, 0, 0])
        busy.release()
        assert sent.acquire(timeout=PATIENCE)
        return frame

    report = convert(process, camera(), tmp_path / "out.mp4", live=True)
    assert seen == [0, 5, 10, 15]
    assert (report.frames, report.dropped) == (3, 8)
    assert read_clip(tmp_path / "out.mp4").times[0] == 0


@pytest.mark.parametrize(
    ("system", "camera", "wanted"),
    [
        ("linux", 2, ("v4l2", "/dev/video2")),
        ("linux", "/dev/video1", ("v4l2", "/dev/video1")),
        ("darwin", 0, ("avfoundation", "0:none")),
        ("win32", "video=Front", ("dshow", "video=Front")),
    ],
)
def test_each_system_has_its_camera_driver(devices, system, camera, wanted):
    source = decoding.open_camera(camera, FrameRequest(), system)
    assert devices == [wanted] and source.live
    assert len(list(source.timed_frames)) >= 30


@pytest.mark.parametrize("source", [0, "0", "rtsp://camera.invalid/live"])
def test_a_camera_or_address_is_recorded(tmp_path, devices, source):
    report = convert(doubled, source, tmp_path / "out.mp4", frames=5, live=False)
    assert (len(devices), report.frames, report.size) == (1, 5, (128, 96))


def test_a_live_recording_starts_at_nought_and_keeps_its_sound(tmp_path, monkeypatch):
    really_open = av.open

    def pretend(target, *mode, **how):
        if target.startswith("file:"):
            return really_open(target, *mode, **how)
        camera = (
            "testsrc=s=64x48:r=25,setpts=PTS+100/TB,realtime[out0];sine,asetpts=PTS+100/TB[out1]"
        )
        return really_open(camera, format="lavfi")

    monkeypatch.setattr(av, "open", pretend)
    report = convert(same, "rtsp://camera.invalid/live", tmp_path / "out.mp4", frames=8)
    result = read_clip(tmp_path / "out.mp4")
    assert report.frames == len(result.rgb) == 8 and result.times[0] == 0
    assert len(result.sound[0].wave) / 48000 == pytest.approx(result.times[-1], abs=0.1)


def test_an_address_is_named_without_its_secrets(tmp_path, monkeypatch):
    def refuse(target, *_, **__):
        raise av.error.ConnectionRefusedError(111, "Connection refused", target)

    monkeypatch.setattr(av, "open", refuse)
    with pytest.raises(Error, match=r"^Cannot open rtsp://camera.invalid/a: Connection refused.$"):
        convert(same, "rtsp://me:secret@camera.invalid/a?key=secret", tmp_path / "out.mp4")


def test_the_source_is_never_overwritten(tmp_path, clip):
    Image.fromarray(scene()).save(picture := tmp_path / "in.png")
    os.link(clip, alias := tmp_path / "alias.mp4")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    pairs = [
        (clip, clip),
        (clip, alias),
        (picture, tmp_path),
        (tmp_path, tmp_path),
        (tmp_path, picture),
    ]
    for source, destination in pairs:
        with pytest.raises(Error, match="would be overwritten"):
            convert(doubled, source, destination)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"source": "absent.mp4"}, "no file or folder absent.mp4"),
        ({"source": []}, "No frame came"),
        ({"source": 1.5}, "A source is"),
        ({"source": "."}, "holds no pictures"),
        ({"source": [Yuv(*[np.zeros((4, 4), np.uint8)] * 3)]}, "half of y's"),
        ({"destination": "out.mp5"}, "Did you mean '.mp4'"),
        ({"destination": "absent/out.mp4"}, "a folder that exists"),
        ({"destination": None}, "A destination is"),
        ({"size": 320}, "width, height"),
        ({"size": (0, 9)}, "from 1 to"),
        ({"frames": 0}, "frames must be"),
        ({"seconds": float("nan")}, "seconds must be"),
        ({"fps": 25}, "keeps its own timing"),
        ({"quality": "goood"}, "Did you mean 'good'"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, clip, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Error, match=message):
        convert(same, **{"source": clip, "destination": "out.mp4", **change})
    assert list(tmp_path.iterdir()) == [clip]
