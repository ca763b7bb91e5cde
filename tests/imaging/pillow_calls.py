"""Calls with random arguments. Each takes an image, another image and a generator."""

import copy
import io
import pickle

import numpy as np
from augmentation_calls import AUGMENTATIONS
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps, ImageStat

MODES = ["RGB"] * 6 + ["L", "L", "P", "1", "RGBA", "LA", "HSV", "YCbCr", "I", "F", "LAB", "X", None]


def size(rng):
    sides = rng.randint(1, 70), rng.randint(1, 70)
    odd = [list(sides), np.array(sides), (sides[0], 0), (-1, 3), (2.5, 3), (3,), (1, 130)]
    return sides if rng.random() < 0.85 else rng.choice(odd)


def box(image, rng):
    left, top = point(image, rng)
    inside = (
        left,
        top,
        rng.randint(left + 1, image.width + 1),
        rng.randint(top + 1, image.height + 1),
    )
    inside = (*inside[:2], *map(min, inside[2:], image.size))
    odd = [None, (0, 0, *image.size), (-3, -2, 9, 8), (5, 5, 5, 5), (4, 4, 2, 9), (0, 0, 1)]
    odd += [[side * 0.75 for side in inside], tuple(np.array(inside))]
    return inside if rng.random() < 0.8 else rng.choice(odd)


def point(image, rng):
    return rng.randrange(image.width or 1), rng.randrange(image.height or 1)


def colour(image, rng):
    levels = tuple(rng.randrange(256) for _ in image.getbands())
    return levels if len(levels) > 1 else levels[0]


def resample(rng):
    return rng.choice([*Image.Resampling, 0, 2, 3, None, 99])


def convert(image, other, rng):
    result = image.convert(mode := rng.choice(MODES), dither=rng.choice([None, None, 0, "x"]))
    if "LAB" in (image.mode, mode):
        result.info.pop("icc_profile", None)  # it has the time of day
    return result


def resize(image, other, rng):
    options = rng.choice([{}] * 6 + [{"box": box(image, rng)}, {"reducing_gap": 1.5}])
    return image.resize(size(rng), resample(rng), **options)


def save(image, other, rng):
    image.save(file := io.BytesIO(), rng.choice(["PNG", "JPEG", "BMP", "GIF", "WEBP"]))
    return file.getvalue()


def within(image, other, rng):
    with image:
        return image.convert("RGB") if rng.random() < 0.7 else None


def access(image, other, rng):
    """Only what is made before a write keeps the old pixel."""
    pixels, where = image.load(), point(image, rng)
    before = image.transpose(0)
    old, pixels[where] = pixels[where], colour(image, rng)
    return old, before, image.copy(), pixels[where], pixels[-1, -1]


def draw(image, other, rng):
    canvas, before = ImageDraw.Draw(image), image.copy()
    canvas.rectangle((1, 2, 9, 7), colour(image, rng))
    canvas.line((0, 0, *image.size), colour(image, rng))
    return before, image.crop(box(image, rng))


def enhance(image, other, rng):
    kind = rng.choice(["Brightness", "Color", "Contrast", "Sharpness"])
    return getattr(ImageEnhance, kind)(image).enhance(rng.uniform(0, 2))


def filter_(image, other, rng):
    return image.filter(rng.choice([ImageFilter.SHARPEN, ImageFilter.GaussianBlur(1.2)]))


def set_info(image, other, rng):
    image.info["transparency"] = rng.choice([3, (1, 2, 3), b"\0\1"])


def with_no_arguments(name):
    return lambda a, b, r: getattr(a, name)()


