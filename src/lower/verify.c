// Checks the rules of lowered_ops.h, and that each phase has only its own operations. A failure here is a fault of the
// compiler, not of the user.
#include "lower/passes.h"

#define EXPECT(...) ((__VA_ARGS__) ? (void)0 : ir_broken(l->arena, node, #__VA_ARGS__))

static bool is_scalar(const Node *value, DType dtype) { return value->type.dtype == dtype && !is_tile(value); }

// One for each of `count`, or one for all.
static bool is_each(const Node *value, DType dtype, int count) {
  return value->type.dtype == dtype && (count_of(value) == count || !is_tile(value));
}

// An index that is a Lua number has not been narrowed.
static bool is_index(const Node *value, int count) {
  return is_each(value, DTYPE_I32, count) || is_each(value, DTYPE_I64, count);
}

static bool is_base(const Node *value) {
  return value->op == OP_BUFFER || value->op == OP_SLOT || value->op == OP_CLAIM || value->op == OP_ACQUIRE ||
         value->op == OP_STORE_BOX;
}

// Whether the registers make that many vectors, each of a size that one instruction moves.
static bool fills_vectors(const Node *registers, int vectors) {
  int bytes = count_of(registers) / vectors * dtype_bytes(registers->type.dtype);
  return count_of(registers) % vectors == 0 && is_power_of_two(bytes) && bytes <= VECTOR_BYTES;
}

static void verify_registers(const Lowering *l, const Node *node) {
  Node *const *operands = node->operands;
  DType dtype = node->type.dtype;
  int count = count_of(node);
  switch (node->op) {
  case OP_PICK: EXPECT(operands[PICK_REGISTERS]->type.dtype == dtype && is_index(operands[PICK_INDICES], count)); break;
  case OP_PACK:
    EXPECT(dtype == DTYPE_U32 && node->operand_count * dtype_bytes(operands[0]->type.dtype) == 4);
    for (int i = 0; i < node->operand_count; i++) EXPECT(is_each(operands[i], operands[0]->type.dtype, count));
    break;
  case OP_NARROW_PAIR:
  case OP_FMA_PAIR:
    EXPECT(dtype == DTYPE_U32 && (node->at.dtype == DTYPE_F16 || node->at.dtype == DTYPE_BF16));
    for (int i = 0; i < node->operand_count; i++)
      EXPECT(is_each(operands[i], node->op == OP_FMA_PAIR ? DTYPE_U32 : DTYPE_F32, count));
    break;
  case OP_SPREAD_PAIR:
    for (int i = 0; i < node->operand_count; i++) EXPECT(dtype == DTYPE_U32 && is_each(operands[i], DTYPE_U8, count));
    break;
  case OP_SHUFFLE:
  case OP_SHUFFLE_XOR: {
    const Node *lane = operands[SHUFFLE_LANE];
    EXPECT(is_each(operands[SHUFFLE_VALUE], dtype, count) && is_each(lane, DTYPE_I32, count));
    EXPECT(!ir_as_constant(lane) || lane->range.high < target_lanes(&l->target));
    break;
  }
  case OP_OPAQUE:
    EXPECT(dtype_is_integer(dtype) && !dtype_is_narrow(dtype) && is_each(source_of(node), dtype, count));
    break;
  case OP_ANY_LANE:
  case OP_ANY_REGISTER: EXPECT(is_scalar(node, DTYPE_BOOL) && source_of(node)->type.dtype == DTYPE_BOOL); break;
  case OP_LEAST_REGISTER: EXPECT(is_scalar(node, DTYPE_I64) && source_of(node)->type.dtype == DTYPE_I64); break;
  default:
    EXPECT(node->op == OP_WRAP && (node->at.pad_mode == PAD_WRAP || node->at.pad_mode == PAD_MIRROR));
    EXPECT(is_each(operands[WRAP_INDEX], DTYPE_I64, count) && is_scalar(operands[WRAP_EXTENT], DTYPE_I64));
  }
}

