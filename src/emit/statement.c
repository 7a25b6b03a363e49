// Variables, control flow, and the operations that are statements.
#include <string.h>

#include "emit/emitter.h"

const char *each(Emitter *e, int count) {
  return count > 1 ? FORMAT("UNROLL for (int i = 0; i < %d; i++) ", count) : "";
}

static const char *name_for(Emitter *e, const Node *node) {
  const char *name = name_like(e->arena, node->name, FORMAT("%d", node->id)), *reserved = e->language->reserved;
  return reserved && !strncmp(name, reserved, strlen(reserved)) ? FORMAT("v%s", name) : name;
}

// Declares a variable like `value`, and sets it to `elements` unless that is NULL.
static void define(Emitter *e, const char *name, const Node *value, const char *elements) {
  const char *type = type_name(value);
  if (!is_tile(value))
    line(e, elements ? "%s %s = %s;" : "%s %s;", type, name, elements);
  else if (!elements)
    line(e, "%s %s[%d];", type, name, count_of(value));
  else
    line(e, "%s %s[%d]; %s%s[i] = %s;", type, name, count_of(value), each(e, count_of(value)), name, elements);
}

const char *declare(Emitter *e, const Node *node) {
  define(e, e->forms[node->id].name = name_for(e, node), node, NULL);
  return e->forms[node->id].name;
}

void define_node(Emitter *e, const Node *node, const char *elements) {
  define(e, e->forms[node->id].name = name_for(e, node), node, elements);
}

static const char *temporary_copy(Emitter *e, const Node *value) {
  const char *name = FORMAT("t%d", ++e->temporaries);
  define(e, name, value, element(e, value));
  return name;
}

const char *variable(Emitter *e, const Node *value) {
  return e->forms[value->id].name ? e->forms[value->id].name : temporary_copy(e, value);
}

void assign(Emitter *e, const char *name, const Node *value) {
  const char *elements = element(e, value);
  line(e, "%s%s%s = %s;", each(e, count_of(value)), name, is_tile(value) ? "[i]" : "", elements);
}

// The address of vector `i` in a variable.
static const char *vector_in(Emitter *e, const char *name, const Node *value, int vectors) {
  if (!is_tile(value)) return FORMAT("&%s", name);
  return vectors > 1 ? FORMAT("%s + %d * i", name, count_of(value) / vectors) : name;
}

// ---- Control flow

static void emit_if(Emitter *e, const Node *node) {
  const char *condition = element(e, node->operands[IF_CONDITION]);
  for (int i = 0; i < node->results.count; i++) declare(e, node->results.items[i]);
  line(e, "if (%s) {", condition);
  for (int arm = 0; arm < 2; arm++) {
    const Region *region = node->regions[arm];
    if (arm && !region->first && !region->yields.count) break;
    if (arm) line(e, "} else {");
    emit_region(e, region);
    for (int i = 0; i < region->yields.count; i++)
      assign(e, e->forms[node->results.items[i]->id].name, region->yields.items[i]);
  }
  line(e, "}");
}

static void emit_for(Emitter *e, const Node *node) {
  const Region *body = node->regions[0];
  Node *const *parameters = body->parameters.items, *const *yields = body->yields.items;
  for (int i = FOR_CARRIED; i < node->operand_count; i++) {
    define_node(e, parameters[i], element(e, node->operands[i]));
    e->forms[node->results.items[i - FOR_CARRIED]->id].name = e->forms[parameters[i]->id].name;
  }
  const Node *count = node->operands[FOR_COUNT];
  const char *counter = name_for(e, parameters[FOR_COUNTER]), *type = count->range.high <= INT32_MAX ? "i32" : "i64";
  const char *test = ir_is_integer(count, FOREVER) ? "" : FORMAT("%s < %s(%s)", counter, type, element(e, count));
  e->forms[parameters[FOR_COUNTER]->id].name = FORMAT("i64(%s)", counter);
  int times = node->thread_notes ? node->thread_notes->unroll : 0;
  const char *unroll = times ? e->language->unrolled(e, node, times) : "";
  line(e, "%sfor (%s %s = 0; %s; %s++) {", unroll, type, counter, test, counter);
  emit_region(e, body);

  // All the yields are read before any carried variable changes.
  bool can_stop = !ir_is_integer(yields[FOR_GOES_ON], true);
  const char **sources = NEW(e->arena, const char *, node->operand_count);
  for (int i = can_stop ? FOR_GOES_ON : FOR_CARRIED; i < node->operand_count; i++) {
    bool stable = e->forms[yields[i]->id].name && yields[i]->op != OP_PARAMETER;
    sources[i] = stable ? e->forms[yields[i]->id].name : temporary_copy(e, yields[i]);
  }
  for (int i = FOR_CARRIED; i < node->operand_count; i++)
    line(e, is_tile(yields[i]) ? "copy(%s, %s);" : "%s = %s;", e->forms[parameters[i]->id].name, sources[i]);
  if (can_stop) line(e, "if (!%s) break;", sources[FOR_GOES_ON]);
  line(e, "}");
}

