rockspec_format = "3.0"
package = "gputile"
version = "dev-1"
source = {
  -- `luarocks make` builds the working tree and ignores this.
  -- To pack a source rock, put your clone's full path for the dot.
  url = "git+file://.",
}
description = {
  summary = "GPU tile programming for Lua 5.4 and 5.5",
  detailed = [[
Turns Lua functions into CUDA kernels at run time, and runs them on the CPU where there is no GPU.
Installs the module `gpu` and the interpreter `gputile`.]],
  license = "MIT",
  labels = { "gpu", "cuda" },
}
supported_platforms = { "linux" }
dependencies = { "lua >= 5.4, < 5.6" }
-- Only their headers: the libraries are opened on first use. So is OpenBLAS, for gpu.linalg, which needs no header.
external_dependencies = { LIBZIP = { header = "zip.h" }, LIBCSV = { header = "csv.h" } }
build = {
  type = "make",
  build_target = "build/gpu.so build/gputile",
  build_variables = {
    CFLAGS = "$(CFLAGS)",
    CPPFLAGS = "-I$(LIBZIP_INCDIR) -I$(LIBCSV_INCDIR)",
    LIBFLAG = "$(LIBFLAG)",
    LUA = "$(LUA)",
    LUA_INCDIR = "$(LUA_INCDIR)",
    LUA_LIBDIR = "$(LUA_LIBDIR)",
    LUALIB = "$(LUALIB)",
  },
  install_pass = false,
  install = {
    lib = { gpu = "build/gpu.so" },
    bin = { gputile = "build/gputile" },
  },
}
test = { type = "command", command = "make test" }
