"""Calls that end in the augmentation kernels. Each takes an image, another one and a generator."""

import enum
import math
from fractions import Fraction

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

Mode = enum.Enum("Mode", {name: name for name in ("RGB", "L", "HSV")}, type=str)
ODD = [math.nan, math.inf, -math.inf, 1e300, -1e8, 99_999.5, 1e-46, -0.0, 2**40, 10**400, True]
ODD += [None, "1", [1], 1j, Fraction(1, 3), np.float32(0.3), np.float64(0.7), np.int64(2)]


def number(rng, low, high):
    """Round values are frequent, since they put results on the boundary between two levels."""
    value = rng.uniform(low, high)
    return rng.choice([value, value, round(value), round(value, 1), round(value * 4) / 4])


def spoiled(rng, values):
    """Now and then, one of the values is extreme or has another type."""
    values = list(values)
    if rng.random() < 0.2:
        values[rng.randrange(len(values))] = rng.choice(ODD)
    return values


def sequence(rng, values):
    values = spoiled(rng, values)
    return rng.choice([values, tuple(values)] * 8 + [values[1:], np.array(values, object)])


def mode(rng, *usual):
    name = rng.choice(usual)
    return rng.choice([name] * 12 + [Mode(name), [name], "RGBA", "P", None])


def colour(rng, name):
    levels = tuple(spoiled(rng, rng.randbytes(3)))
    odd = [0, 300, -1, "red", levels, levels[:1], (*levels, 9), (7, 7, 7), list(levels)]
    return rng.choice(odd) if rng.random() < 0.2 else levels[0] if name == "L" else levels


def point(image, other, rng):
    table = sequence(rng, rng.randbytes(256 * len(image.getbands())))
    factor = number(rng, -1, 2)
    table = rng.choice([table, table, lambda level: level * factor])
    return image.point(table, rng.choice([None] * 8 + ["L", "F"]))


def blend(image, other, rng):
    pair = rng.choice([(image, other), (other, image), (image, image.transpose(0)), (image, image)])
    return Image.blend(*pair, *spoiled(rng, [number(rng, *rng.choice([(0, 1), (-3, 3)]))]))


def convert(image, other, rng):
    dither = spoiled(rng, [rng.choice([None, 0, 3])])[0]
    return image.convert(mode(rng, "L", "HSV", "RGB"), dither=dither)


def histogram(image, other, rng):
    return image.histogram(other if rng.random() < 0.1 else None)


def merge(image, other, rng):
    bands = rng.choices([*image.split(), *other.split()] * 6 + [image, Image.new("L", (3, 2))], k=3)
    return Image.merge(mode(rng, "RGB", "HSV"), rng.choice([bands] * 5 + [tuple(bands), bands[1:]]))


def new(image, other, rng):
    name = mode(rng, "RGB", "L", "HSV")
    size = rng.choice([image.size] * 9 + [list(image.size), (0, 3), (-1, 3), (2.0, 3), (3,)])
    made = Image.new(name, size, colour(rng, name))
    part = made.crop((made.width // 2, made.height // 3, *made.size))
    return made.histogram(), part.resize((5, 4)), part.transpose(0), made.convert("RGB"), made


def filter_3x3(image, other, rng):
    if rng.random() < 0.3:
        stock = ["SMOOTH", "SHARPEN", "EMBOSS", "CONTOUR", "DETAIL", "FIND_EDGES", "BLUR"]
        return image.filter(getattr(ImageFilter, rng.choice(stock)))
    size = rng.choice([(3, 3)] * 12 + [[3, 3], (3.0, 3), np.array([3, 3]), (9, 1)])
    weights = sequence(rng, [number(rng, -2, 4) for _ in range(9)])
    scale, offset = spoiled(rng, [rng.choice([None, number(rng, -9, 20)]), number(rng, -50, 99)])
    return image.filter(ImageFilter.Kernel(size, weights, scale, offset))


def gaussian(image, other, rng):
    radii = [number(rng, 0, rng.choice([0.1, 2, 2, 6, 40])) for _ in range(2)]
    # Some versions of Pillow crash on a huge radius.
    odd = [tuple(radii), radii, (0, radii[1]), -1.5, math.sqrt(2), 32, "1", None, np.float32(1)]
    radius = rng.choice(odd) if rng.random() < 0.4 else radii[0]
    return image.filter(ImageFilter.GaussianBlur(radius))


def options(image, rng):
    return dict(
        resample=rng.choice([*map(Image.Resampling, (0, 2, 3))] * 6 + [0, 2, 3, 1, 2.0, None]),
        fillcolor=rng.choice([None, colour(rng, image.mode)]),
    )


def rotate(image, other, rng):
    return image.rotate(
        rng.choice([number(rng, -360, 360), 45, 90, 1e-9]),
        expand=rng.random() < 0.3,
        center=rng.choice([None, (number(rng, 0, 9), number(rng, 0, 9))]),
        translate=rng.choice([None, (number(rng, -4, 4), number(rng, -4, 4))]),
        **options(image, rng),
    )


def affine(image, other, rng):
    matrix = [1, 0, 0, 0, 1, 0]
    for at in rng.sample(range(6), rng.randint(1, 6)):
        reach = rng.choice([1, 2, 9] * 5 + [900]) * (4 if at % 3 == 2 else 1)
        matrix[at] = number(rng, -reach, reach)
    if rng.random() < 0.15:  # Pillow may crash on a coordinate that is not finite
        matrix[rng.randrange(6)] = rng.choice([None, "1", True, 32_768, -4e4, np.float32(0.3)])
    size = rng.choice([image.size] * 3 + [(rng.randint(0, 40), rng.randint(1, 40))])
    method, data = rng.choice([(0, matrix), (0, tuple(matrix))] * 5 + [(1, matrix[:4]), (0, [1])])
    return image.transform(size, Image.Transform(method), data, **options(image, rng))


def enhance(image, other, rng):
    kind = getattr(ImageEnhance, rng.choice(["Brightness", "Color", "Contrast", "Sharpness"]))
    return kind(image).enhance(number(rng, 0, 2))


def tone(image, other, rng):
    arguments = {"autocontrast": [rng.randrange(9)], "equalize": [], "invert": []}
    arguments |= {"posterize": [rng.randint(1, 8)], "solarize": [rng.randrange(257)]}
    name = rng.choice(sorted(arguments))
    return getattr(ImageOps, name)(image, *arguments[name])


# Each call, with the kernels that it must reach.
AUGMENTATIONS = {
    "point": (point, {"look_up"}),
    "blend": (blend, {"blend"}),
    "convert": (convert, {"convert"}),
    "histogram": (histogram, {"histogram"}),
    "split": (lambda image, other, rng: image.split(), {"split"}),
    "merge": (merge, {"merge"}),
    "new": (new, {"histogram"}),
    "filter_3x3": (filter_3x3, {"filter_3x3"}),
    "gaussian": (gaussian, {"box_blurs"}),
    "rotate": (rotate, {"affine"}),
    "affine": (affine, {"affine"}),
    "enhance": (enhance, {"blend", "convert", "filter_3x3", "histogram"}),
    "tone": (tone, {"histogram", "look_up"}),
}
KERNELS = set().union(*(kernels for _, kernels in AUGMENTATIONS.values()))
