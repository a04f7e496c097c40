"""From what a prompt gives to the pixels that a worker gets, without a model."""

import base64
import io
import random
import struct
import zlib

import numpy as np
import pytest
from checkpoints import IMAGE_TOKEN, PICTURE, VISION_END, VISION_START, VOCAB
from PIL import Image, ImageOps
from transformers import Qwen2VLImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from yoke import RequestError, SamplingParams
from yoke.config import EngineConfig
from yoke.frontend import limits
from yoke.frontend.chat import ChatTemplate
from yoke.frontend.defaults import Defaults
from yoke.frontend.images.reader import ImageReader
from yoke.frontend.images.sizing import Sizing
from yoke.frontend.tokenizer import Tokenizer, load_pretrained
from yoke.frontend.validator import Validator
from yoke.model_config import read_model_config


@pytest.fixture(scope="module")
def validator(checkpoint):
    folder = checkpoint("qwen2-vl")
    config = EngineConfig(limit_mm_per_prompt={"image": 4})
    images = ImageReader(read_model_config(folder, config).vision, config)
    return Validator(
        Tokenizer(load_pretrained(folder)), Defaults({}, None, frozenset()), VOCAB, 1024, 0, images
    )


@pytest.fixture
def read(validator):
    def read(*images, prompt=None, params=None, **options):
        whole = {
            "prompt": PICTURE * len(images) if prompt is None else prompt,
            "multi_modal_data": {"image": list(images)},
            "mm_processor_kwargs": options,
        }
        return validator.requests([whole], params)[0]

    return read


@pytest.fixture
def pixels(read):
    def pixels(source, **options):
        [image] = read(source, **options).images
        return np.frombuffer(image.pixels, np.uint8).reshape(image.rows * 28, image.columns * 28, 3)

    return pixels


def noise(height, width, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def saved(image, kind, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((84, 56), {}),
        ((98, 70), {}),  # halves round to even
        ((3, 11), {}),
        ((777, 1234), {}),
        ((10, 2000), {}),
        ((300, 200), {"max_pixels": 10_000}),
        ((60, 90), {"size": {"shortest_edge": 50_000, "longest_edge": 90_000}}),
    ],
)
def test_pixels_are_those_of_transformers(pixels, checkpoint, size, options):
    picture = Image.fromarray(noise(*size))
    bounds = options.get("size") or {
        "shortest_edge": 4 * 28**2,
        "longest_edge": options.get("max_pixels", 320 * 28**2),
    }
    processor = Qwen2VLImageProcessorPil.from_pretrained(checkpoint("qwen2-vl"))
    expected = processor(picture, size=bounds)
    ours = processor(Image.fromarray(pixels(picture, **options)), do_resize=False)
    assert np.array_equal(ours["image_grid_thw"], expected["image_grid_thw"])
    assert np.array_equal(ours["pixel_values"], expected["pixel_values"])


def test_any_size_gets_the_grid_of_transformers():
    rng = random.Random(0)
    for _ in range(3000):
        height, width = (round(2 ** rng.uniform(5, 12)) for _ in "hw")
        least, most = sorted(28**2 * round(2 ** rng.uniform(0, 14)) for _ in "lm")
        rows, columns = Sizing(28, least, most).grid(height, width)
        assert (rows * 28, columns * 28) == smart_resize(height, width, 28, least, most)


def test_every_form_of_an_image_is_the_same_image(read):
    array = noise(56, 84)
    png = saved(array, "PNG")
    forms = [
        Image.fromarray(array),
        array.transpose(2, 0, 1),
        np.dstack([array, np.full((56, 84), 255, np.uint8)]),
        png,
        data_url(png),
        " DATA:;BASE64," + base64.urlsafe_b64encode(png).decode().rstrip("="),
        "data:image/jpeg;base64,"
        + base64.encodebytes(png).decode().replace("\n", "\r\n").replace("+", "%2B"),
        *(saved(array, kind, lossless=True) for kind in ("BMP", "TIFF", "WEBP")),
    ]
    expected = read(array).images
    assert expected[0].pixels == array.tobytes()
    assert all(read(form).images == expected for form in forms)
    others = [read(other).images[0].digest for other in (array.reshape(84, 56, 3), noise(56, 84, seed=1))]
    assert expected[0].digest not in others


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_photo_is_turned_upright(pixels, kind):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        file = saved(noise(56, 84), kind, exif=exif)
        expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
        assert expected.shape[:2] == ((84, 56) if orientation > 4 else (56, 84))
        assert np.array_equal(pixels(file), expected)
        opened = Image.open(io.BytesIO(file))
        assert all(np.array_equal(pixels(opened), expected) for _ in range(2))


