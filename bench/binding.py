"""A Lua state of libgputile.so that works on PyTorch's tensors and stream."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint32, c_void_p
from pathlib import Path

import torch

BENCH = Path(__file__).resolve().parent
BUILD = BENCH.parent / "build"

DTYPES = {
    torch.int8: b"i8",
    torch.uint8: b"u8",
    torch.float8_e4m3fn: b"f8e4m3",
    torch.bfloat16: b"bf16",
    torch.float16: b"f16",
    torch.float32: b"f32",
    torch.float64: b"f64",
    torch.complex64: b"c64",
    torch.complex128: b"c128",
    torch.int32: b"i32",
    torch.int64: b"i64",
    torch.bool: b"bool",
}


class Array(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device", c_char_p),
        ("dtype", c_char_p),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("ndim", c_int32),
        ("flags", c_uint32),
    ]


@functools.cache
def library():
    lib = ctypes.CDLL(str(BUILD / "libgputile.so"))
    lib.gputile_open.restype = c_void_p
    lib.gputile_error.restype = c_char_p
    lib.gputile_error.argtypes = lib.gputile_close.argtypes = [c_void_p]
    lib.gputile_run.argtypes = [c_void_p, c_char_p, c_char_p]
    lib.gputile_wrap.argtypes = [c_void_p, c_char_p, POINTER(Array), c_void_p, c_void_p]
    lib.gputile_set_stream.argtypes = [c_void_p, c_char_p, c_void_p]
    return lib


class State:
    def __init__(self, on_gpu=True):
        self.lib = library()
        self.lua = self.lib.gputile_open()
        self.held = []  # what Lua's globals stand for; a tensor must outlive its array
        if on_gpu:
            self.check(self.lib.gputile_set_stream(self.lua, b"cuda:0", torch.cuda.current_stream().cuda_stream))
        self.run(f"jobs = dofile [==[{BENCH / 'kernels.lua'}]==]")

    def close(self):
        self.lib.gputile_close(self.lua)
        self.held.clear()

    def forget(self):
        self.run(f"for i = 1, {len(self.held)} do _G['held' .. i] = nil end collectgarbage() require('gpu').sync()")
        self.held.clear()

    def check(self, status):
        if status != 0:
            raise RuntimeError(self.lib.gputile_error(self.lua).decode(errors="replace"))

    def run(self, source):
        self.check(self.lib.gputile_run(self.lua, source.encode(), b"bench"))

    def hold(self, value):
        self.held.append(value)
        return f"held{len(self.held)}"

    def expression(self, value):
        """Lua text for a boolean, a number, or a tensor, which is wrapped without a copy."""
        if not isinstance(value, torch.Tensor):
            return str(value).lower()
        name, sides = self.hold(value), c_int64 * value.dim()
        shape, strides = sides(*value.shape), sides(*value.stride())
        array = Array(value.data_ptr(), str(value.device).encode(), DTYPES[value.dtype], shape, strides, value.dim(), 0)
        self.check(self.lib.gputile_wrap(self.lua, name.encode(), array, None, None))
        return name

    def job(self, name, config, *args):
        """Returns a function that launches one of the jobs in kernels.lua."""
        launch = self.hold(None)
        self.run(f"{launch} = jobs.{name}({config.lua()}, {', '.join(map(self.expression, args))}).launch")
        return lambda: self.run(f"{launch}()")
