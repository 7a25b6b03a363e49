"""Rows for the photo pipeline and the simulations in examples/, and for sampling beside the texture unit."""

import math

import torch
import torch.nn.functional as F
from binding import BENCH
from table import at_least, row

HEIGHT, WIDTH, SCALE = 4000, 6000, 0.75
FIELD_SIDE = 8192
BODIES = 65536

NBODY = r"""
extern "C" __global__ void __launch_bounds__(THREADS) attract(const float *in, float *out, int n, float dt, float e2) {
  __shared__ float4 others[THREADS];
  int i = blockIdx.x * THREADS + threadIdx.x;
  float x = in[i], y = in[n + i], z = in[2 * n + i], ax = 0, ay = 0, az = 0;
  for (int j = threadIdx.x; j < n; j += THREADS) {
    others[threadIdx.x] = make_float4(in[j], in[n + j], in[2 * n + j], in[3 * n + j]);
    __syncthreads();
#pragma unroll 32
    for (int k = 0; k < THREADS; k++) {
      float4 other = others[k];
      float dx = other.x - x, dy = other.y - y, dz = other.z - z;
      float r = rsqrtf(fmaf(dx, dx, fmaf(dy, dy, fmaf(dz, dz, e2)))), s = other.w * r * r * r;
      ax += dx * s, ay += dy * s, az += dz * s;
    }
    __syncthreads();
  }
  float pull[] = {ax, ay, az};
  for (int axis = 0; axis < 3; axis++) {
    float v = out[(4 + axis) * n + i] = in[(4 + axis) * n + i] + dt * pull[axis];
    out[axis * n + i] = in[axis * n + i] + dt * v;
  }
  out[3 * n + i] = in[3 * n + i];
}"""

# Four rows to a thread. The texture's element centres are at halves, and count from 0.
TEXTURE = r"""
extern "C" __global__ void warp(cudaTextureObject_t image, float *out, int height, int width,
                                float a, float b, float c, float d, float e, float f) {
  int j = blockIdx.x * 32 + threadIdx.x + 1;
  float values[4];
  for (int k = 0; k < 4; k++) {
    int i = blockIdx.y * 32 + k * 8 + threadIdx.y + 1;
    values[k] = tex2D<float>(image, d * i + e * j + f - 0.5f, a * i + b * j + c - 0.5f);
  }
  for (int k = 0; k < 4; k++) {
    int i = blockIdx.y * 32 + k * 8 + threadIdx.y + 1;
    if (i <= height && j <= width) out[(i - 1) * width + j - 1] = values[k];
  }
}"""


def add_jobs(contest):
    contest.lua.run(f"loadfile [==[{BENCH / 'pictures.lua'}]==] (jobs, [==[{BENCH.parent / 'examples'}]==])")


def scene(channels):
    """Broad shapes under fine grain, from 0 to 1."""
    shapes = F.interpolate(torch.rand(1, channels, 40, 60, device="cuda"), (HEIGHT, WIDTH), mode="bilinear")[0]
    return 0.9 * shapes + 0.1 * torch.rand_like(shapes)


def torch_photo(image, size):
    """The example's steps and default settings."""

    def gaussian(sigma):
        radius = math.ceil(3 * sigma)
        weights = torch.softmax(-0.5 * (torch.arange(-radius, radius + 1, device="cuda") / sigma) ** 2, 0)
        down, across = weights.view(-1, 1).repeat(3, 1, 1, 1), weights.repeat(3, 1, 1, 1)
        return lambda x: F.conv2d(F.conv2d(F.pad(x, [radius] * 4, "replicate"), down, groups=3), across, groups=3)

    blur, mask = gaussian(0.8), gaussian(2)

    def run():
        x = image.permute(2, 0, 1)[None].to(torch.float32, memory_format=torch.contiguous_format)
        x = blur(F.interpolate(x, size, mode="bilinear").div_(255))
        x = torch.lerp(mask(x), x, 2.0).clamp_(0, 1)[0]
        luma = (0.299 * x[0]).add_(x[1], alpha=0.587).add_(x[2], alpha=0.114)
        darker = F.pad(torch.histc(luma, 256, -0.5 / 255, 255.5 / 255).cumsum(0) / luma.numel(), (1, 0))
        place = (luma * 255).add_(0.5)
        bins = place.int()
        spread = torch.lerp(darker[bins], darker[1:][bins], place.frac_())
        x = x.add_(spread.sub_(luma), alpha=0.5).clamp_(0, 1).pow_(1 / 1.1)
        x = torch.lerp(x, torch.rsub(x, 3, alpha=2).mul_(x).mul_(x), 0.3).mul_(255).round_()
        return x.permute(1, 2, 0).to(torch.uint8, memory_format=torch.contiguous_format).flatten(1)

    return run


@row("photo", "programs")
def photo(contest):
    add_jobs(contest)
    image = (255 * scene(3)).permute(1, 2, 0).to(torch.uint8).contiguous()
    size = int(HEIGHT * SCALE), int(WIDTH * SCALE)
    out, peer = image.new_empty(*size, 3), torch_photo(image, size)
    contest.expect(out.flatten(1), peer().float(), 2e-3, reset=out.zero_)
    contest.library("photo", image, out)
    contest.peer("PyTorch", peer)
    return contest.rates(HEIGHT * WIDTH / 1e9, "Gpixel/s", at_least(3, "PyTorch"))


