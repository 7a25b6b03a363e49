// Turns the one-dimensional launch into the user's grid, in the order that choose_order picked. A job is one block of
// that grid. Without a producer each block of the launch does one job. With one the kernel is persistent: blocks stay
// and loop over the jobs, so that one job's loads overlap the epilogue of the job before.
//
// With clusters, the same holds of a grid of clusters, and each block then finds its own place in its cluster. The
// blocks of a split job form a cluster too, and never stay for another.
#include "lower/passes.h"

enum { BAND = 16 };

static int cluster_side(const Lowering *l, int axis) { return axis < CLUSTER_RANK ? l->plan.cluster[axis] : 1; }

static Node *jobs_along(Lowering *l, Builder *b, int axis) {
  int side = cluster_side(l, axis);
  Node *blocks = axis < l->facts.grid_rank ? ir_leaf(b, OP_NUM_BLOCKS, 0, axis) : ir_integer(b, 1);
  return ir_astype(b, side > 1 ? with(b, OP_FLOOR_DIV, with(b, OP_ADD, blocks, side - 1), side) : blocks, DTYPE_U32);
}

// The id of `block` along an axis, from that of its cluster.
static Node *within_cluster(const Lowering *l, Builder *b, Node *id, Node *block, int axis) {
  int side = cluster_side(l, axis);
  if (side == 1) return id;
  Node *place = with(b, OP_MOD, with(b, OP_FLOOR_DIV, block, axis ? cluster_side(l, 0) : 1), side);
  return ir_binary(b, OP_ADD, with(b, OP_MUL, id, side), place);
}

// Takes the lowest digit, of base `count`, off a job's number. The last digit is all that is left.
static Node *take_digit(Builder *b, Node **job, Node *count, bool is_last) {
  Node *digit = is_last ? *job : ir_binary(b, OP_MOD, *job, count);
  *job = ir_binary(b, OP_FLOOR_DIV, *job, count);
  return digit;
}

// The row and column of job `number` in a plane that is cut into bands of rows, each walked a column at a time.
// The jobs that run together then share a few rows of one operand and a few columns of the other.
static void walk_bands(Builder *b, Node *band_rows, Node *number, Node *rows, Node *columns, Node **row,
                       Node **column) {
  Node *band = ir_binary(b, OP_MIN, rows, band_rows), *band_jobs = ir_binary(b, OP_MUL, band, columns);
  Node *top = ir_binary(b, OP_MUL, ir_binary(b, OP_FLOOR_DIV, number, band_jobs), band);
  Node *height = ir_binary(b, OP_MIN, band, ir_binary(b, OP_SUB, rows, top)); // the last band may be lower
  Node *within = ir_binary(b, OP_MOD, number, band_jobs);
  *row = ir_binary(b, OP_ADD, top, ir_binary(b, OP_MOD, within, height));
  *column = ir_binary(b, OP_FLOOR_DIV, within, height);
}

// Neighbouring blocks that ask for the same bytes are served by one read of the L2 cache. That counts most for the
// operand that few blocks share, since it comes from memory. So a narrow plane is walked a row at a time.
static Node *band_of_products(const Lowering *l, Builder *b, Node *rows, Node *columns) {
  Node *is_narrow = ir_binary(b, OP_LT, columns, with(b, OP_MIN, rows, BAND / cluster_side(l, l->order.axes[1])));
  return ir_select(b, is_narrow, ir_integer(b, 1), ir_integer(b, BAND / cluster_side(l, l->order.axes[0])));
}

// A job's number has a digit for each axis, the fastest lowest. Two axes that are walked in bands share one. With
// `band`, the fastest axis is walked in bands of that height across all the others.
static void derive_block_ids(Lowering *l, Builder *b, Node *job, Node *block, Node *band) {
  const Order *order = &l->order;
  int rank = l->facts.grid_rank, lowest_axes = order->grouped ? 2 : 1;
  Node *ids[GRID_RANK], *counts[GRID_RANK];
  for (int i = 0; i < GRID_RANK; i++) counts[i] = jobs_along(l, b, order->axes[i]);
  Node *lowest_count = order->grouped ? ir_binary(b, OP_MUL, counts[0], counts[1]) : counts[0];
  if (band)
    walk_bands(b, band, job, counts[0], ir_binary(b, OP_MUL, counts[1], counts[2]), &ids[0], &job);
  else
    ids[0] = take_digit(b, &job, lowest_count, lowest_axes == rank);
  for (int i = lowest_axes; i < GRID_RANK; i++) ids[i] = take_digit(b, &job, counts[i], i + 1 == rank);
  if (order->grouped)
    walk_bands(b, band_of_products(l, b, counts[0], counts[1]), ids[0], counts[0], counts[1], &ids[0], &ids[1]);
  for (int i = 0; i < GRID_RANK; i++) {
    int axis = order->axes[i];
    Node *id = order->reversed[axis] ? ir_binary(b, OP_SUB, with(b, OP_SUB, counts[i], 1), ids[i]) : ids[i];
    ir_leaf(b, OP_BID, 0, axis)->replacement =
        as_i64(b, axis < rank ? within_cluster(l, b, id, block, axis) : ir_integer(b, 0));
  }
}