def test_damaged_exif_is_ignored(pixels):
    assert pixels(saved(noise(56, 84), "PNG", exif=b"Exif\0\0nonsense")).shape == (56, 84, 3)


def plain(mode, colour):
    return Image.new(mode, (56, 56), colour)


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        (saved(plain("RGBA", (0, 0, 0, 0)), "PNG"), (255, 255, 255)),
        (saved(plain("RGBA", (200, 0, 0, 128)), "PNG"), (227, 127, 127)),
        (saved(plain("LA", (0, 51)), "PNG"), (204, 204, 204)),
        (saved(plain("RGB", (1, 2, 3)), "PNG", transparency=(1, 2, 3)), (255, 255, 255)),
        (saved(plain("L", 90), "JPEG"), (90, 90, 90)),
        (saved(plain("1", 1), "TIFF"), (255, 255, 255)),
        (saved(plain("I;16", 0x4040), "PNG"), (64, 64, 64)),
        (saved(plain("I;16B", 0x40FF), "TIFF"), (64, 64, 64)),
        (saved(plain("P", (9, 80, 200)), "PNG"), (9, 80, 200)),
        (saved(plain("P", (9, 80, 200)), "GIF", transparency=0), (255, 255, 255)),
        (saved(plain("CMYK", (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (saved(plain("RGB", "blue"), "GIF", save_all=True, append_images=[plain("RGB", "red")]), (0, 0, 255)),
        (saved(plain("L", 90), "MPO", save_all=True, append_images=[plain("L", 0)]), (90, 90, 90)),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_colours_are_as_a_viewer_shows_them_on_white(pixels, file, colour):
    assert np.abs(pixels(file) - np.array(colour)).max() <= 1


def claiming(width, height):
    """A BMP file that is all header, so that it can only be refused for its size before it is decoded."""
    header = saved(noise(1, 1), "BMP")
    return header[:18] + width.to_bytes(4, "little") + height.to_bytes(4, "little") + header[26:]


def rescanned(times):
    """A progressive JPEG whose last scan comes again and again."""
    file = saved(noise(9, 9), "JPEG", progressive=True)[:-2]
    return file + file[file.rindex(b"\xff\xda") :] * times + b"\xff\xd9"


def tiff(tags, data=b""):
    """Of 16 by 16 grey pixels. A tag has its count, and its value or its place. `data` is at place 8."""
    tags = {256: (1, 16), 257: (1, 16), 258: (1, 8), 262: (1, 1)} | tags
    entries = b"".join(struct.pack("<HHLL", tag, 4, *tags[tag]) for tag in sorted(tags))
    return (
        b"II*\0" + struct.pack("<L", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)
    )


def tiled(length):
    data = zlib.compress(bytes([90]) * 16 * length)
    return tiff({259: (1, 8), 322: (1, 16), 323: (1, length), 324: (1, 8), 325: (1, len(data))}, data)


def test_files_that_are_only_unusual_are_read(pixels):
    assert pixels(rescanned(20)).shape == (56, 56, 3)
    assert (pixels(tiled(256)) == 90).all()
    assert (pixels(saved(plain("L", 90), "TIFF", big_tiff=True)) == 90).all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_a_damaged_file_is_read_or_refused(read, kind):
    rng, exif, refused = random.Random(0), Image.Exif(), 0
    exif[0x0112] = 6
    whole = saved(noise(20, 30), kind, exif=exif)
    for _ in range(40):
        file = bytearray(whole)
        for _ in range(rng.choice([1, 2, 8])):
            place = int(len(file) * rng.random() ** 3)  # mostly in the header
            file[place : place + rng.choice([1, 1, 1, 0, 4])] = rng.choice([b"\0", b"\xff", rng.randbytes(1)])
        try:
            [image] = read(bytes(file)).images
            assert len(image.pixels) == image.rows * image.columns * 28 * 28 * 3
        except RequestError:
            refused += 1
    assert refused


def test_a_chat_takes_pil_images_in_each_spelling(read, validator, checkpoint):
    folder, picture = checkpoint("qwen2-vl"), Image.fromarray(noise(56, 84))
    vision = read_model_config(folder, EngineConfig()).vision
    template = ChatTemplate(load_pretrained(folder), None, vision=vision)
    for kind in ("image_pil", "image"):
        prompt = template.render([{"role": "user", "content": [{"type": kind, kind: picture}]}])
        assert validator.requests([prompt], None)[0].images[0].digest == read(picture).images[0].digest


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "damaged or of another format"),
        (saved(noise(9, 9), "PPM"), "Yoke reads JPEG"),
        (b"\0\0\0\x18ftypheic" + bytes(20), "HEIC"),
        (saved(noise(90, 90), "JPEG")[:2000], "truncated"),
        (saved(noise(90, 90), "PNG")[:2000], "truncated"),
        (claiming(9000, 9000), "9000 x 9000"),
        (claiming(10**5, 10**5), "more pixels than the limit"),
        (rescanned(100), "more than 100 scans"),
        (b"\xff\xd8\xff" + bytes(2**20), "too many small parts"),
        (tiff({273: (2**19, 8), 278: (1, 1)}, bytes(2**21)), "too many small parts"),
        (tiled(2**16), "tiles are far larger"),
        (noise(1, 201), "200 times"),
        (noise(0, 5), "5 x 0"),
        (noise(9, 9, 2), "channels"),
        (noise(9, 9) / 255, "uint8"),
        (plain("F", 0.5), "32 bits"),
        (7, "not a PIL image"),
        ("photo.png", "must be a data:"),
        ("file:///photo.png", "must be a data:"),
        ("data:image/png,abc", "base64"),
        ("data:image/png;base64,a*cd", "base64"),
        ("data:image/png;base64,é", "base64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_its_number(read, source, cause):
    with pytest.raises(RequestError, match=rf"mage 2\b.*{cause}") as caught:
        read(noise(9, 9), source)
    assert caught.value.param == "multi_modal_data"


def test_each_placeholder_grows_to_its_image(read, validator):
    images = noise(56, 84), noise(112, 56)
    ids = [1, VISION_START, IMAGE_TOKEN, VISION_END, 2, VISION_START, IMAGE_TOKEN, VISION_END]
    expected = [*ids[:2], *[IMAGE_TOKEN] * 6, *ids[3:6], *[IMAGE_TOKEN] * 8, VISION_END]
    for prompt in (f"w1 {PICTURE} w2 {PICTURE}", ids):
        request = read(*images, prompt=prompt)
        assert request.tokens == expected
        assert [(image.start, image.rows, image.columns) for image in request.images] == [
            (2, 2, 3),
            (11, 4, 2),
        ]
        assert (
            validator.tokenize({"prompt": prompt, "multi_modal_data": {"image": images}}, False) == expected
        )


def test_a_prompt_that_cannot_hold_its_images_is_refused_before_they_are_decoded(read, monkeypatch):
    big = claiming(2000, 2000)
    refusals = {
        "1 images, but 2 placeholders": lambda: read(big, prompt=PICTURE * 2),
        "0 images, but 1 placeholders": lambda: read(prompt=PICTURE),
        "1 images, but 0 placeholders": lambda: read(big, prompt="w1"),
        "5 images; the limit is 4": lambda: read(*[big] * 5),
        "maximum context length .* images take 1156": lambda: read(*[big] * 4),
        "cannot be truncated": lambda: read(big, params=SamplingParams(truncate_prompt_tokens=9)),
        "takes 1225 tokens; the limit is 320": lambda: read(big, max_pixels=10**6),
        "not do_rescale": lambda: read(big, do_rescale=False),
        "min_pixels cannot be more": lambda: read(big, min_pixels=2, max_pixels=1),
        "max_pixels must be an integer": lambda: read(big, max_pixels=0),
        "Together the images have": lambda: read(claiming(5000, 5000)),
    }
    monkeypatch.setattr(limits, "MAX_PROMPT_IMAGE_PIXELS", 20_000_000)
    for cause, call in refusals.items():
        with pytest.raises(RequestError, match=cause):
            call()


def test_video_is_refused_by_name(validator):
    with pytest.raises(RequestError, match="video is not supported"):
        validator.requests([{"prompt": "w1", "multi_modal_data": {"video": noise(9, 9)}}], None)
