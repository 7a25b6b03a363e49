local shell = require "cli.shell"
local support = require "support"

local FOREIGN = "this host would start without the sanitizer's library"

local function works(command) return select(3, shell.run(command)) == 0 end

support.each_device("a host", function(device)
  local path = shell.scratch()
  local LINK = "-Lbuild -lgputile -lpthread"

  local function check(command)
    assert.equal(
      "ok\n",
      shell.output(("GPUTILE_DEVICE=%s LD_LIBRARY_PATH=build:$LD_LIBRARY_PATH %s"):format(device, command))
    )
  end

  it("in C has a script draw into its frame buffer", function()
    shell.output(("cc -Wall -Wextra -Werror -Isrc examples/embed/frame.c %s -o %s"):format(LINK, path "frame"))
    check(path "frame")
  end)

  it("in C runs the photo script on that buffer, reloads it when it is edited, and outlives a bad edit", function()
    shell.output(("cc -Isrc examples/embed/frame.c %s -o %s"):format(LINK, path "frame"))
    local script, log = path "it's.lua", shell.write(path "log", "")
    local function with_gamma(gamma)
      local settings =
        "photo.defaults = { blur = 0, radius = 0, sharpen = 0, equalise = 0, gamma = %.1f, contrast = 0 }"
      return (shell.read("examples/photo/photo.lua"):gsub("photo.defaults = %b{}", settings:format(gamma)))
    end
    shell.write(script, with_gamma(1))
    local command = "GPUTILE_DEVICE=%s LD_LIBRARY_PATH=build:$LD_LIBRARY_PATH %s %s >%s"
    local host <close> = io.popen(command:format(device, path "frame", shell.quote(script), log), "w")
    for frame, edit in ipairs { with_gamma(2), "local = 1", with_gamma(0.5) } do
      local wait = "until [ $(grep -c 'middle pixel' %s) -ge %d ]; do sleep 0.05; done"
      shell.output("timeout 100 sh -c " .. shell.quote(wait:format(log, frame)))
      shell.write(script, edit)
      host:write("\n"):flush()
    end
    assert.is_true(host:close())

    local pixels, printed = shell.read(log):gmatch "middle pixel is (%d+) (%d+) (%d+)", shell.read(log)
    assert.matches("it's.lua:1: <name> expected", printed, 1, true)
    for _, gamma in ipairs { 1, 2, 2, 0.5 } do
      local got = { pixels() }
      for c = 1, 3 do
        assert.near(255 * (((76 ~ 46) * c & 255) / 255) ^ (1 / gamma), tonumber(got[c]), 0.51)
      end
    end
  end)

  it("in Rust computes a dot product and a convolution", function()
    if support.sanitized then return pending(FOREIGN) end
    if not works "rustc --version" then return pending "rustc is not installed" end
    shell.output("rustc --edition 2021 -D warnings -L build examples/embed/signal.rs -o " .. path "signal")
    check(path "signal")
  end)

  describe("with another Lua", function()
    local PRIVATE = "build/libgputile-private.so"
    local function lacks()
      if support.sanitized then return FOREIGN end
      if not works("test -e " .. PRIVATE) then return "the build found no static library of Lua's" end
      if not works "luajit -v" then return "LuaJIT is not installed" end
    end

    it("in LuaJIT lends a picture through the FFI", function()
      if lacks() then return pending(lacks()) end
      check("luajit examples/embed/luajit.lua " .. PRIVATE)
    end)

    it("is told that the ordinary library will not do", function()
      if lacks() then return pending(lacks()) end
      local host = [[
        local ffi = require "ffi"
        ffi.cdef "void *gputile_open(void); const char *gputile_error(void *);"
        local lib = ffi.load "build/libgputile.so"
        print(lib.gputile_open() == nil, ffi.string(lib.gputile_error(nil)))]]
      assert.matches("^true\t.*use libgputile%-private%.so", shell.output("luajit -e " .. shell.quote(host)))
    end)

    it("sees none of the private Lua, whose scripts have files but no modules in C", function()
      if lacks() then return pending(lacks()) end
      local symbols = shell.output("nm -D " .. PRIVATE)
      assert.not_matches(" lua", (symbols:gsub(" w luaJIT_setmode\n", ""))) -- which is never called
      assert.matches(" T gputile_call\n", symbols)
      local script = [[
        assert(math.type(1) == "integer" and io.read "a" == "")
        assert(select(2, package.loadlib("build/gpu.so", "luaopen_gpu")):find "cannot load modules in C")
        io.stdout:write "ok\n"]]
      local host = [[
        local ffi = require "ffi"
        ffi.cdef "void *gputile_open(void); int gputile_run(void *, const char *, const char *);"
        local lib = ffi.load(%q, true)
        os.exit(lib.gputile_run(lib.gputile_open(), %q, nil))]]
      check("luajit -e " .. shell.quote(host:format(PRIVATE, script)))
    end)
  end)

  if support.standin then return end -- which serves neither the CUDA runtime nor PyTorch

  it("in CUDA C++ shares device memory and a stream", function()
    if support.sanitized then return pending(FOREIGN) end
    if not works "nvcc --version" then return pending "nvcc is not installed" end
    shell.output("nvcc -Isrc -c examples/embed/stream.cu -o " .. path "stream.o")
    if device ~= "cuda:0" then return pending "it compiles, and runs only on the first GPU" end
    shell.output(("nvcc %s %s -o %s"):format(path "stream.o", LINK, path "stream"))
    check(path "stream")
  end)

  it("in Python exchanges PyTorch's tensors", function()
    if support.sanitized then return pending(FOREIGN) end
    if not works "python3 -c 'import torch; assert torch.__version__ >= (2, 9)'" then
      return pending "PyTorch 2.9 is not installed"
    end
    check(
      (device == "cpu" and "CUDA_VISIBLE_DEVICES= " or "") .. "python3 examples/embed/tensors.py build/libgputile.so"
    )
  end)
end)
