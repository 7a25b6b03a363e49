local gpu = require "gpu"
local refuses = require "module.mistakes"
local support = require "support"

local SCALE = [[
template <class T> __global__ void scale(T *to, const T *from, T by, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) to[i] = from[i] * by;
}]]
local SIGNATURE = { "f32*", "const f32 *", "f32", "i32" }

support.each_gpu("gpu.cuda", function(device)
  if not device:find "^cuda" then return end
  it("passes arrays and numbers, in streams and graphs too, and refuses what does not fit", function()
    local k, grid = gpu.cuda(SCALE, "scale<float>", SIGNATURE), { 2, block = 2 }
    local a, b = gpu.array { 1, 2, 3, 4 }, gpu.zeros(4)
    gpu.stream():run(k.launch, k, grid, b, a:broadcast(4), 0.5, 3)
    assert.same({ 0.5, 1, 1.5, 0 }, b:totable())
    gpu
      .capture(function()
        k:launch(grid, a, b, 4, 4)
        k:launch(grid, b, a, 3, 4)
      end)
      :launch()
    k:launch({ 0, block = 1 }, b, a, 0, 4)

    refuses(function() k:launch(grid, b, a, 1) end, "takes 4 arguments", "not 3")
    refuses(function() k:launch(grid, b, gpu.zeros(4, "f64"), 1, 4) end, "argument 2", "f32*", "f64")
    refuses(function() k:launch(grid, b, a, a, 4) end, "argument 3 must be a number")
    refuses(function() k:launch(grid, b, a, 1, 1 << 40) end, "i32 cannot hold")
    refuses(function() k:launch(grid, b, a:flip(1), 1, 4) end, "strides")
    refuses(function() k:launch(grid, b:broadcast(4), a, 1, 4) end, "read-only")
    refuses(function() k:launch(grid, b, a:to "cpu", 1, 4) end, "one device")
    refuses(function() k:launch(2, b, a, 1, 4) end, "block = 256")
    refuses(function() k:launch({ 2, block = { 64, 64 } }, b, a, 1, 4) end, "at most 1024")
    refuses(function() k:launch({ 2, block = 1, shared = 1 << 19 }, b, a, 1, 4) end, "shared memory")
    refuses(function() k:launch({ 2, block = 1, warps = 4 }, b, a, 1, 4) end, "unknown key 'warps'")
    assert.same({ 6, 12, 18, 0 }, b:totable())
  end)

  it("has grids and blocks of three axes, and much shared memory", function()
    local source = [[
      extern "C" __global__ void reverse(long long *out, long long far) {
        extern __shared__ int staged[];
        int thread = threadIdx.y * blockDim.x + threadIdx.x;
        staged[far + thread] = 100 * blockIdx.z + thread;
        __syncthreads();
        out[blockIdx.z * 4 + thread] = staged[far + 3 - thread];
      }]]
    local out = gpu.empty(8, "i64")
    gpu.cuda(source, "reverse", { "i64*", "i64" }):launch({ 1, 1, 2, block = { 2, 2 }, shared = 60016 }, out, 15000)
    assert.same({ 3, 2, 1, 0, 103, 102, 101, 100 }, out:totable())
  end)
end)

describe("gpu.cuda, with no GPU in use,", function()
  before_each(function() gpu.use "cpu" end)
  local function problem(source, name, signature)
    local ok, message = pcall(function() gpu.cuda(source, name, signature):compile "sm_80" end)
    assert.is_false(ok)
    assert.matches("^[^\n]*cuda_spec.lua:%d+: ", message)
    return message
  end

  it("compiles, and does not launch", function()
    local k, a = gpu.cuda(SCALE, "scale<float>", SIGNATURE), gpu.zeros(1)
    assert.matches("mul%.f32", k:compile("sm_80").ptx)
    refuses(function() k:launch({ 1, block = 1 }, a, a, 1, 1) end, "only on a CUDA device")
    gpu.cuda("__global__ void k(void *, float4 *, unsigned short *) {}", "k", { "u8*", "f32*", "f16*" }):compile "sm_80"
  end)

  it("finds cooperative groups and CUB where they are installed beside NVRTC", function()
    local folder = gpu.info():match "\nNVRTC +[%d.]+, ([^\n]*)/"
    local function has(header)
      for _, place in ipairs { "include", "include/cccl", "../cuda_runtime/include", "../cuda_cccl/include" } do
        local file <close> = io.open(("%s/../%s/%s"):format(folder, place, header))
        if file then return true end
      end
    end
    if not (has "cooperative_groups.h" and has "cub/cub.cuh") then return pending "CUDA's headers are not installed" end
    local source = [[
      #include <cooperative_groups.h>
      #include <cub/block/block_reduce.cuh>
      #include <cuda_fp16.h>
      __global__ void total(float *out, const __half *x) {
        __shared__ cub::BlockReduce<float, 128>::TempStorage room;
        unsigned rank = cooperative_groups::this_thread_block().thread_rank();
        float sum = cub::BlockReduce<float, 128>(room).Sum(__half2float(x[rank]));
        if (rank == 0) *out = sum;
      }]]
    assert.matches("shfl%.sync", gpu.cuda(source, "total", { "f32*", "const f16*" }):compile("sm_80").ptx)
  end)

  it("shows NVRTC's log", function()
    assert.matches(
      'kernel.cu%(2%): error: identifier "nothing"',
      problem("__global__ void k() {\n nothing; }", "k", {})
    )
    assert.matches("no one __global__ function 'other'", problem(SCALE, "other", SIGNATURE))
  end)

  it("refuses a signature that is not the kernel's", function()
    for expected, signature in pairs {
      ["it has 3 entries"] = { "f32*", "f32*", "f32" },
      ["entry 1 is f64%*"] = { "f64*", "f32*", "f32", "i32" },
      ["entry 2 is i64"] = { "f32*", "i64", "f32", "i32" },
      ["entry 3 is i32"] = { "f32*", "f32*", "i32", "i32" },
      ["entry 4 is i64"] = { "f32*", "f32*", "f32", "i64" },
    } do
      assert.matches(
        "signature does not match .*'scale<float>': " .. expected,
        problem(SCALE, "scale<float>", signature)
      )
    end
    refuses(function() gpu.cuda(SCALE, "scale", { "float*" }) end, "entry 1", "'float*'")
    refuses(function() gpu.cuda(SCALE, "k); evil(", {}) end, "not the name of a function")
    refuses(function() gpu.cuda(SCALE, "scale") end, "signature")
  end)
end)