// ---- Memory

static const char *array_of(Emitter *e, const Node *node) { return parameter(e, PARAMETER_DATA, node->at.index, 0); }

static const char *shared_offset(Emitter *e, const Node *node) {
  const char *base = operand(e, node->operands[SHARED_BASE]);
  return FORMAT("%s + %s", base, operand(e, node->operands[SHARED_OFFSETS]));
}

const char *list(Emitter *e, const Node *node, int first, int end) {
  const char *text = element(e, node->operands[first]);
  for (int i = first + 1; i < end; i++) text = FORMAT("%s, %s", text, element(e, node->operands[i]));
  return text;
}

// NVRTC would work out each address from the start, in the branch that tests it. So where a thread has many, the part
// that they share moves the pointer once, and is hidden. Offsets that are constants cost nothing anyway.
static bool moves_pointer(const Emitter *e, const Node *offsets) {
  enum { FEWEST_ADDRESSES = 8 };
  return count_of(offsets) >= FEWEST_ADDRESSES && offsets->op == OP_ADD && offsets->operands[0]->op == OP_BROADCAST &&
         !e->forms[offsets->operands[1]->id].fixed_size;
}

static void emit_global_move(Emitter *e, const Node *node) {
  bool writes = node->op == OP_WRITE;
  const Node *value = writes ? node->operands[GLOBAL_VALUES] : node;
  const Node *offsets = node->operands[GLOBAL_OFFSETS];
  int vectors = count_of(offsets);
  const char *registers = vector_in(e, writes ? variable(e, value) : declare(e, node), value, vectors);
  const char *array = array_of(e, node);
  if (moves_pointer(e, offsets)) {
    const char *start = FORMAT("start%d", node->id);
    line(e, "auto *%s = moved(%s, %s);", start, array, element(e, offsets->operands[0]));
    array = start, offsets = offsets->operands[1];
  }
  line(e, "%s%s<%d>(%s, %s, %s, %s);", each(e, vectors), writes ? "write" : "read", count_of(value) / vectors,
       registers, array, element(e, offsets),
       list(e, node, GLOBAL_INSIDE, writes ? GLOBAL_VALUES : node->operand_count));
}

static void emit_shared_move(Emitter *e, const Node *node) {
  bool writes = node->op == OP_SHARED_WRITE;
  const Node *value = writes ? node->operands[SHARED_VALUES] : node;
  int vectors = count_of(node->operands[SHARED_OFFSETS]), width = count_of(value) / vectors;
  const char *registers = vector_in(e, writes ? variable(e, value) : declare(e, node), value, vectors);
  const char *loop = each(e, vectors), *offset = shared_offset(e, node);
  const char *transposed = node->at.transposed ? "true" : "false";
  if (node->at.matrices && writes)
    line(e, "%sstore_matrices<%s>(%s, %s);", loop, transposed, offset, registers);
  else if (node->at.matrices)
    line(e, "%sload_matrices<%d, %s>(%s, %s);", loop, width, transposed, registers, offset);
  else if (writes)
    line(e, "%swrite_shared<%d>(%s, %s, %s);", loop, width, registers, offset,
         element(e, node->operands[SHARED_ENABLED]));
  else
    line(e, "%sread_shared<%d>(%s, %s);", loop, width, registers, offset);
}

static void emit_shared_add(Emitter *e, const Node *node) {
  Node *const *operands = node->operands;
  const char *offset = shared_offset(e, node), *enabled = element(e, operands[SHARED_ENABLED]);
  line(e, "%sif (%s) native_add((i32 *)(shared_memory() + %s), i32(%s));", each(e, count_of(operands[SHARED_OFFSETS])),
       enabled, offset, element(e, operands[SHARED_VALUES]));
}

static void emit_update(Emitter *e, const Node *node) {
  Node *const *operands = node->operands;
  const char *arguments = FORMAT("%s + %s", array_of(e, node), operand(e, operands[GLOBAL_OFFSETS]));
  if (node->at.atomic == ATOMIC_CAS) arguments = FORMAT("%s, %s", arguments, element(e, operands[GLOBAL_EXPECTED]));
  if (node->at.atomic != ATOMIC_LOAD) arguments = FORMAT("%s, %s", arguments, element(e, operands[GLOBAL_VALUES]));
  const char *inside = operand(e, operands[GLOBAL_INSIDE]);
  const char *update = node->at.approximate ? FORMAT("add_flush(%s)", arguments)
                                            : FORMAT("atomic_%s(%s)", atomic_name(node->at.atomic), arguments);
  if (node->uses)
    define_node(e, node, FORMAT("%s ? %s : %s()", inside, update, type_name(node)));
  else
    line(e, "%sif (%s) %s;", each(e, count_of(node)), inside, update);
}

