// The order of the passes, and the attempts to fit a kernel into shared memory.
#include <string.h>

#include "lower/passes.h"
#include "opt/opt.h"

enum { USUAL_STAGES = 8, MOST_STAGES = 16, MOST_BYTES = 96 << 20, PRINTING_BYTES = 64 << 20 };

static void tidy(Lowering *l) {
  opt_cse(l->kernel);
  opt_dce(l->kernel);
}

// What a pass can count on once another has run.
typedef enum Property {
  ALIGNMENT = 1 << 0,   // the ranges of extents hold the launch's facts
  SAMPLERS = 1 << 1,    // no TEXTURE is left
  UNROLLED = 1 << 2,    // the loads of a stencil stand side by side
  SHAPES = 1 << 3,      // the shapes of loads and mmas are final
  NO_EXITS = 1 << 4,    // a block that may get a producer never leaves early, and a cluster's spare ones do nothing
  PADDED = 1 << 5,      // what lies past a side that is no power of two cannot matter
  ORDER = 1 << 6,       // l->order
  MMA_FORMS = 1 << 7,   // no mma will be replaced
  THREADS = 1 << 8,     // l->thread_bits
  MMA_PLANS = 1 << 9,   // each mma's unit and layouts
  LOOPS = 1 << 10,      // no loop on tiles will be copied, so each node can have notes of its own
  STAGING = 1 << 11,    // each access's path to shared memory, the rings, and l->has_producer
  WINDOWS = 1 << 12,    // each stencil's
  LAYOUTS = 1 << 13,    // each tile's
  PER_THREAD = 1 << 14, // the kernel is the program of one thread
  BUFFERS = 1 << 15,    // their sizes are final
  JOBS = 1 << 16,       // block ids are computed from the launch's one axis
  PRODUCER = 1 << 17,   // it has its own branch of the kernel, if there is one
  MMA_ORDER = 1 << 18,  // no wgmma will move
  WAITS = 1 << 19,      // for each wgmma, so a buffer's last use is known
  ADDRESSES = 1 << 20,  // in shared memory
} Property;

