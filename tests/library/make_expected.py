"""Writes expected.json beside this file: inputs, and what NumPy or PyTorch gives for each Lua expression."""
import json
import pathlib
import warnings

import numpy as np
import torch
import torch.nn.functional as F

warnings.simplefilter("ignore")
rng = np.random.default_rng(1)
nan, inf = np.nan, np.inf
DTYPES = {"float64": "f64", "float32": "f32", "float16": "f16", "int64": "i64", "int32": "i32", "int8": "i8",
          "uint8": "u8", "bool": "bool"}


def reals(*shape):
    return (rng.integers(-40, 40, shape) / 8).astype("f4")


INPUTS = dict(
    v=reals(7), m=reals(3, 5), w=reals(5, 2), sq=reals(3, 3), t=reals(2, 3, 5), image=reals(2, 5, 4, 2),
    d=rng.normal(size=(2, 6)), h=np.array([-300, -1, -0.0, 0.5, 2, 60000], "f2"),
    odd=np.array([nan, -inf, -1e30, -2, -1, -1e-20, -0.0, 0, 1e-20, 0.5, 1, 1.001, 3e38, inf], "f4"),
    holes=np.array([[1, nan, 3, 1], [inf, 2, -inf, nan], [-inf, -inf, -inf, -inf], [4, 4, inf, 0]], "f4"),
    n=rng.integers(1, 6, (3, 5)).astype("i4"), labels=np.array([5, 1, 3]),
    limits=np.array([2**63 - 1, -2**63, 0, 2**63 - 2, -2**63, 2**63 - 1]),
    small=np.array([-128, 127, 0, 127, -1], "i1"), bytes=np.array([[255, 0, 7], [1, 255, 0]], "u1"),
    stamps=np.array([1700000001, 1700000002, 1700000004, 1700000008]),
    flags=rng.random((3, 5)) < 0.5, none=np.zeros((0, 3), "f4"), one=np.array(2.5, "f4"),
)


def th(f, *arrays, **options):
    return f(*(torch.from_numpy(np.array(a)) for a in arrays), **options).numpy()


def channels_last(f, x, **options):
    return np.moveaxis(th(f, np.moveaxis(x, -1, 1), **options), 1, -1)


def put(a, mask, values):
    a = a.copy()
    a[mask] = values
    return a


def unique_all(a):
    values, indices, inverse, counts = np.unique(a, True, True, True, equal_nan=False)
    return values, indices + 1, inverse + 1, counts


