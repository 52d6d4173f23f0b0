import io
from fractions import Fraction

import av
import numpy as np
import pytest

from uniaction_jax.media import check_video_output, read_metadata, read_video, videos, write_video

BARS = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255), (191, 191, 0), (128, 128, 128)], np.uint8)
PICTURE = np.tile(BARS.repeat(16, axis=0), (32, 1, 1))


def test_colour_bars_are_converted_and_tagged_as_bt709(tmp_path):
    path = tmp_path / "barres colorées: 1.mp4"
    write_video(path, (PICTURE for _ in range(3)), 30000 / 1001)
    with av.open(path) as file:
        frame = next(file.decode(video=0))
    assert (frame.colorspace, frame.color_primaries, frame.color_trc) == (1, 1, 1)
    luma = 16 + 219 / 255 * BARS @ (0.2126, 0.7152, 0.0722)
    np.testing.assert_allclose(frame.to_ndarray()[16, 8::16], luma, atol=1)
    frames, fps = read_video(path)
    assert (len(frames), fps) == (3, 30000 / 1001)
    np.testing.assert_allclose(frames[-1, 16, 8::16].astype(int), BARS, atol=2)


def test_metadata_comes_back(tmp_path):
    metadata = {"prompt": '色调 "a"; b=c\n', "uv": list(range(50_000))}
    for stored in (metadata, None):
        write_video(tmp_path / "a.mp4", [PICTURE], 16, stored)
        assert read_metadata(tmp_path / "a.mp4") == stored


def test_a_failed_write_leaves_nothing(tmp_path):
    for frames, message in (([PICTURE, PICTURE[:8]], "Each frame"), ([PICTURE[:7]], "even")):
        with pytest.raises(ValueError, match=message):
            write_video(tmp_path / "a.mp4", frames, 16)
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match=r"ending in \.mp4"):
        check_video_output(tmp_path / "a.gif", overwrite=False)


def phone_video(frames, ticks, rotation=0):
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as file:
        stream = file.add_stream("libx264", 30, {"crf": "0"})
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        stream.set_display_rotation(rotation)
        for pixels, tick in zip(frames, ticks, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame.pts, frame.time_base = tick, Fraction(1, 30)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return io.BytesIO(buffer.getvalue())


def test_a_rotated_video_is_turned_upright():
    frames, _ = read_video(phone_video([np.rot90(PICTURE)] * 2, range(2), rotation=-90))
    np.testing.assert_allclose(frames[0, 16, 8::16].astype(int), BARS, atol=3)


def test_a_variable_rate_becomes_a_steady_one():
    ticks = [0, 1, 2, 5, 6, 8, 9]
    frames, fps = read_video(phone_video([np.full_like(PICTURE, 20 * t) for t in ticks], ticks))
    assert fps == 30
    assert np.round(frames.mean(axis=(1, 2, 3)) / 20).tolist() == [0, 1, 2, 2, 2, 5, 6, 6, 8, 9]


def test_damaged_and_oversized_videos_are_refused(tmp_path, monkeypatch):
    path = tmp_path / "a.mp4"
    write_video(path, np.random.default_rng(0).integers(0, 255, (9, 32, 32, 3), np.uint8), 16)
    assert read_video(path, size=(8, 16)).frames.shape == (9, 8, 16, 3)
    whole = path.read_bytes()
    with av.open(path) as file:
        last_packet = max(packet.pos or 0 for packet in file.demux())
    for length in (0, 100, len(whole) // 2, last_packet):
        (tmp_path / "cut.mp4").write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"cut.mp4.*(damaged|cut short|no video)"):
            read_video(tmp_path / "cut.mp4")
    with pytest.raises(FileNotFoundError):
        read_video(tmp_path / "absent.mp4")
    monkeypatch.setattr(videos, "MAX_DECODED_BYTES", 10_000)
    with pytest.raises(ValueError, match="decodes to more than"):
        read_video(path)