// Where the offsets are a tile's and a scalar's, the scalar moves the pointer once. NVRTC would add it to each.
static const char *copy_source(Emitter *e, const Node *node) {
  const Node *offsets = node->operands[COPY_SOURCES];
  if (offsets->op != OP_ADD || offsets->operands[0]->op != OP_OPAQUE || offsets->operands[1]->op != OP_BROADCAST)
    return FORMAT("%s + %s", array_of(e, node), operand(e, offsets));
  const char *shared = operand(e, offsets->operands[1]);
  return FORMAT("moved(%s, %s) + %s", array_of(e, node), shared, operand(e, offsets->operands[0]));
}

static void emit_copy(Emitter *e, const Node *node) {
  Node *const *operands = node->operands;
  const char *to = shared_offset(e, node), *owner = element(e, operands[SHARED_ENABLED]);
  const char *from = copy_source(e, node), *bytes = element(e, operands[COPY_BYTES]);
  line(e, "if (%s) { %scopy_async(%s, %s, %s); }", owner, each(e, count_of(operands[SHARED_OFFSETS])), to, from, bytes);
}

static void emit_tma_load(Emitter *e, const Node *node) {
  const Ring *ring = node->thread_notes->ring;
  const Node *boxes = node->operands[TMA_BOXES];
  const char *map = parameter(e, PARAMETER_TENSOR_MAP, node->at.index, 0), *offset = operand(e, boxes);
  const char *coordinates = list(e, node, TMA_COORDINATES, node->operand_count);
  const Node *first = node->thread_notes->claimed_by ? node->thread_notes->claimed_by : node;
  int id = first->id, host = first->thread_notes->ring->index;
  if (first == node) line(e, "u32 full%d, slot%d = ring%d.claim(full%d, %d);", id, id, host, id, ring->filled_bytes);
  const char *sharers = ring->sharers > 1 ? FORMAT(", ring%d.sharers()", host) : "";
  line(e, "%stensor_%s(slot%d + %s, %s, {%s}, full%d%s);", each(e, count_of(boxes)), *sharers ? "multicast" : "load",
       id, offset, map, coordinates, id, sharers);
}

static void emit_tma_store(Emitter *e, const Node *node) {
  const char *map = parameter(e, PARAMETER_TENSOR_MAP, node->at.index, 0), *box = element(e, node->operands[TMA_BOXES]);
  const char *adds = e->l->plan.tensor_maps.items[node->at.index].adds ? "<true>" : "";
  line(e, "store_stage.send%s(%s, %s, {%s});", adds, box, map, list(e, node, TMA_COORDINATES, node->operand_count));
}

static void emit_record(Emitter *e, const Node *node) {
  const char *records = parameter(e, node->at.fails ? PARAMETER_TRAPS : PARAMETER_PRINTS, 0, 0);
  if (node->op == OP_RECORD) {
    const char *value = element(e, node->operands[RECORD_VALUES]);
    line(e, "%srecord(%s, %s, %s);", each(e, count_of(node->operands[RECORD_POSITIONS])), value, records,
         list(e, node, RECORD_POSITIONS, RECORD_VALUES));
    return;
  }
  const char *tag = parameter(e, PARAMETER_TAG, 0, 0), *owner = operand(e, node->operands[RESERVE_OWNER]);
  define_node(e, node,
              FORMAT("%s ? reserve_record(%s, %s, %s + %d, %s) : -1", owner, records,
                     element(e, node->operands[RESERVE_WORDS]), tag, node->at.index,
                     list(e, node, RESERVE_BLOCK_IDS, node->operand_count)));
}

// `text`, after a test of the condition unless that is always true.
static const char *guarded(Emitter *e, const Node *condition, const char *text) {
  return ir_is_integer(condition, true) ? text : FORMAT("if (%s) %s", element(e, condition), text);
}

static void emit_acquire(Emitter *e, const Node *node) {
  const char *slot = FORMAT("ring%d.acquire()", node->thread_notes->ring->index);
  bool always = ir_is_integer(node->operands[RING_ENABLED], true);
  define_node(e, node, always ? slot : FORMAT("%s ? %s : 0", operand(e, node->operands[RING_ENABLED]), slot));
}

