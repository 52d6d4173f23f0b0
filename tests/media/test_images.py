import numpy as np
import pytest
from PIL import ExifTags, Image

from uniaction_jax.actions import FAMILIES, conditions
from uniaction_jax.media import cover_and_crop, images, read_image

GREY = (np.arange(6 * 8).reshape(6, 8) * 5).astype(np.uint8)
COLOUR = np.stack([GREY, 255 - GREY, GREY[::-1]], axis=-1)


@pytest.mark.parametrize(
    ("name", "image", "shown"),
    [
        ("été 1.png", Image.fromarray(COLOUR).convert("RGBA"), COLOUR),
        ("palette.png", Image.fromarray(COLOUR).quantize(), COLOUR),
        ("cmyk.tiff", Image.fromarray(COLOUR).convert("CMYK"), COLOUR),
        ("grey.png", Image.fromarray(GREY), np.dstack([GREY] * 3)),
        ("deep.png", Image.fromarray(GREY.astype(np.uint16) * 257), np.dstack([GREY] * 3)),
        ("clear.png", Image.new("RGBA", (8, 6), (0, 0, 0, 0)), np.full_like(COLOUR, 255)),
    ],
)
def test_every_kind_of_image_reads_as_it_is_shown(tmp_path, name, image, shown):
    image.save(tmp_path / name)
    np.testing.assert_array_equal(read_image(tmp_path / name), shown, strict=True)


def test_a_phone_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(COLOUR)).save(tmp_path / "phone.png", exif=exif)
    for source in (str(tmp_path / "phone.png"), Image.open(tmp_path / "phone.png")):
        np.testing.assert_array_equal(read_image(source), COLOUR)


def test_arrays_of_bytes_fractions_and_integers():
    for array in (COLOUR, COLOUR / 255, COLOUR.astype(int), COLOUR.astype(np.uint16) * 257):
        np.testing.assert_array_equal(read_image(array), COLOUR, strict=True)
    with pytest.raises(ValueError, match="values from 0 to 1"):
        read_image(COLOUR / 127.5 - 1)
    with pytest.raises(ValueError, match=r"not \(3, 6, 8\)"):
        read_image(np.moveaxis(COLOUR, -1, 0))


def test_bad_files_are_named(tmp_path, monkeypatch):
    path = tmp_path / "photo.png"
    with pytest.raises(FileNotFoundError):
        read_image(path)
    Image.fromarray(COLOUR).save(path)
    whole = path.read_bytes()
    for content, message in ((b"text", "not a known image"), (whole[:50], "truncated")):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"photo.png.*{message}"):
            read_image(path)
    path.write_bytes(whole)
    monkeypatch.setattr(images, "MAX_PIXELS", 47)
    with pytest.raises(ValueError, match=r"8x6 .* past the limit"):
        read_image(path)


@pytest.mark.parametrize("source", [(270, 480), (301, 203), (50, 71), (96, 160)])
def test_points_move_exactly_with_the_pixels(source):
    rows, columns = np.indices(source) + 0.5
    spot = np.exp(-((columns / source[1] - 0.4) ** 2 + (rows / source[0] - 0.55) ** 2) / 0.001)
    (fitted,) = cover_and_crop(read_image(spot)[None], (96, 160))[..., 0]
    centre = [np.average(index + 0.5, weights=fitted) for index in np.indices(fitted.shape)]
    force = conditions.force((0.4, 0.55), (0.5, 0.5)).resolve(1, source, (96, 160))
    _, u, v = force.elements(FAMILIES).position[0]
    np.testing.assert_allclose(centre, (v * 96, u * 160), atol=0.05)
