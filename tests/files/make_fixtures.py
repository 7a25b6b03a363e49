"""Writes fixtures/ with other people's encoders: pip install numpy pandas pillow pypng safetensors ml_dtypes

The specs compute the values of lossless files from the formulas here. For a JPEG they read NAME.npy, which holds
what Pillow decodes.
"""

import csv
import json
import os
import zipfile

import ml_dtypes
import numpy as np
import pandas as pd
import png
from PIL import Image, ImageOps
from safetensors.numpy import save_file

os.chdir(os.path.join(os.path.dirname(os.path.abspath(__file__)), "fixtures"))
HEIGHT, WIDTH = 5, 9
ORIENTATION = 0x0112


def samples(channels, depth):
    y, x, c = np.indices((HEIGHT, WIDTH, channels))
    return (y * 4099 + x * 1799 + c * 12347) % 2**depth


def write_png(name, values, **options):
    with open(name + ".png", "wb") as file:
        png.Writer(WIDTH, HEIGHT, **options).write(file, values.reshape(HEIGHT, -1).tolist())


def write_pngs():
    for kind, channels in {"grey": 1, "grey_alpha": 2, "rgb": 3, "rgba": 4}.items():
        for depth in (1, 2, 4, 8, 16) if channels == 1 else (8, 16):
            form = dict(greyscale=channels < 3, alpha=channels % 2 == 0, bitdepth=depth)
            write_png(f"{kind}{depth}", samples(channels, depth), **form)
            if (channels, depth) in ((1, 2), (3, 8), (4, 16)):
                write_png(f"{kind}{depth}_interlaced", samples(channels, depth), interlace=True, **form)
    for depth in (1, 2, 4, 8):
        palette = [(i, 255 - i, i * 7 % 256) for i in range(2**depth)]
        write_png(f"palette{depth}", samples(1, depth), palette=palette, bitdepth=depth)
    write_png("palette_alpha", samples(1, 4), palette=[(i, 255 - i, i * 7, i * 17) for i in range(16)], bitdepth=4)
    write_png("grey_keyed", samples(1, 8), greyscale=True, transparent=7)
    write_png("rgb_gamma", samples(3, 8), greyscale=False, gamma=1.0)

    for orientation in range(1, 9):
        # The stored pixels are those that Pillow turns into samples(3, 8).
        exif = Image.Exif()
        exif[ORIENTATION] = orientation
        for turn in (None, *Image.Transpose):
            image = Image.fromarray(samples(3, 8).astype("u1"))
            (image if turn is None else image.transpose(turn)).save(f"turned{orientation}.png", exif=exif)
            if np.array_equal(ImageOps.exif_transpose(Image.open(f"turned{orientation}.png")), samples(3, 8)):
                break
        else:
            raise AssertionError(orientation)


def write_jpegs():
    photo = Image.open("../../../examples/rocket.jpg").resize((21, 13))
    photo.info.clear()
    y, x = np.indices((13, 21))
    inks = Image.merge("CMYK", [*photo.convert("CMYK").split()[:3], Image.fromarray((x * 9 + y).astype("u1"))])
    little, big = Image.Exif(), Image.Exif()
    little.endian, little[ORIENTATION], big.endian, big[ORIENTATION] = "<", 6, ">", 7
    for name, image, options in (
        ("baseline", photo, {}),
        ("progressive", photo, dict(progressive=True, subsampling=0)),
        ("restarts", photo, dict(restart_marker_blocks=1, subsampling=1)),
        ("grey", photo.convert("L"), {}),
        ("cmyk", inks, {}),
        ("turned6", photo, dict(exif=little)),
        ("turned7", photo, dict(exif=big, xmp=b"<x/>")),
    ):
        image.save(name + ".jpg", **options)
        upright = ImageOps.exif_transpose(Image.open(name + ".jpg"))
        np.save(name + ".npy", np.atleast_3d(upright.convert("L" if name == "grey" else "RGB")))
    np.save("rocket_sparse.npy", np.asarray(Image.open("../../../examples/rocket.jpg"))[::61, ::64].copy())


