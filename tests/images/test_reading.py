import io

import numpy as np
import pytest
from PIL import Image

from scorer.errors import InputError
from scorer.images import decoding, parts
from scorer.images.album import Album
from support.vision import drawn, part, saved, user

pytestmark = pytest.mark.quick

UPRIGHT = drawn("black", "triangle", (60, 40))


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(UPRIGHT.rotate(90, expand=True), exif=exif)


def on_nothing():
    """As a drawing program saves it: black everywhere, and transparent where nothing is drawn."""
    picture = Image.new("RGBA", UPRIGHT.size)
    picture.putalpha(UPRIGHT.convert("L").point(lambda value: 255 - value))
    return saved(picture)


def pixels(image):
    """What llama.cpp's reader sees."""
    picture = Image.open(io.BytesIO(image.data), formats=["PNG", "JPEG"])
    return np.asarray(picture.convert("RGB"))


@pytest.mark.parametrize(
    "data",
    [
        turned(),
        on_nothing(),
        saved(UPRIGHT, "WEBP", lossless=True),
        saved(UPRIGHT, "GIF"),
        saved(UPRIGHT.convert("CMYK"), "TIFF"),
        saved(UPRIGHT.convert("1")),
    ],
    ids=["turned", "transparent", "webp", "gif", "cmyk", "one bit"],
)
def test_a_file_shows_the_model_what_it_shows_its_user(data):
    assert np.array_equal(pixels(decoding.of_bytes(data)), np.asarray(UPRIGHT))
    assert decoding.of_bytes(data, as_sent=True).data == data


def test_sixteen_bits_are_scaled_and_not_clipped():
    grey = Image.fromarray(np.full((8, 8), 0x8000, np.uint16))
    assert (pixels(decoding.of_bytes(saved(grey))) == 128).all()


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
def test_a_plain_file_is_passed_on_unchanged(kind):
    assert decoding.of_bytes(data := saved(UPRIGHT, kind)).data == data


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (saved(UPRIGHT)[:-40], "damaged"),
        (b"", "damaged"),
        (saved(UPRIGHT, "GIF", save_all=True, append_images=[drawn("red")]), "video"),
        (Image.new("RGB", (900, 2)), "too thin"),
        (Image.new("F", (8, 8)), "convert it"),
        ("missing.png", "No such file"),
        ("https://127.0.0.1/a.png", "data URL"),
        (np.zeros((8, 8, 3)), "ndarray"),
    ],
    ids=range(8),
)
def test_what_is_no_image_is_refused(source, words):
    with pytest.raises(InputError, match=words):
        Album().add(source)


def test_an_image_is_kept_once_and_a_changed_one_is_new():
    album, picture = Album(), drawn("red")
    forms = saved(picture), part(picture)["image_url"]["url"], {"bytes": saved(picture)}
    assert len({album.add(form) for form in forms}) == len(album) == 1
    before = album.add(picture)
    picture.putpixel((0, 0), (0, 0, 0))
    assert album.add(picture) != before


def test_parts_are_joined_as_llama_server_joins_them():
    chat = [user("a", "b", part(UPRIGHT), "c", "d"), plain := user("e", "f")]
    assert parts.with_markers(chat, lambda _: "#") == [
        {"role": "user", "content": "a\nb#c\nd"},
        plain,
    ]
