"""Exchanges PyTorch's tensors with a script by DLPack, through ctypes and with no copy. It needs PyTorch 2.9.

python3 tensors.py [path of libgputile.so]
"""

import ctypes
import sys
from ctypes import POINTER, PYFUNCTYPE, byref, c_char_p, c_int, c_size_t, c_void_p, py_object, pythonapi, string_at

# A capsule points to its name, so these must last.
UNUSED, USED = b"dltensor_versioned", b"used_dltensor_versioned"
capsule_new = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", pythonapi))
capsule_pointer = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", pythonapi))
capsule_rename = PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_SetName", pythonapi))
Write = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_size_t)


class Script:
    """A Lua state. Tensors from `get` must not be used after `close`."""

    def __init__(self, library):
        self.lib = lib = ctypes.CDLL(library)
        lib.gputile_open.restype = c_void_p
        lib.gputile_error.restype = lib.gputile_traceback.restype = c_char_p
        lib.gputile_error.argtypes = lib.gputile_traceback.argtypes = lib.gputile_close.argtypes = [c_void_p]
        lib.gputile_run.argtypes = [c_void_p, c_char_p, c_char_p]
        lib.gputile_set_stream.argtypes = lib.gputile_from_dlpack.argtypes = [c_void_p, c_char_p, c_void_p]
        lib.gputile_to_dlpack.argtypes = [c_void_p, c_char_p, POINTER(c_void_p)]
        lib.gputile_set_output.argtypes = [c_void_p, Write, c_void_p]
        self.state = lib.gputile_open()
        # The script prints to sys.stdout, which a notebook shows. The callback must last as long as the state.
        self.write = Write(lambda _, text, length: print(string_at(text, length).decode(errors="replace"), end=""))
        self.check(lib.gputile_set_output(self.state, self.write, None))

    def close(self):
        self.lib.gputile_close(self.state)

    def check(self, status):
        if status != 0:
            lines = self.lib.gputile_error(self.state), self.lib.gputile_traceback(self.state)
            raise RuntimeError(b"\n".join(lines).decode(errors="replace"))

    def set_stream(self, device, stream):
        self.check(self.lib.gputile_set_stream(self.state, device.encode(), stream))

    def run(self, source):
        self.check(self.lib.gputile_run(self.state, source.encode(), None))

    def put(self, name, tensor, **options):
        capsule = tensor.__dlpack__(max_version=(1, 1), **options)
        self.check(self.lib.gputile_from_dlpack(self.state, name.encode(), capsule_pointer(capsule, UNUSED)))
        capsule_rename(capsule, USED)  # the script calls the deleter now

    def get(self, name):
        """Returns a capsule, which must be consumed."""
        tensor = c_void_p()
        self.check(self.lib.gputile_to_dlpack(self.state, name.encode(), byref(tensor)))
        return capsule_new(tensor, UNUSED, None)


def main():
    import torch

    script = Script(sys.argv[1] if len(sys.argv) > 1 else "libgputile.so.0")
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    if device != "cpu":
        script.set_stream(device, torch.cuda.current_stream().cuda_stream)  # so neither side needs to wait

    x = torch.randn(300, 200, device=device)
    expected = torch.softmax(x.T, dim=1)
    script.put("x", x.T)
    script.run("y = gpu.softmax(x); x:fill(1)")
    y, same = (torch.from_dlpack(script.get(name)) for name in ("y", "x"))

    torch.testing.assert_close(y, expected)
    assert same.data_ptr() == x.data_ptr() and bool((x == 1).all())
    del y, same
    script.run("print 'ok'")
    script.close()


if __name__ == "__main__":
    main()