def ramp(dtype):
    values = np.arange(6).reshape(2, 3)
    return (values % 2 if dtype == "?" else values if np.dtype(dtype).kind == "u" else values - 2).astype(dtype)


def write_arrays():
    dtypes = dict(bool="?", i8="i1", i16="i2", i32="i4", i64="i8", u8="u1", u16="u2", u32="u4", u64="u8")
    dtypes.update(f16="f2", f32="f4", f64="f8")
    for name, dtype in dtypes.items():
        np.save(name + ".npy", ramp(dtype))
    for name in ("i16", "f32", "f64"):
        np.save(name + "_big.npy", ramp(">" + dtypes[name]))
    for version in (2, 3):
        with open(f"version{version}.npy", "wb") as file:
            np.lib.format.write_array(file, ramp("f4"), (version, 0))
    np.save("fortran.npy", np.asfortranarray(np.arange(24, dtype=">i4").reshape(2, 3, 4)))
    np.save("scalar.npy", np.float64(2.5))
    np.save("vector.npy", np.arange(3, dtype="f4"))
    np.save("empty.npy", np.zeros((2, 0, 3), "f4"))
    np.save("records.npy", np.zeros(2, [("a", "f4"), ("b", "i4")]))

    dtypes.update(bf16=ml_dtypes.bfloat16, f8e4m3=ml_dtypes.float8_e4m3fn, f8e5m2=ml_dtypes.float8_e5m2)
    save_file({name: ramp(dtype) for name, dtype in dtypes.items()}, "dtypes.safetensors")
    model = {"ids": ramp("i8"), 'h.0/"é"': ramp("f4"), "none": np.zeros((0, 3), "f2"), "scale": np.array(2.5, "f2")}
    save_file(model, "model.safetensors", metadata={"format": "pt"})


def write_archives():
    arrays = {"f32": ramp("f4"), "ids": ramp("i8"), "é/b": ramp("?"), "big": ramp(">f8"), "none": np.zeros((0, 3))}
    arrays.update(scalar=np.float64(2.5), fortran=np.asfortranarray(ramp("i2")))
    np.savez("stored.npz", ramp("u1"), **arrays)
    np.savez_compressed("compressed.npz", ramp("u1"), **arrays)
    np.savez("names.npz", x=ramp("f4"), names=np.array(["a", "bc"]))
    with zipfile.ZipFile("finder.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.mkdir("data")
        archive.write("f32.npy", "data/x.npy")
        archive.writestr("__MACOSX/data/._x.npy", b"\0\5\26\7")


def write_tables():
    """weather.json holds what pandas reads from weather.csv; the others are that table in other dialects."""
    frame = pd.DataFrame(
        {
            "date": ["2024-01-02", "2024-01-03", "2024-01-14", "2024-02-05", "2024-02-06"],
            "station": ["Oslo", "Bergen, port", "Tromsø", 'say "hi"', "two\nlines"],
            "count": [12, 1500, -7, 2**63 - 1, -(2**63)],
            "temperature": [-3.5, 0.1 + 0.2, 1e-300, 1e22, np.inf],
            "rain": [0.25, 1234.5, np.nan, 3.0, -0.0],
        }
    )
    frame.to_csv("weather.csv", index=False)
    frame.to_csv("weather.tsv", index=False, sep="\t", na_rep="NA")
    frame.to_csv("weather_german.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n")
    frame.to_csv("weather_quoted.csv", index=False, quoting=csv.QUOTE_ALL)
    with open("weather.json", "w") as file:
        back = pd.read_csv("weather.csv", float_precision="round_trip")
        json.dump([[name, back[name].dtype.kind, back[name].tolist()] for name in back], file)
    np.savetxt("savetxt.csv", ramp("f8") / 4, delimiter=",", header="made by\nNumPy")


write_pngs()
write_jpegs()
write_arrays()
write_archives()
write_tables()