static const ArrayParameter *array_of(const Lowering *l, const Node *node) {
  EXPECT(node->at.index >= 0 && node->at.index < l->kernel->arrays.count);
  return &l->kernel->arrays.items[node->at.index];
}

static void verify_filter(const Lowering *l, const Node *node) {
  EXPECT(array_of(l, node)->textured && l->facts.arrays[node->at.index].texturable && node->type.dtype == DTYPE_F32);
  for (int i = FILTER_Y; i <= FILTER_X; i++) EXPECT(is_each(node->operands[i], DTYPE_F32, count_of(node)));
}

static void verify_global(const Lowering *l, const Node *node) {
  Node *const *operands = node->operands;
  const ArrayParameter *array = array_of(l, node);
  int vectors = count_of(operands[GLOBAL_OFFSETS]);
  EXPECT(operands[GLOBAL_OFFSETS]->type.dtype == DTYPE_I64 && is_each(operands[GLOBAL_INSIDE], DTYPE_BOOL, vectors));
  if (node->op == OP_UPDATE) {
    EXPECT(array->atomic && node->type.dtype == array->dtype && count_of(node) == vectors);
    for (int i = GLOBAL_VALUES; i <= GLOBAL_EXPECTED; i++) EXPECT(is_each(operands[i], array->dtype, vectors));
    return;
  }
  const Node *moved = node->op == OP_READ ? node : operands[GLOBAL_VALUES];
  bool is_packed = node->op == OP_WRITE && moved->type.dtype == DTYPE_U32 && dtype_bytes(array->dtype) == 2;
  EXPECT((is_packed || moved->type.dtype == array->dtype) && fills_vectors(moved, vectors));
  ArrayFacts facts = l->facts.arrays[node->at.index];
  EXPECT((!is_packed && count_of(moved) == vectors) || facts.aligned || facts.row_bits);
  EXPECT(node->op == OP_READ ? is_scalar(operands[READ_PAD], array->dtype) : array->written);
}

static void verify_fetch(const Lowering *l, const Node *node) {
  const Node *offsets = node->operands[GLOBAL_OFFSETS];
  int vectors = count_of(offsets);
  EXPECT(l->target.relayed_copies && !array_of(l, node)->written);
  EXPECT(offsets->type.dtype == DTYPE_I64 && is_index(node->operands[FETCH_BYTES], vectors));
  EXPECT(node->type.dtype == DTYPE_U32 && 4 * count_of(node) == VECTOR_BYTES * vectors);
}

static void verify_shared(const Lowering *l, const Node *node) {
  Node *const *operands = node->operands;
  int vectors = count_of(operands[SHARED_OFFSETS]);
  EXPECT(is_base(operands[SHARED_BASE]) && is_index(operands[SHARED_OFFSETS], vectors));
  if (node->operand_count > SHARED_ENABLED) EXPECT(is_each(operands[SHARED_ENABLED], DTYPE_BOOL, vectors));
  switch (node->op) {
  case OP_SLOT: EXPECT(operands[SHARED_BASE]->op != OP_SLOT && vectors == 1); break;
  case OP_SHARED_ADD: EXPECT(is_each(operands[SHARED_VALUES], DTYPE_I32, vectors)); break;
  case OP_COPY:
    EXPECT(l->target.async_copy && !array_of(l, node)->written && !is_tile(operands[SHARED_ENABLED]));
    EXPECT(is_each(operands[COPY_SOURCES], DTYPE_I64, vectors) && is_index(operands[COPY_BYTES], vectors));
    break;
  default: {
    const Node *moved = node->op == OP_SHARED_READ ? node : operands[SHARED_VALUES];
    EXPECT(fills_vectors(moved, vectors));
    if (!node->at.matrices) break;
    EXPECT(node->op == OP_SHARED_READ ? l->target.ldmatrix : l->target.stmatrix);
    EXPECT(moved->type.dtype == DTYPE_U32 && count_of(moved) == node->at.matrices * vectors);
  }
  }
}