static void emit_over_registers(Emitter *e, const Node *node) {
  bool any = node->op == OP_ANY_REGISTER;
  const char *each_one = each(e, count_of(source_of(node))), *value = element(e, source_of(node));
  define_node(e, node, any ? "false" : "0x7fffffffffffffffll");
  const char *name = e->forms[node->id].name;
  line(e, any ? "%s%s = %s | (%s);" : "%s%s = minimum<i64>(%s, %s);", each_one, name, name, value);
}

void cuda_statement(Emitter *e, const Node *node) {
  switch (node->op) {
  case OP_SHUFFLE:
  case OP_SHUFFLE_XOR:
    define_node(
        e, node,
        FORMAT("shuffle<%s, %s>(%s)", node->op == OP_SHUFFLE ? "false" : "true", type_name(node), list(e, node, 0, 2)));
    break;
  case OP_OPAQUE:
    define_node(e, node, FORMAT("opaque_here(Bits<%s>(%s))", type_name(node), element(e, source_of(node))));
    break;
  case OP_ANY_LANE: define_node(e, node, FORMAT("any_lane(%s)", element(e, source_of(node)))); break;
  case OP_ANY_REGISTER:
  case OP_LEAST_REGISTER: emit_over_registers(e, node); break;
  case OP_READ:
  case OP_WRITE: emit_global_move(e, node); break;
  case OP_SHARED_READ:
  case OP_SHARED_WRITE: emit_shared_move(e, node); break;
  case OP_SHARED_ADD: emit_shared_add(e, node); break;
  case OP_UPDATE: emit_update(e, node); break;
  case OP_COPY: emit_copy(e, node); break;
  case OP_COPY_COMMIT:
  case OP_SYNC_WARP:
  case OP_FENCE_DEVICE:
  case OP_FENCE_ASYNC: line(e, "%s();", op_info[node->op].name); break;
  case OP_COPY_WAIT: line(e, "copy_wait<%d>();", node->at.pending); break;
  case OP_BARRIER:
    if (e->l->has_producer)
      line(e, "sync_first<%d>();", 1 << e->l->thread_bits);
    else
      line(e, "sync_block();");
    break;
  case OP_ARRIVE:
  case OP_AWAIT: line(e, "split_barrier.%s();", op_info[node->op].name); break;
  case OP_MMA_SYNC: emit_mma_sync(e, node); break;
  case OP_WGMMA: emit_wgmma(e, node); break;
  case OP_SETTLE:
  case OP_WGMMA_WAIT: emit_wgmma_wait(e, node); break;
  case OP_TAKE_TURN: emit_take_turn(e, node); break;
  case OP_PASS_TURN: line(e, "pass_turn(%s);", operand(e, node->operands[0])); break;
  case OP_TMA_LOAD: emit_tma_load(e, node); break;
  case OP_CLAIM: define_node(e, node, FORMAT("ring%d.claim()", node->thread_notes->ring->index)); break;
  case OP_FILL: line(e, "ring%d.fill();", node->thread_notes->ring->index); break;
  case OP_ACQUIRE: emit_acquire(e, node); break;
  case OP_RELEASE:
    line(e, "%s",
         guarded(e, node->operands[RING_ENABLED], FORMAT("ring%d.release();", node->thread_notes->ring->index)));
    break;
  case OP_DRAIN: line(e, "ring%d.drain();", node->thread_notes->ring->index); break;
  case OP_JOIN:
    if (e->l->reuses_rings && !node->at.index) line(e, "join0.meet(%d);", e->l->meeting);
    define_node(e, node, element(e, source_of(node)));
    line(e, "join%d.sum<%d>(%s);", node->at.index, count_of(node), vector_in(e, e->forms[node->id].name, node, 1));
    break;
  case OP_STORE_BOX: define_node(e, node, "store_stage.open()"); break;
  case OP_TMA_STORE: emit_tma_store(e, node); break;
  case OP_TMA_STORE_WAIT: line(e, "tensor_store_wait<0>();"); break;
  case OP_ELECT: define_node(e, node, "elect_one()"); break;
  case OP_CLAIM_REGISTERS:
  case OP_GIVE_UP_REGISTERS: line(e, "%s<%d>();", op_info[node->op].name, node->at.registers); break;
  case OP_RESERVE:
  case OP_RECORD: emit_record(e, node); break;
  case OP_EXIT: line(e, "return;"); break;
  default:
    if (!e->forms[node->id].folded) define_node(e, node, cuda_expression(e, node));
  }
}

void emit_region(Emitter *e, const Region *region) {
  EACH_NODE (node, region) {
    e->where = node->where;
    (node->op == OP_IF ? emit_if : node->op == OP_FOR ? emit_for : e->language->statement)(e, node);
  }
  if (region->owner) e->where = region->owner->where;
}