# Each has the name of the method that it calls.
METHODS = {
    "alpha_composite": lambda a, b, r: a.alpha_composite(b.convert("RGBA")),
    "convert": convert,
    "crop": lambda a, b, r: a.crop(box(a, r)),
    "draft": lambda a, b, r: a.draft(r.choice(["RGB", "L", None]), (9, 9)),
    "effect_spread": lambda a, b, r: a.effect_spread(0),  # any other distance is random
    "filter": filter_,
    "frombytes": lambda a, b, r: a.frombytes(r.randbytes(4 * a.width * a.height)),
    "getchannel": lambda a, b, r: a.getchannel(r.choice([0, 1, "L"])),
    "getdata": lambda a, b, r: list(a.getdata()),
    "getexif": lambda a, b, r: repr(dict(a.getexif())),
    "getim": lambda a, b, r: type(a.getim()),
    "getpixel": lambda a, b, r: a.getpixel(point(b, r)),
    "load": lambda a, b, r: a.load() is None,
    "paste": lambda a, b, r: a.paste(r.choice([b, colour(a, r)]), r.choice([(1, 2), (0, 0, 3, 3)])),
    "point": lambda a, b, r: a.point(lambda level: level * 0.5),
    "putalpha": lambda a, b, r: a.putalpha(r.choice([7, b])),
    "putdata": lambda a, b, r: a.putdata([colour(a, r)]),
    "putpalette": lambda a, b, r: a.putpalette(r.randbytes(768), r.choice(["RGB", "RGBA"])),
    "putpixel": lambda a, b, r: a.putpixel(point(a, r), colour(a, r)),
    "quantize": lambda a, b, r: a.quantize(8, palette=r.choice([None, b])),
    "reduce": lambda a, b, r: a.reduce(r.randint(1, 3)),
    "remap_palette": lambda a, b, r: a.remap_palette([2, 0, 1]),
    "resize": resize,
    "rotate": lambda a, b, r: a.rotate(r.choice([0, 90, 180, 33]), expand=r.random() < 0.5),
    "save": save,
    "seek": lambda a, b, r: a.seek(r.randrange(2)),
    "thumbnail": lambda a, b, r: a.thumbnail(size(r), resample(r), r.choice([None, 2.0])),
    "tobytes": lambda a, b, r: a.tobytes(*r.choice([(), ("raw", "BGR")])),
    "transform": lambda a, b, r: a.transform((20, 9), 0, (1, 0.2, 0, 0, 1, 1), r.choice([0, 2])),
    "transpose": lambda a, b, r: a.transpose(r.choice([*Image.Transpose, 0, 0, 1, 9, 1.0])),
} | {
    name: with_no_arguments(name)
    for name in """apply_transparency close copy entropy get_child_images get_flattened_data
        getbands getbbox getcolors getextrema getpalette getprojection getxmp histogram show split
        tell tobitmap toqimage toqpixmap verify""".split()  # noqa: SIM905
}

OTHERS = {
    "access": access,
    "array": lambda a, b, r: np.array(a),
    "blend": lambda a, b, r: Image.blend(a, a.transpose(1), 0.3),
    "chops": lambda a, b, r: ImageChops.difference(a, b),
    "composite": lambda a, b, r: Image.composite(a, a.transpose(0), b.resize(a.size)),
    "core": lambda a, b, r: (a.im.mode, a.im.size),
    "copy.copy": lambda a, b, r: copy.copy(a),
    "deepcopy": lambda a, b, r: copy.deepcopy(a),
    "draw": draw,
    "enhance": enhance,
    "equal": lambda a, b, r: (a == b, a == a.copy()),
    "info": set_info,
    "matrix": lambda a, b, r: a.convert("L", (0.2, 0.3, 0.4, 1)),
    "merge": lambda a, b, r: Image.merge("RGB", [a, a, a.transpose(0)]),
    "pickle": lambda a, b, r: pickle.loads(pickle.dumps(a)),
    "stat": lambda a, b, r: ImageStat.Stat(a).sum,
    "text": lambda a, b, r: a.text,
    "with": within,
    "ops.colorize": lambda a, b, r: ImageOps.colorize(a, "red", "blue"),
    "ops.in_place": lambda a, b, r: ImageOps.exif_transpose(a, in_place=True),
    "ops.crop": lambda a, b, r: ImageOps.crop(a, 2),
    "ops.expand": lambda a, b, r: ImageOps.expand(a, 2),
    "ops.posterize": lambda a, b, r: ImageOps.posterize(a, 3),
    "ops.scale": lambda a, b, r: ImageOps.scale(a, 0.7),
    **{
        f"ops.{name}": lambda a, b, r, name=name: getattr(ImageOps, name)(a, size(r))
        for name in ("contain", "fit", "pad")
    },
    **{
        f"ops.{name}": lambda a, b, r, name=name: getattr(ImageOps, name)(a)
        for name in ("autocontrast", "equalize", "exif_transpose", "flip", "grayscale", "invert")
    },
    "ops.mirror": lambda a, b, r: ImageOps.mirror(a),
    "ops.solarize": lambda a, b, r: ImageOps.solarize(a),
}

CALLS = METHODS | OTHERS | {f"kernel.{name}": call for name, (call, _) in AUGMENTATIONS.items()}
RECORDED = ["convert", "copy", "crop", "crop", "load", "resize", "resize", "transpose"]