static void verify_mma_sync(const Lowering *l, const Node *node) {
  enum { SUMS_OF_ONE = 4 };
  Node *const *operands = node->operands;
  bool is_f64 = node->at.dtype == DTYPE_F64;
  EXPECT(is_f64 ? l->target.f64_mma : l->target.mma_sync);
  EXPECT(node->type.dtype == (is_f64 ? DTYPE_F64 : dtype_is_float(node->at.dtype) ? DTYPE_F32 : DTYPE_I32));
  EXPECT(count_of(node) % SUMS_OF_ONE == 0 && is_each(operands[MMA_SYNC_ACC], node->type.dtype, count_of(node)));
  for (int i = 0; i < 2; i++) {
    EXPECT(operands[MMA_SYNC_A + i]->type.dtype == (is_f64 ? DTYPE_F64 : DTYPE_U32));
    EXPECT(is_index(operands[MMA_SYNC_A_AT + i], count_of(node) / SUMS_OF_ONE));
  }
}

static void verify_wgmma(const Lowering *l, const Node *node) {
  Node *const *operands = node->operands;
  EXPECT(l->target.wgmma && l->thread_bits >= WARPGROUP_BITS && node->thread_notes && node->thread_notes->mma);
  EXPECT(is_each(operands[WGMMA_ACC], node->type.dtype, count_of(node)) && is_base(operands[WGMMA_B]));
  EXPECT(node->thread_notes->mma->a_in_registers ? operands[WGMMA_A]->type.dtype == DTYPE_U32
                                                 : is_base(operands[WGMMA_A]));
  EXPECT(node->at.instructions > 0 && operands[WGMMA_ADDS]->type.dtype == DTYPE_BOOL);
  for (int i = WGMMA_ACC_AT; i <= WGMMA_ADDS; i++)
    EXPECT(!is_tile(operands[i]) || count_of(operands[i]) >= node->at.instructions);
  EXPECT(is_scalar(operands[WGMMA_ENABLED], DTYPE_BOOL));
  EXPECT(node->thread_notes->delayed || ir_is_integer(operands[WGMMA_ENABLED], true));
}

static void verify_tma(const Lowering *l, const Node *node) {
  EXPECT(l->target.tma && node->at.index >= 0 && node->at.index < l->plan.tensor_maps.count);
  EXPECT(node->operand_count == TMA_COORDINATES + l->plan.tensor_maps.items[node->at.index].rank);
  const Node *boxes = node->operands[TMA_BOXES];
  EXPECT(node->op == OP_TMA_STORE ? boxes->op == OP_STORE_BOX : node->thread_notes && node->thread_notes->ring);
  for (int i = TMA_COORDINATES; i < node->operand_count; i++)
    EXPECT(is_each(node->operands[i], DTYPE_I32, count_of(boxes)));
}

static void verify_record(const Lowering *l, const Node *node) {
  Node *const *operands = node->operands;
  EXPECT(node->at.index >= 0 && node->at.index < l->kernel->messages.count);
  if (node->op == OP_RESERVE) {
    EXPECT(is_scalar(operands[RESERVE_OWNER], DTYPE_BOOL));
    for (int i = RESERVE_WORDS; i < node->operand_count; i++) EXPECT(is_scalar(operands[i], DTYPE_I64));
    return;
  }
  int count = count_of(operands[RECORD_POSITIONS]);
  EXPECT(operands[RECORD_POSITIONS]->type.dtype == DTYPE_I64 && is_each(operands[RECORD_OWNER], DTYPE_BOOL, count));
  EXPECT(is_each(operands[RECORD_VALUES], DTYPE_I64, count) || is_each(operands[RECORD_VALUES], DTYPE_F64, count));
}

