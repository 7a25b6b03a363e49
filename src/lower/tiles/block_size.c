// Chooses how many threads hold a block's tiles. Every count here is a power of two, and is given by its exponent.
#include "lower/mma.h"
#include "lower/passes.h"

enum {
  FEWEST_THREADS = 5,
  USUAL_THREADS = 7,    // more gain nothing until registers run short
  MOST_MMA_THREADS = 8, // beyond these, a thread has too few registers for its sums
  MOST_THREADS = 10,
  MOST_WARPS = 5,
  // The elements of a tile that one thread holds.
  FMA_SHARE = 2,      // the fewest sums of multiply-adds that reuse their operands
  USUAL_SHARE = 3,    // a vector or two
  ROOMY_SHARE = 5,    // leaves registers for several tiles
  COMPUTED_SHARE = 6, // of an mma's operand that arithmetic makes
  SUMS_SHARE = 7,     // of the tensor cores' accumulator, at a register each
  LARGEST_SHARE = 8,  // all the registers that there are
};

typedef struct TileSizes {
  int largest, computed; // of any tile, and of any that arithmetic makes in registers
} TileSizes;

static void measure_node(Node *node, void *context) {
  TileSizes *sizes = context;
  if (node->op != OP_VIEW) sizes->largest = max_int(sizes->largest, position_bits(work_shape(node)));
  if (op_has(node->op, ELEMENTWISE)) sizes->computed = max_int(sizes->computed, position_bits(&node->type.shape));
}

static int clamp_int(int x, int low, int high) { return min_int(max_int(x, low), high); }

// Threads that each take the `least` share of a result, up to the usual number; twice those if they exceed the `most`.
static int threads_for_sums(int sums, int least, int most) {
  return sums - USUAL_THREADS > most ? MOST_MMA_THREADS : clamp_int(sums - least, FEWEST_THREADS, USUAL_THREADS);
}

// An f64 takes two registers. A block with a producer is often alone on its multiprocessor, so it takes its second
// four warps sooner.
static int most_mma_sync_sums(const Lowering *l, const Node *mma) {
  return SUMS_SHARE - (mma->type.dtype == DTYPE_F64) - l->target.tma;
}

static int threads_for_mma(const Lowering *l, const Node *mma, bool chained) {
  int sums = position_bits(&mma->type.shape), rows = outer_bits(mma, MMA_A);
  switch (best_unit(l, mma, NULL)) {
  case UNIT_WGMMA: // a second warpgroup, if it has rows of its own or one could not hold the sums
    return WARPGROUP_BITS + (rows > WGMMA_ROW_BITS || sums - WARPGROUP_BITS > SUMS_SHARE);
  case UNIT_MMA_SYNC: // in a chain each warp keeps whole rows, so that a result is the next operand where it lies
    if (chained) return clamp_int(MMA_LANE_BITS + rows - MMA_ROW_BITS, FEWEST_THREADS, MOST_MMA_THREADS);
    return threads_for_sums(sums, USUAL_SHARE, most_mma_sync_sums(l, mma));
  default: return threads_for_sums(sums, FMA_SHARE, ROOMY_SHARE);
  }
}

static int wanted_threads(const Lowering *l, const TileSizes *sizes) {
  // The hint counts 32 threads to a warp on any GPU, so that it leaves each the same share of a tile.
  if (l->facts.warps) return FEWEST_THREADS + log2_ceil(l->facts.warps);
  MmaSurvey survey = survey_mmas(l);
  if (!survey.mmas.count)
    return max_int(min_int(sizes->largest - USUAL_SHARE, USUAL_THREADS), sizes->largest - ROOMY_SHARE);
  int threads = min_int(sizes->computed - COMPUTED_SHARE, USUAL_THREADS); // a small mma may have large operands
  for (int i = 0; i < survey.mmas.count; i++)
    threads = max_int(threads, threads_for_mma(l, survey.mmas.items[i], survey.chained));
  return threads;
}

void choose_threads(Lowering *l) {
  TileSizes sizes = {0};
  ir_walk(l->kernel->body, measure_node, &sizes);
  int fewest = max_int(max_int(FEWEST_THREADS, l->target.lane_bits), sizes.largest - LARGEST_SHARE);
  l->thread_bits =
      clamp_int(wanted_threads(l, &sizes), fewest, min_int(MOST_THREADS, l->target.lane_bits + MOST_WARPS));
  l->plan.threads = 1 << l->thread_bits;
}