# A line is a Lua expression and a Python one. A Python scalar stands for a Lua number, and a tuple for several results.
CASES = """
odd:asinh(), h:asinh(), d:asinh() | np.arcsinh(odd), np.arcsinh(h), np.arcsinh(d)
odd:acosh(), odd:atanh(), small:asinh() | np.arccosh(odd), np.arctanh(odd), np.arcsinh(small.astype("f4"))
odd:hypot(odd:flip(1)), h:hypot(h * 0 + 3), v:hypot(2) | np.hypot(odd, odd[::-1]), np.hypot(h, 3), np.hypot(v, 2)
odd:logaddexp(odd), odd:logaddexp(odd:flip(1)) | np.logaddexp(odd, odd), np.logaddexp(odd, odd[::-1])
odd:isfinite(), limits:isfinite(), h:signbit(), limits:signbit() | np.isfinite(odd), np.isfinite(limits), np.signbit(h), np.signbit(limits)
1 / odd:slice(1, 2):copysign(odd:slice(1, 2):flip(1)), h:copysign(-1) | 1 / np.copysign(odd[1:], odd[:0:-1]), np.copysign(h, -1)
odd:slice(1, 2):nextafter(1):bitcast "i32", h:nextafter(-400):bitcast "i16":astype "i32" | np.nextafter(odd[1:], 1).view("i4"), np.nextafter(h, -400).view("i2").astype("i4")
odd:nextafter(odd:flip(1)):isnan(), d:nextafter(0):bitcast "i64" | np.isnan(np.nextafter(odd, odd[::-1])), np.nextafter(d, 0).view("i8")
odd:square(), odd:reciprocal(), bytes:square() | np.square(odd), np.reciprocal(odd), np.square(bytes.astype("i4"))
odd:logical_not(), flags:logical_and(m), flags:logical_or(n - 1), flags:logical_xor(m) | np.logical_not(odd), np.logical_and(flags, m), np.logical_or(flags, n - 1), np.logical_xor(flags, m)
odd:relu(), small:relu(), m:silu(), d:gelu() | th(F.relu, odd), th(F.relu, small), th(F.silu, m), th(F.gelu, d)
m:var(), t:var(2), t:std({ 1, 3 }, { correction = 1, keep = false }) | float(m.var()), t.var(1, keepdims=True), t.std((0, 2), ddof=1)
stamps:var(), stamps:std(1), limits:std(), flags:var() | float(stamps.var()), stamps.std(keepdims=True).astype("f4"), float(limits.std()), float(flags.var())
holes:var(2), none:var(1), none:std(2), one:var(), one:var { correction = 1 } | holes.var(1, keepdims=True), none.var(0, keepdims=True), none.std(1, keepdims=True), 0.0, nan
holes:count_nonzero(), flags:count_nonzero(1), none:count_nonzero(1) | int(np.count_nonzero(holes)), flags.sum(0, keepdims=True), np.zeros((1, 3), "i8")
holes:logsumexp(2), (m * 100):logsumexp(), none:logsumexp(1) | th(torch.logsumexp, holes, dim=1, keepdim=True), float(th(torch.logsumexp, m * 100, dim=(0, 1))), np.full((1, 3), -inf, "f4")
v:median(), t:median(1), t:median { 3, 2 }, stamps:median(), one:median() | float(np.median(v)), np.median(t, 0, keepdims=True), np.median(t, (1, 2), keepdims=True), float(np.median(stamps)), 2.5
holes:median(2), none:median(1), none:median(), limits:median(), small:median(1) | np.median(holes, 1, keepdims=True), np.full((1, 3), nan, "f4"), nan, float(np.median(limits)), np.zeros(1, "f4")
d:quantile(0.3, 2), d:quantile { 0, 0.25, 1 }, d:quantile({ 0.1, 0.9 }, 1, { keep = false }) | np.quantile(d, 0.3, 1, keepdims=True), np.quantile(d, [0, 0.25, 1]), np.quantile(d, [0.1, 0.9], 0)
m:diff(), t:diff(2, { n = 2 }), flags:diff(1), small:diff(), v:diff { n = 9 }, none:diff(1) | np.diff(m), np.diff(t, 2, 1), np.diff(flags, axis=0), np.diff(small.astype("i4")), np.diff(v, 9), np.diff(none, axis=0)
m:diff(1, { prepend = 0, append = m }) | np.diff(m, axis=0, prepend=np.float32(0), append=m)
m[flags], t[t:gt(0)], holes[holes:isnan()], limits[limits:ne(0)], flags[flags] | m[flags], t[t > 0], holes[np.isnan(holes)], limits[limits != 0], flags[flags]
m[labels:gt(1)], m[m:gt(99)], none[none:gt(0)], t[t:sum(3, { keep = false }):gt(0)], m[labels:gt(9)] | m[labels > 1], m[m > 99], none[none > 0], t[t.sum(2) > 0], m[labels > 9]
put(m, flags, -1), put(m, flags, n[flags]), put(m, labels:gt(1), m[2]), put(flags, m:gt(0), true) | put(m, flags, -1), put(m, flags, n[flags]), put(m, labels > 1, m[1]), put(flags, m > 0, True)
put(m, labels:gt(1), w:transpose()), put(limits, limits:lt(0), { 1, 2 }), put(none, none:gt(0), 1) | put(m, labels > 1, w.T), put(limits, limits < 0, [1, 2]), none
t:gt(1):nonzero() | tuple(i + 1 for i in np.nonzero(t > 1))
odd:nonzero(), none:nonzero() | np.nonzero(odd)[0] + 1, *np.nonzero(none)
holes:argsort(), n:argsort(1, { descending = true }) | np.argsort(holes, stable=True) + 1, np.argsort(-n, 0, stable=True) + 1
odd:sort():searchsorted(holes), odd:sort():searchsorted(holes, { side = "right" }) | np.searchsorted(np.sort(odd), holes) + 1, np.searchsorted(np.sort(odd), holes, "right") + 1
limits:searchsorted(limits, { sorter = limits:argsort() }), stamps:searchsorted(1700000003), odd:sort():searchsorted(1.001) | np.searchsorted(np.sort(limits), limits) + 1, 3, 11
v:slice(1, 1, 0):searchsorted(m), labels:sort():searchsorted(none) | np.ones(m.shape, "i8"), np.ones(none.shape, "i8")
holes:unique(), holes:unique_values(), limits:unique(), flags:unique(), none:unique(), one:unique() | np.unique(holes), unique_all(holes)[0], np.unique(limits), np.unique(flags), np.unique(none), np.unique(one)
n:unique_all() | unique_all(n)
none:unique_all() | unique_all(none)
holes:unique_counts() | unique_all(holes)[::3]
limits:unique_inverse() | unique_all(limits)[::2]
n:bincount(), labels:bincount { minlength = 7 }, n:bincount { weights = m }, labels:slice(1, 4):bincount { minlength = 2 } | np.bincount(n.ravel() - 1), np.bincount(labels - 1, minlength=7), np.bincount(n.ravel() - 1, m.ravel()).astype("f4"), np.zeros(2, "i8")
t:moveaxis(1, -1), image:moveaxis({ 1, 2 }, { 4, 1 }), table.unpack(t:unstack(2)) | np.moveaxis(t, 0, -1), np.moveaxis(image, (0, 1), (3, 0)), *np.unstack(t, axis=1)
gpu.stack { m, n }, gpu.stack({ v, v, v, v }, -1), gpu.stack { one }, gpu.stack({ none, none }, 2) | np.stack([m, n], dtype="f4"), np.stack([v] * 4, -1), np.stack([one]), np.stack([none] * 2, 1)
gpu.broadcast_arrays(labels:unsqueeze(2), t, one) | tuple(np.broadcast_arrays(labels[:, None], t, one))
m:roll(2), t:roll({ -1, 7 }, { 2, 3 }), limits:roll(math.mininteger), none:roll(1, 1), m:roll(5, 2) | np.roll(m, 2), np.roll(t, (-1, 7), (1, 2)), np.roll(limits, -2**63 % 6), none, m
m:tile(2), v:tile { 2, 1, 2 }, t:tile { 2, 0 }, flags:tile { 2, 1 } | np.tile(m, 2), np.tile(v, (2, 1, 2)), np.tile(t, (2, 0)), np.tile(flags, (2, 1))
m:repeat_each(2), t:repeat_each(2, 2), m:repeat_each({ 2, 0, 1 }, 1), labels:repeat_each(labels), none:repeat_each(2, 2) | np.repeat(m, 2), np.repeat(t, 2, 1), np.repeat(m, [2, 0, 1], 0), np.repeat(labels, labels), np.repeat(none, 2, 1)
m:pad(1), flags:pad { 0, { 2, 0 } }, limits:pad(1, { pad = math.mininteger }), none:pad(1, { pad = 7 }) | np.pad(m, 1), np.pad(flags, ((0, 0), (2, 0))), np.pad(limits, 1, constant_values=-2**63), np.pad(none, 1, constant_values=7)
sq:pad({ 1, 4 }, { pad = "clamp" }), sq:pad({ 1, 4 }, { pad = "wrap" }), sq:pad({ 1, 4 }, { pad = "mirror" }) | tuple(np.pad(sq, ((1, 1), (4, 4)), mode) for mode in ("edge", "wrap", "symmetric"))
t:tril(), holes:triu(1), flags:tril(-1), none:triu() | np.tril(t), np.triu(holes, 1), np.tril(flags, -1), none
v:windows(1, 3), t:windows(3, 2, 2), t:windows(2, 3), none:windows(2, 2) | windows(v, 3), windows(t, 2, 2)[:, :, ::2], windows(t, 3, 1), windows(none, 2, 1)
gpu.eye(3), gpu.eye(2, 4, { k = 1, dtype = "i8" }), gpu.eye(4, 2, { k = -3 }), gpu.eye(2, { k = 5 }), gpu.eye(0), gpu.eye(2, "bool") | np.eye(3, dtype="f4"), np.eye(2, 4, 1, "i1"), np.eye(4, 2, -3, "f4"), np.eye(2, k=5, dtype="f4"), np.eye(0, dtype="f4"), np.eye(2, dtype=bool)
gpu.linspace(0, 1, 7), gpu.linspace(2, -1, 4, { endpoint = false, dtype = "f64" }), gpu.linspace(3, 4, 1), gpu.linspace(0, 1, 0), gpu.linspace(-2, 5, 4, "i32") | np.linspace(0, 1, 7, dtype="f4"), np.linspace(2, -1, 4, False), np.array([3], "f4"), np.zeros(0, "f4"), np.linspace(-2, 5, 4, dtype="i4")
gpu.meshgrid(v, labels, stamps) | tuple(np.meshgrid(v, labels, stamps))
gpu.meshgrid(v, labels, { indexing = "ij" }) | tuple(np.meshgrid(v, labels, indexing="ij"))
n:zeros_like(), flags:ones_like(), m:full_like(7, "u8"), none:empty_like() | np.zeros_like(n), np.ones_like(flags), np.full_like(m, 7, "u1"), none
gpu.einsum("ij,jk->ik", m, w), gpu.einsum("ij,jk", m, w), gpu.einsum("bij,jk,li->klb", t, w, sq) | m @ w, m @ w, np.einsum("bij,jk,li->klb", t, w, sq)
gpu.einsum("ii", sq), gpu.einsum("ii->i", sq), gpu.einsum("ji", m), gpu.einsum("ijk->j", t), gpu.einsum("i,i", v, v) | float(np.trace(sq)), np.diag(sq), m.T, t.sum((0, 2)), float(v @ v)
gpu.einsum("...j,...j->...", t, m), gpu.einsum("i,j->ij", v, v), gpu.einsum("bij,bkj->bik", t, t), gpu.einsum("ij,ik", none, none) | (t * m).sum(2), np.outer(v, v), t @ t.mT, none.T @ none
gpu.einsum("ij,kj", bytes, bytes), gpu.einsum("ij,jk", n, w), gpu.einsum(",i->i", one, v), gpu.einsum("i,i", small, small) | bytes.astype("i8") @ bytes.T, n.astype("f4") @ w, one * v, int(small.astype("i8") @ small)
t:tensordot(m), m:tensordot(w, 1), t:tensordot(w, { { 1, 3 }, { 2, 1 } }), v:tensordot(v, 0), m:tensordot(m) | np.tensordot(t, m), m @ w, np.tensordot(t, w, ((0, 2), (1, 0))), np.outer(v, v), float((m * m).sum())
t:vecdot(m), m:vecdot(m, 1, { keep = false }), small:vecdot(small), none:vecdot(none, 1) | np.vecdot(t, m)[..., None], np.vecdot(m, m, axis=0), int(small.astype("i8") @ small), np.zeros((1, 3), "f4")
t:softmax { axis = 1 }, t:softmax { axis = -2 }, t:softmax { axis = 3 }, none:softmax { axis = 1 } | *(th(F.softmax, t, dim=k) for k in range(3)), none
(m * 100):log_softmax(), d:log_softmax { axis = 1 }, h:log_softmax(), none:log_softmax() | th(F.log_softmax, m * 100, dim=1), th(F.log_softmax, d, dim=0), th(F.log_softmax, h, dim=0), none
gpu.array({ 1e8, 1e8 + 8, 1e8 + 16 }):var(), gpu.array({ 1e8, 1e8 + 8 }):std() | float(np.var([0, 8, 16])), 4.0
holes:log_softmax(), holes:log_softmax { axis = 1 }, holes:cross_entropy({ 1, 2, 3, 4 }, { reduction = "none" }) | th(F.log_softmax, holes, dim=1), th(F.log_softmax, holes, dim=0), th(F.cross_entropy, holes, np.arange(4), reduction="none")
m:cross_entropy(labels), m:cross_entropy({ 1, 2, 3 }, { reduction = "sum" }), m:cross_entropy(labels, { reduction = "none" }), v:cross_entropy(2) | float(th(F.cross_entropy, m, labels - 1)), float(th(F.cross_entropy, m, np.arange(3), reduction="sum")), th(F.cross_entropy, m, labels - 1, reduction="none"), float(th(F.cross_entropy, v, 1))
image:max_pool(2), image:max_pool(3, { stride = 2, padding = 1 }), t:max_pool({ 2 }, { stride = 1 }) | channels_last(F.max_pool2d, image, kernel_size=2), channels_last(F.max_pool2d, image, kernel_size=3, stride=2, padding=1), channels_last(F.max_pool1d, t, kernel_size=2, stride=1)
image:avg_pool { 2, 3 }, image:avg_pool(3, { stride = { 1, 2 }, padding = 1 }) | channels_last(F.avg_pool2d, image, kernel_size=(2, 3)), channels_last(F.avg_pool2d, image, kernel_size=3, stride=(1, 2), padding=1)
small:unsqueeze(2):max_pool({ 2 }, { padding = 1 }), holes:max_pool { 2 } | np.array([[-128], [127], [127]], "i1"), holes.reshape(2, 2, 4).max(1)
image:resize { 3, 7 }, image:resize({ 7, 3 }, { mode = "nearest" }), t:resize { 5 } | channels_last(F.interpolate, image, size=(3, 7), mode="bilinear"), channels_last(F.interpolate, image, size=(7, 3), mode="nearest-exact"), channels_last(F.interpolate, t, size=5, mode="linear")
"""


def describe(x):
    if not isinstance(x, np.ndarray):
        return x
    digits = 7 if x.dtype in ("f2", "f4") else 17
    values = [float(f"{e:.{digits + 2}g}") for e in x.ravel().tolist()] if x.dtype.kind == "f" else x.ravel().tolist()
    return {"dtype": DTYPES[x.dtype.name], "shape": x.shape, "values": values}


def line(x):
    return json.dumps(x, separators=(",", ":"))


scope = dict(globals(), **INPUTS, windows=np.lib.stride_tricks.sliding_window_view)
cases = []
for case in CASES.strip().splitlines():
    lua, python = case.split(" | ")
    results = eval(f"({python})", scope)
    cases.append(line([lua, [describe(x) for x in (results if isinstance(results, tuple) else [results])]]))
inputs = line({name: describe(x) for name, x in INPUTS.items()})
text = '{"inputs":%s,\n"cases":[\n%s\n]}\n' % (inputs, ",\n".join(cases))
pathlib.Path(__file__).with_name("expected.json").write_text(text)
