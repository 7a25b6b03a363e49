// A CUDA host that shares device memory and a stream with a script. Its own kernels and the script's run in the order
// in which they were queued, and nothing waits until the end.
//
//   nvcc stream.cu $(pkg-config --cflags --libs gputile) -o stream && ./stream
#include <cstdio>
#include <gputile.h>
#include <vector>

constexpr int COUNT = 1 << 20, THREADS = 256;
constexpr char SCRIPT[] = "function scale(values, factor)\n"
                          "  gpu.map(function(x, k) return k * x + 1 end, values, factor, { out = values })\n"
                          "end";

__global__ void count_up(int *values) {
  values[blockIdx.x * THREADS + threadIdx.x] = blockIdx.x * THREADS + threadIdx.x;
}
__global__ void negate(int *values) { values[blockIdx.x * THREADS + threadIdx.x] *= -1; }

int main() {
  cudaStream_t stream;
  int *values;
  lua_State *L = gputile_open();
  if (!L || cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) || cudaMalloc(&values, COUNT * sizeof(int))) {
    puts(cudaGetErrorString(cudaGetLastError()));
    return 1;
  }
  const int64_t length = COUNT;
  gputile_value arguments[2] = {};
  arguments[0].type = GPUTILE_ARRAY, arguments[0].array = {values, "cuda:0", "i32", &length, nullptr, 1, 0};
  arguments[1].type = GPUTILE_INTEGER, arguments[1].integer = 3;
  std::vector<int> results(COUNT);

  bool failed = gputile_set_stream(L, "cuda:0", stream) || gputile_run(L, SCRIPT, nullptr);
  count_up<<<COUNT / THREADS, THREADS, 0, stream>>>(values);
  failed = failed || gputile_call(L, "scale", arguments, 2, nullptr, 0); // with no `release`, this does not wait
  negate<<<COUNT / THREADS, THREADS, 0, stream>>>(values);
  cudaMemcpyAsync(results.data(), values, COUNT * sizeof(int), cudaMemcpyDeviceToHost, stream);
  failed = failed || gputile_sync(L);

  int wrong = 0;
  for (int i = 0; i < COUNT; i++) wrong += results[i] != -(3 * i + 1);
  puts(failed ? gputile_error(L) : wrong ? "wrong values" : "ok");
  gputile_close(L); // before the stream's end
  cudaFree(values);
  cudaStreamDestroy(stream);
  return failed || wrong;
}
