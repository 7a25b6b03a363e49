// The passes for a GPU, each of which is a file. lower.c has their order.
#pragma once

#include "lower/lowering.h"

// ---- tiles/

void note_facts(Lowering *l);
void use_networks(Lowering *l);
void use_textures(Lowering *l);
void unroll_stencils(Lowering *l);
void join_short_rows(Lowering *l);
void approximate_math(Lowering *l);
void split_k(Lowering *l);
void split_sums(Lowering *l);
void predicate_traps(Lowering *l);
void pad_sides(Lowering *l);
void choose_order(Lowering *l);
void prepare_wgmma(Lowering *l);
void choose_threads(Lowering *l);
void plan_mmas(Lowering *l);
void peel_edges(Lowering *l);
void stage_loads(Lowering *l);
void stage_stores(Lowering *l);
void find_windows(Lowering *l);
void match_takes(Lowering *l);
void assign_layouts(Lowering *l);

// ---- distribute/

void distribute(Lowering *l);

// ---- threads/

void hoist_invariants(Lowering *l);
void halve_products(Lowering *l);
void pipeline_copies(Lowering *l);
void schedule_jobs(Lowering *l);
void specialise_warps(Lowering *l);
void sink_products(Lowering *l);
void delay_mmas(Lowering *l);
void place_waits(Lowering *l);
void take_turns(Lowering *l);
void merge_rings(Lowering *l);
void allocate_shared(Lowering *l);
void place_barriers(Lowering *l);
void count_divisions(Lowering *l);
void finish_plan(Lowering *l);

// ---- Around them

// remarks.c: the remarks on the loads, stores and mmas of l->tile_body, once all passes have run.
void add_remarks(Lowering *l);
// A TEXTURE is gone by then. `obstacle` is NULL if the texture unit takes it.
void remark_on_sample(Lowering *l, const Node *sample, const char *obstacle);
// verify.c: fails through the arena if the kernel breaks a rule of its phase.
void verify_phase(const Lowering *l, bool distributed);