@row("texture-rotate", "programs", 1, math.radians(30), True)
@row("texture-resize", "programs", SCALE, 0, True)
@row("sample-rotate", "programs", 1, math.radians(30), False)
@row("sample-resize", "programs", SCALE, 0, False)
def sample(contest, scale, angle, by_texture):
    """One f32 channel. The peer reads the same memory; `texture array` reads a tiled copy, whose making is not timed."""
    import cupy
    from cupy.cuda import runtime, texture

    add_jobs(contest)
    image = scene(1)[0]
    height, width = int(HEIGHT * scale), int(WIDTH * scale)
    out = image.new_empty(height, width)
    a, b = math.cos(angle) / scale, math.sin(angle) / scale
    c = (HEIGHT + 1 - a * (height + 1) - b * (width + 1)) / 2
    f = (WIDTH + 1 + b * (height + 1) - a * (width + 1)) / 2
    terms = a, b, c, -b, a, f

    i, j = (torch.arange(1, n + 1, device="cuda", dtype=torch.float64) for n in (height, width))
    y, x = a * i[:, None] + b * j + c, -b * i[:, None] + a * j + f
    places = torch.stack([(2 * x - 1) / WIDTH - 1, (2 * y - 1) / HEIGHT - 1], -1)
    reference = F.grid_sample(image.double()[None, None], places[None], padding_mode="border", align_corners=False)
    contest.expect(out, reference[0, 0], 1e-3)  # the texture unit's weights have 8 bits
    contest.ours("warp", "8x128 16x32 32x16 32x32", image, out, int(by_texture), *terms)

    channel = texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindFloat)
    tiled, plain = texture.CUDAarray(channel, WIDTH, HEIGHT), cupy.asarray(image)
    tiled.copy_from(plain)
    pitch = dict(arr=plain, chDesc=channel, width=WIDTH, height=HEIGHT, pitchInBytes=4 * WIDTH)
    resources = {
        "texture": lambda: texture.ResourceDescriptor(runtime.cudaResourceTypePitch2D, **pitch),
        "texture array": lambda: texture.ResourceDescriptor(runtime.cudaResourceTypeArray, cuArr=tiled),
    }
    kernel, grid = cupy.RawKernel(TEXTURE, "warp"), (-(-width // 32), -(-height // 32))

    def prepare(resource):
        clamp, linear = runtime.cudaAddressModeClamp, runtime.cudaFilterModeLinear
        mode = texture.TextureDescriptor((clamp, clamp), linear, runtime.cudaReadModeElementType)
        unit = texture.TextureObject(resource(), mode)
        args = (unit, out.data_ptr(), cupy.int32(height), cupy.int32(width), *map(cupy.float32, terms))
        return lambda: kernel(grid, (32, 8), args)

    for name, resource in resources.items():
        contest.enter(name, "", lambda resource=resource: prepare(resource))
    return contest.rates(out.numel() / 1e9, "Gpixel/s", at_least(0.83, "texture") if by_texture else None)


@row("reaction", "programs")
def reaction(contest):
    add_jobs(contest)
    field = torch.rand(2, FIELD_SIDE, FIELD_SIDE, device="cuda")
    out, (u, v) = torch.empty_like(field), field.double()

    def laplacian(plane):
        return sum(plane.roll(step, axis) for step in (-1, 1) for axis in (0, 1)) - 4 * plane

    eaten = u * v * v
    after = u + 0.2 * laplacian(u) - eaten + 0.037 * (1 - u), v + 0.1 * laplacian(v) + eaten - 0.097 * v
    contest.expect(out, torch.stack(after), 1e-5)
    contest.ours("reaction", "16x128 8x128", field, out)
    contest.unchecked("copy", lambda: out.copy_(field))  # it moves the same bytes
    return contest.bandwidth(8 * field.numel(), at_least(0.8, "copy"))


@row("nbody", "programs")
def nbody(contest):
    import cupy

    add_jobs(contest)
    dt, softening = 0.01, 0.05
    bodies = torch.rand(7, BODIES, device="cuda")
    bodies[3] /= 100  # heavy enough for the pull to outweigh the first velocity
    out, after = torch.empty_like(bodies), bodies.double()
    places, masses = after[:3].clone(), after[3]
    for first in range(0, BODIES, 2048):
        offsets = places[:, None, :] - places[:, first : first + 2048, None]
        strengths = masses * (offsets.square().sum(0) + softening**2).rsqrt() ** 3
        after[4:, first : first + 2048] += dt * (offsets * strengths).sum(2)
    after[:3] += dt * after[4:]
    contest.expect(out, after, 1e-4)
    contest.ours("nbody", "32x32w4 64x32w8 128x32w16", bodies, out)

    def cuda_c(config):
        (threads,) = config.tile
        kernel = cupy.RawKernel(NBODY, "attract", ("--use_fast_math", f"-DTHREADS={threads}"))
        args = (bodies.data_ptr(), out.data_ptr(), cupy.int32(BODIES), cupy.float32(dt), cupy.float32(softening**2))
        return lambda: kernel((BODIES // threads,), (threads,), args)

    contest.tuned("CUDA", "128 256 512", cuda_c)
    return contest.rates(BODIES**2 / 1e9, "Gpair/s", at_least(0.95, "CUDA"))