static void verify_lowered(const Lowering *l, const Node *node) {
  const ThreadNotes *notes = node->thread_notes;
  switch (node->op) {
  case OP_THREAD: EXPECT(is_scalar(node, DTYPE_I32)); break;
  case OP_PART: EXPECT(l->plan.split > 1 && is_scalar(node, DTYPE_I32)); break;
  case OP_JOIN:
    EXPECT(node->at.index < l->joins.count && is_each(source_of(node), node->type.dtype, count_of(node)));
    break;
  case OP_BLOCK:
  case OP_BLOCKS: EXPECT(is_scalar(node, DTYPE_U32)); break;
  case OP_FILTER: verify_filter(l, node); break;
  case OP_READ:
  case OP_WRITE:
  case OP_UPDATE: verify_global(l, node); break;
  case OP_FETCH: verify_fetch(l, node); break;
  case OP_BUFFER: EXPECT(notes && notes->buffer && notes->buffer->offset % notes->buffer->alignment == 0); break;
  case OP_SLOT:
  case OP_SHARED_READ:
  case OP_SHARED_WRITE:
  case OP_SHARED_ADD:
  case OP_COPY: verify_shared(l, node); break;
  case OP_COPY_COMMIT:
  case OP_COPY_WAIT:
    EXPECT(l->target.async_copy && node->at.pending >= 0);
    for (int i = 0; i < node->operand_count; i++) EXPECT(is_base(node->operands[i]));
    break;
  case OP_MMA_SYNC: verify_mma_sync(l, node); break;
  case OP_WGMMA: verify_wgmma(l, node); break;
  case OP_WGMMA_WAIT:
  case OP_SETTLE: EXPECT(l->target.wgmma && node->at.pending >= 0); break;
  case OP_TAKE_TURN:
  case OP_PASS_TURN: EXPECT(l->thread_bits == WARPGROUP_BITS + 1 && is_scalar(node->operands[0], DTYPE_I32)); break;
  case OP_TMA_LOAD:
  case OP_TMA_STORE: verify_tma(l, node); break;
  case OP_CLAIM:
  case OP_FILL: EXPECT(notes && notes->ring && notes->ring->by_copies); break;
  case OP_ACQUIRE:
  case OP_RELEASE: EXPECT(notes && notes->ring && is_scalar(node->operands[RING_ENABLED], DTYPE_BOOL)); break;
  case OP_DRAIN: EXPECT(l->target.clusters && notes && notes->ring); break;
  case OP_STORE_BOX:
  case OP_TMA_STORE_WAIT: EXPECT(l->uses_tma_store); break;
  case OP_ELECT: EXPECT(l->has_producer && is_scalar(node, DTYPE_BOOL)); break;
  case OP_CLAIM_REGISTERS:
  case OP_GIVE_UP_REGISTERS: EXPECT(l->target.register_trading && node->at.registers % 8 == 0); break;
  case OP_RESERVE:
  case OP_RECORD: verify_record(l, node); break;
  case OP_EXIT: EXPECT(!l->has_producer); break; // which would wait for ever
  case OP_FENCE_ASYNC: EXPECT(l->target.tma || l->target.wgmma); break;
  case OP_ARRIVE:
  case OP_AWAIT: EXPECT(l->split_barrier); break;
  case OP_BARRIER:
  case OP_SYNC_WARP:
  case OP_FENCE_DEVICE: break;
  default: verify_registers(l, node);
  }
}

static void verify_node(const Lowering *l, const Node *node, bool distributed) {
  Op op = node->op;
  if (op_has(op, LOWERED)) verify_lowered(l, node);
  if (!distributed) {
    EXPECT((!op_has(op, LOWERED | ANNOTATES) || op == OP_FILTER || op == OP_PART) && !node->thread_notes);
    return;
  }
  bool on_registers = op_has(op, LOWERED | ELEMENTWISE) || op == OP_IOTA || op == OP_BROADCAST;
  EXPECT((on_registers || op == OP_IF || op == OP_FOR) && node->type.shape.rank <= 1 && !node->tile_notes);
}

static void verify_region(const Lowering *l, const Region *region, bool distributed) {
  EACH_NODE (node, region) {
    verify_node(l, node, distributed);
    for (int i = 0; i < COUNT_OF(node->regions) && node->regions[i]; i++)
      verify_region(l, node->regions[i], distributed);
  }
}

void verify_phase(const Lowering *l, bool distributed) {
  ir_verify(l->kernel);
  verify_region(l, l->kernel->body, distributed);
}