// Odd rounds are dealt out backwards, so that jobs of falling length even out.
static Node *job_in_round(Builder *b, Node *round, Node *worker, Node *workers) {
  Node *backwards = ir_binary(b, OP_SUB, with(b, OP_SUB, workers, 1), worker);
  Node *seat = ir_select(b, with(b, OP_EQ, with(b, OP_AND, round, 1), 0), worker, backwards);
  return ir_binary(b, OP_ADD, ir_binary(b, OP_MUL, round, workers), seat);
}

// Jobs that shorten along the fastest axis even out only if they come in order of length, but those that differ along
// that axis alone share what they read. So they go in bands across all other axes, which are the taller the more rounds
// there are to make up for them. NULL if the jobs are not of that kind.
static Node *band_of_lengths(Lowering *l, Builder *b, Node *jobs, Node *workers) {
  enum { FEW_ROUNDS = 4 }; // what so few jobs read stays in L2 in any order
  if (l->order.grouped || !l->order.reversed[l->order.axes[0]] || l->facts.grid_rank == 1) return NULL;
  Node *rounds = ir_binary(b, OP_FLOOR_DIV, jobs, workers);
  Node *band = with(b, OP_MUL, with(b, OP_ADD, with(b, OP_FLOOR_DIV, rounds, 2 * FEW_ROUNDS), 1), FEW_ROUNDS);
  return ir_select(b, with(b, OP_LT, rounds, FEW_ROUNDS), ir_integer(b, 1), with(b, OP_MIN, band, BAND));
}

// Moves the rest of the kernel, which `b` stands before, into a loop of rounds, in each of which a worker, which
// is a block or a cluster, does one job.
static void loop_over_jobs(Lowering *l, Builder b, Node *block) {
  Node *worker = with(&b, OP_FLOOR_DIV, block, cluster_size(&l->plan));
  Node *workers = with(&b, OP_FLOOR_DIV, ir_node(&b, OP_BLOCKS, block->type, NULL, 0, NULL), cluster_size(&l->plan));
  Node *jobs = jobs_along(l, &b, 0);
  for (int axis = 1; axis < GRID_RANK; axis++) jobs = ir_binary(&b, OP_MUL, jobs, jobs_along(l, &b, axis));
  Node *rounds = as_i64(&b, ir_integer(&b, INT32_MAX)), *band = band_of_lengths(l, &b, jobs, workers);
  Builder body = new_region(&b);
  Node *round = ir_astype(&body, ir_counter(&body, body.region, rounds), DTYPE_U32);
  derive_block_ids(l, &body, job_in_round(&body, round, worker, workers), block, band);
  for (Node *node = b.before, *next; node; node = next) {
    next = node->next;
    ir_move(node, body.region, NULL);
  }
  yield(&body, ir_binary(&body, OP_LT, job_in_round(&body, with(&body, OP_ADD, round, 1), worker, workers), jobs));
  b.before = NULL;
  *note_thread(l, ir_for(&b, rounds, NULL, body.region)) = (ThreadNotes){.unroll = 1, .job_loop = true};
}

void schedule_jobs(Lowering *l) {
  Builder b = {l->kernel, l->kernel->body, l->kernel->body->first, NULL};
  Node *block = ir_node(&b, OP_BLOCK, (Type){.dtype = DTYPE_U32}, NULL, 0, NULL);
  l->plan.persistent = l->has_producer && l->plan.split == 1; // a join's memory is used once
  if (l->plan.persistent)
    loop_over_jobs(l, b, block);
  else
    derive_block_ids(l, &b, with(&b, OP_FLOOR_DIV, block, cluster_size(&l->plan)), block, NULL);
  b.before = NULL;
  if (l->uses_tma_store) statement(&b, OP_TMA_STORE_WAIT, 0, NULL); // shared memory must outlast the reading of it
  ir_walk(l->kernel->body, NULL, NULL);
}
