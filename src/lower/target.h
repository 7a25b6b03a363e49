// What a GPU can do. The passes and the kernel library ask for these, and never for the name of an architecture.
#pragma once

#include <stdbool.h>

// X(name): gpu.device() shows each under this name.
#define CAPABILITIES(X) \
  X(async_copy)     /* cp.async: a thread copies to shared memory without waiting */ \
  X(relayed_copies) /* there is no such instruction: they wait in registers, for a trip of their loop */ \
  X(mma_sync)       /* a warp's instructions for the tensor cores, on f16 */ \
  X(bf16_mma)       /* on bf16 too */ \
  X(other_mma)      /* and on tf32, 8-bit integers and the f8s */ \
  X(ldmatrix) \
  X(short_f8_sums) /* those may keep as few as 13 bits of fraction in a sum of f8 products */ \
  X(f64_mma)       /* they multiply f64 too, and faster than multiply-adds do */ \
  X(stmatrix) \
  X(tma)              /* the Tensor Memory Accelerator, with barriers in shared memory */ \
  X(clusters)         /* of blocks that run together, and share TMA loads by multicast */ \
  X(wgmma)            /* four warps' instructions for the tensor cores, which run in the background */ \
  X(register_trading) /* setmaxnreg: one warpgroup hands registers to the others */ \
  X(early_start)      /* a kernel may start while the one before it ends */ \
  X(textures)         /* a texture unit that can sample an array */ \
  X(progress)         /* a block that has started keeps running while another waits for it */ \
  X(subnormals)       /* arithmetic keeps those floats */ \
  X(f64)              /* arithmetic in that dtype */

typedef struct Target {
  char name[16];    // for messages alone
  int lane_bits;    // a warp has 2^lane_bits lanes; it is 5 wherever there is mma_sync, stmatrix, tma or wgmma
  int shared_bytes; // the most that a block can have
  unsigned dialect; // for its back end's emitter alone
#define X(capability) bool capability;
  CAPABILITIES(X)
#undef X
} Target;

static inline int target_lanes(const Target *target) { return 1 << target->lane_bits; }
