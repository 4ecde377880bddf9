"""Seeded pictures, as Pillow images, files and data URLs."""

import base64
import io

import numpy as np
from PIL import Image


def noise(width, height, seed=0):
    """Coarse noise, so that a wrong filter, crop or turn changes most pixels."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 3 + 1, width // 3 + 1, 3), np.uint8)
    return Image.fromarray(coarse.repeat(3, 0).repeat(3, 1)[:height, :width])


def saved(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def picture_part(url):
    return {"type": "image_url", "image_url": {"url": url}}