typedef struct Pass {
  const char *name;
  void (*run)(Lowering *l);
  unsigned needs, gives;
} Pass;
#define PASS(function, needs, gives) \
  { #function, function, needs, gives }

// clang-format off
static const Pass passes[] = {
    //   on tiles          needs                                    gives
    PASS(note_facts,       0,                                       ALIGNMENT),
    PASS(use_networks,     0,                                       0),
    PASS(use_textures,     0,                                       SAMPLERS),
    PASS(unroll_stencils,  ALIGNMENT,                               UNROLLED),
    PASS(join_short_rows,  SAMPLERS | UNROLLED,                     0),
    PASS(approximate_math, 0,                                       0),
    PASS(split_k,          ALIGNMENT,                               SHAPES),
    PASS(split_sums,       SHAPES,                                  0),
    PASS(predicate_traps,  SHAPES,                                  NO_EXITS),
    PASS(pad_sides,        SAMPLERS | UNROLLED | SHAPES,            PADDED),
    PASS(choose_order,     0,                                       ORDER),
    PASS(prepare_wgmma,    ALIGNMENT | PADDED,                      MMA_FORMS),
    PASS(choose_threads,   MMA_FORMS,                               THREADS),
    PASS(plan_mmas,        MMA_FORMS | THREADS,                     MMA_PLANS),
    PASS(peel_edges,       UNROLLED | THREADS,                      LOOPS),
    PASS(stage_loads,      NO_EXITS | PADDED | MMA_PLANS | LOOPS,   STAGING),
    PASS(stage_stores,     STAGING,                                 0),
    PASS(find_windows,     UNROLLED | THREADS | STAGING,            WINDOWS),
    PASS(match_takes,      PADDED | LOOPS,                          0),
    PASS(assign_layouts,   MMA_PLANS | STAGING | WINDOWS,           LAYOUTS),

    PASS(distribute,       PADDED | LAYOUTS,                        PER_THREAD),

    //   on threads
    PASS(tidy,             PER_THREAD,                              0), // repeated index arithmetic
    PASS(hoist_invariants, PER_THREAD,                              0),
    PASS(halve_products,   PER_THREAD,                              0),
    PASS(pipeline_copies,  PER_THREAD,                              BUFFERS),
    PASS(schedule_jobs,    PER_THREAD | ORDER,                      JOBS),
    PASS(specialise_warps, JOBS,                                    PRODUCER),
    PASS(tidy,             PRODUCER,                                0), // what each kind of warp does not need
    PASS(sink_products,    PRODUCER,                                0),
    PASS(delay_mmas,       PRODUCER,                                MMA_ORDER),
    PASS(place_waits,      MMA_ORDER,                               WAITS),
    PASS(take_turns,       WAITS,                                   0),
    PASS(merge_rings,      WAITS,                                   0),
    PASS(allocate_shared,  BUFFERS | WAITS,                         ADDRESSES),
    PASS(place_barriers,   ADDRESSES,                               0),
    PASS(count_divisions,  WAITS,                                   0),
    PASS(finish_plan,      PRODUCER | ADDRESSES,                    0),
};
// clang-format on

static bool fits(const Lowering *l) { return l->plan.shared_bytes <= l->target.shared_bytes; }

// Gives up what is least missed. False if nothing is left to give up.
static bool spend_less(const Lowering *l, Budget *budget) {
  int excess = l->plan.shared_bytes - l->target.shared_bytes;
  if (budget->stages > 2 && l->stage_bytes)
    budget->stages = max_int(2, budget->stages - divide_up(excess, l->stage_bytes));
  else if (l->uses_tma_store)
    budget->tma_stores = false;
  else if (l->plan.split > 1)
    budget->split = false;
  else if (l->uses_side_loads)
    budget->side_loads = false;
  else if (l->rings.count) // each keeps its bytes throughout, whereas the buffers of copies take turns
    budget->rings = false;
  else if (budget->stages)
    budget->stages = 0;
  else if (l->can_split)
    budget->halvings++;
  else
    return false;
  return true;
}

static bool dumps_after(const LowerOptions *options, const Pass *pass) {
  return options->dump && (!strcmp(options->dump, "all") || !strcmp(options->dump, pass->name));
}

static void check_dump(Arena *arena, const LowerOptions *options) {
  Text names = {.arena = arena};
  for (int i = 0; options->dump && i < COUNT_OF(passes); i++) {
    if (dumps_after(options, &passes[i])) return;
    text_add(&names, ", %s", passes[i].name);
  }
  if (options->dump)
    arena_fail(arena, "no pass is called '%.100s': the IR can be dumped after all, front, opt%s", options->dump,
               text_string(&names));
}

// Stops as soon as the kernel is known not to fit.
static void run_passes(Lowering *l) {
  unsigned holds = 0;
  for (const Pass *pass = passes; pass < passes + COUNT_OF(passes) && fits(l); pass++) {
    if (pass->needs & ~holds) arena_fail(l->arena, "internal error: %s comes before a pass that it needs", pass->name);
    pass->run(l);
    holds |= pass->gives;
    if (dumps_after(&l->options, pass)) {
      text_add(l->options.dumped, "-- after %s\n", pass->name);
      lower_print(l->options.dumped, l);
    }
    if (l->options.verify) verify_phase(l, holds & PER_THREAD);
  }
}

Lowering *lower_kernel(Arena *arena, const Kernel *kernel, const Target *target, const Facts *facts,
                       const LowerOptions *options) {
  check_dump(arena, options);
  int stages = facts->stages ? min_int(facts->stages, MOST_STAGES) : USUAL_STAGES;
  if (target->relayed_copies) stages = 2;
  Budget budget = {.stages = max_int(stages, 2), .tma_stores = true, .side_loads = true, .rings = true, .split = true};
  arena->limit = MOST_BYTES; // NVRTC would take many minutes over what comes near it
  for (;;) {
    Lowering *l = NEW(arena, Lowering, 1);
    *l = (Lowering){arena,
                    ir_copy_kernel(arena, kernel),
                    *target,
                    .options = *options,
                    .budget = budget,
                    .plan = {.cluster = {1, 1}, .split = 1}};
    memcpy(&l->facts, facts, facts_bytes(kernel));
    if (options->dump) *options->dumped = (Text){.arena = arena}; // only the attempt that fits is shown
    run_passes(l);
    if (fits(l)) {
      arena->limit += PRINTING_BYTES; // ample, so that a refusal comes before that time is spent
      if (options->remarks) add_remarks(l);
      return l;
    }
    budget = l->budget;
    if (!spend_less(l, &budget))
      ir_fail_in_pass(&(Builder){l->kernel, .where = l->hungriest},
                      "the kernel needs %d KB of shared memory, and %s has %d KB; use smaller tiles",
                      (l->plan.shared_bytes + 1023) >> 10, target->name, target->shared_bytes >> 10);
  }
}

const Plan *lower_plan(const Lowering *lowering) { return &lowering->plan; }

Remarks lower_remarks(const Lowering *lowering) { return lowering->remarks; }
