// The operations that are statements, in GLSL.
#include <string.h>

#include "emit/glsl/emit.h"
#include "emit/glsl/emitter.h"

// ---- Vectors. Neighbouring elements travel as a u32, a uvec2 or a uvec4, which keeps narrow ones packed.

typedef struct Vectors {
  DType dtype;
  int count, width, bytes; // how many there are, and the elements and bytes of each
  const char *registers;
  bool is_tile;
  bool repacked; // its halves will be paired anew, which a driver sees through only if they have 16 bits
} Vectors;

static Vectors vectors_of(const Node *value, const char *registers, const Node *offsets) {
  DType dtype = value->type.dtype;
  int count = count_of(offsets), width = count_of(value) / count;
  return (Vectors){dtype, count, width, width * dtype_bytes(dtype), registers, is_tile(value), false};
}

static const char *vector_type(const Vectors *v) { return v->bytes == 16 ? "uvec4" : v->bytes == 8 ? "uvec2" : "u32"; }

// Element `j` of vector `i`.
static const char *register_of(Emitter *e, const Vectors *v, int j) {
  if (!v->is_tile) return v->registers;
  if (v->count == 1) return FORMAT("%s[%d]", v->registers, j);
  return v->width == 1 ? FORMAT("%s[i]", v->registers) : FORMAT("%s[%d * i + %d]", v->registers, v->width, j);
}

// Of vector `i`, or of `repeated` throughout unless that is NULL.
static const char *packed_vector(Emitter *e, const Vectors *v, const char *repeated) {
  Text words = {.arena = e->arena};
  int size = dtype_bytes(v->dtype);
  for (int j = 0; j < v->width; j++) {
    const char *bits = to_bits(e, v->dtype, repeated ? repeated : register_of(e, v, j));
    if (j * size % 4)
      text_add(&words, " | %s << %d", bits, j * size % 4 * 8);
    else
      text_add(&words, size == 8 ? "%sunpackUint2x32(%s)" : "%s%s", j ? ", " : "", bits);
  }
  return FORMAT("%s(%s)", vector_type(v), words.bytes);
}

// Sets the registers of vector `i` from `words`.
static const char *unpack_vector(Emitter *e, const Vectors *v) {
  Text text = {.arena = e->arena};
  int size = dtype_bytes(v->dtype);
  for (int j = 0; j < v->width; j++) {
    const char *bits = v->bytes <= 4 ? "words" : FORMAT("words.%.*s", size == 8 ? 2 : 1, &"xyzw"[j * size / 4]);
    if (size == 8) bits = FORMAT("packUint2x32(%s)", bits);
    if (size == 2 && v->width > 1 && v->repacked)
      bits = FORMAT("u32(unpack16(%s)[%d])", bits, j % 2);
    else if (size < 4 && v->width > 1)
      bits = FORMAT("%s >> %d & %#xu", bits, j * size % 4 * 8, (1U << size * 8) - 1);
    text_add(&text, " %s = %s;", register_of(e, v, j), from_bits(e, v->dtype, bits));
  }
  return text.bytes;
}

// As memory holds it.
static const char *stored_vector(Emitter *e, const Vectors *v) {
  const char *words = packed_vector(e, v, NULL);
  return v->bytes < 4 ? FORMAT("uint%d_t(%s)", 8 * v->bytes, words) : words;
}

// ---- Memory

static bool is_repeated_scalar(const Node *x) { return x->op == OP_BROADCAST && !is_tile(source_of(x)); }

static const char *address_of(Emitter *e, const Node *node) {
  const Node *offsets = node->operands[GLOBAL_OFFSETS];
  const char *start = parameter(e, PARAMETER_DATA, node->at.index, 0);
  int size = dtype_bytes(e->l->kernel->arrays.items[node->at.index].dtype);
  // The tensor cores wait for a fetch's addresses. What they share is hidden, or a driver would scale it for each.
  if (node->op == OP_FETCH && offsets->op == OP_ADD && is_repeated_scalar(offsets->operands[0])) {
    start = FORMAT("opaque(%s + u64(%s) * %d)", start, element(e, offsets->operands[0]), size);
    offsets = offsets->operands[1];
  }
  // Lavapipe reads at an address that all lanes share even where none of them comes to the read.
  const char *by_lane = e->l->target.dialect & GLSL_SOFTWARE ? " + gl_SubgroupInvocationID * unknown_zero()" : "";
  return FORMAT("%s + u64(%s) * %d%s", start, element(e, offsets), size, by_lane);
}

// An offset that is not inside may be anything at all.
static void emit_read(Emitter *e, const Node *node) {
  Vectors v = vectors_of(node, declare(e, node), node->operands[GLOBAL_OFFSETS]);
  const char *type = vector_type(&v), *pad = packed_vector(e, &v, element(e, node->operands[READ_PAD]));
  line(e, "%s{ %s words = %s; if (%s) words = %s(%s%d(%s).at);%s }", each(e, v.count), type, pad,
       element(e, node->operands[GLOBAL_INSIDE]), type, is_read_only(e->l, node->at.index) ? "Fixed" : "Bytes", v.bytes,
       address_of(e, node), unpack_vector(e, &v));
}

static void emit_fetch(Emitter *e, const Node *node) {
  Vectors v = vectors_of(node, declare(e, node), node->operands[GLOBAL_OFFSETS]);
  const Node *bytes = node->operands[FETCH_BYTES];
  const char *which = 1 << min_int(bytes->range.zero_bits, 4) == VECTOR_BYTES ? "all" : "first";
  line(e, "%s{ uvec4 words = read_%s(%s, %s);%s }", each(e, v.count), which, address_of(e, node), element(e, bytes),
       unpack_vector(e, &v));
}

static void emit_write(Emitter *e, const Node *node) {
  const Node *values = node->operands[GLOBAL_VALUES];
  Vectors v = vectors_of(values, variable(e, values), node->operands[GLOBAL_OFFSETS]);
  line(e, "%sif (%s) Bytes%d(%s).at = %s;", each(e, v.count), element(e, node->operands[GLOBAL_INSIDE]), v.bytes,
       address_of(e, node), stored_vector(e, &v));
}

// The offset is a multiple of 2^bits. Each term is shifted by itself, and hidden unless it is constant, since only then
// does NVIDIA's driver move the constants into its instructions.
static const char *shifted(Emitter *e, const Node *offset, int bits) {
  if (is_repeated_scalar(offset)) return shifted(e, source_of(offset), bits);
  if (offset->op == OP_ADD &&
      max_int(offset->operands[0]->range.zero_bits, offset->operands[1]->range.zero_bits) >= bits)
    return FORMAT("%s + %s", shifted(e, offset->operands[0], bits), shifted(e, offset->operands[1], bits));
  bool is_fixed = e->forms[offset->id].fixed_size || offset->op == OP_CONSTANT;
  return FORMAT(is_fixed ? "(i32(%s) >> %d)" : "opaque(i32(%s) >> %d)", element(e, offset), bits);
}

static const char *in_shared(Emitter *e, const Node *node, int bytes) {
  const char *base = shifted(e, node->operands[SHARED_BASE], log2_ceil(bytes));
  return FORMAT("shared%d[%s + %s]", bytes, base, shifted(e, node->operands[SHARED_OFFSETS], log2_ceil(bytes)));
}

static void emit_shared_read(Emitter *e, const Node *node) {
  Vectors v = vectors_of(node, declare(e, node), node->operands[SHARED_OFFSETS]);
  const char *type = vector_type(&v);
  v.repacked = e->uses[OP_MMA_SYNC];
  line(e, "%s{ %s words = %s(%s);%s }", each(e, v.count), type, type, in_shared(e, node, v.bytes),
       unpack_vector(e, &v));
}

static void emit_shared_write(Emitter *e, const Node *node) {
  const Node *values = node->operands[SHARED_VALUES];
  Vectors v = vectors_of(values, variable(e, values), node->operands[SHARED_OFFSETS]);
  line(e, "%sif (%s) %s = %s;", each(e, v.count), element(e, node->operands[SHARED_ENABLED]),
       in_shared(e, node, v.bytes), stored_vector(e, &v));
}

static void emit_shared_add(Emitter *e, const Node *node) {
  Node *const *operands = node->operands;
  line(e, "%sif (%s) atomicAdd(%s, u32(%s), gl_ScopeWorkgroup, 0, 0);", each(e, count_of(operands[SHARED_OFFSETS])),
       element(e, operands[SHARED_ENABLED]), in_shared(e, node, 4), element(e, operands[SHARED_VALUES]));
}

// ---- Atomics

// The bits that replace those of `x`, for an atomic that has no instruction.
static const char *changed_bits(Emitter *e, AtomicKind kind, DType dtype) {
  static const char *const on_integers[] = {"%s + %s", "min(%s, %s)", "max(%s, %s)", "%s & %s", "%s | %s", "%s ^ %s"};
  static const char *const on_floats[] = {"%s + %s", "minimum(%s, %s)", "maximum(%s, %s)"};
  static const char *const on_bits[] = {"soft_add(old, y)", "soft_minimum(old, y)", "soft_maximum(old, y)"};
  const char *given = to_bits(e, dtype, "y");
  if (kind == ATOMIC_CAS) return FORMAT("old == %s ? %s : old", to_bits(e, dtype, "expected"), given);
  if (kind >= ATOMIC_EXCHANGE) return given;
  if (dtype == DTYPE_F64 && !e->l->target.f64) return on_bits[kind];
  const char *x = widened(e, dtype, from_bits(e, dtype, "old")), *y = widened(e, dtype, "y");
  return to_bits(e, dtype, narrowed(e, dtype, FORMAT((dtype_is_float(dtype) ? on_floats : on_integers)[kind], x, y)));
}

// The statements of an atomic's function, which return the old value.
static const char *atomic_body(Emitter *e, AtomicKind kind, DType dtype) {
  static const char *const natives[] = {"Add", "Min", "Max", "And", "Or", "Xor", "Exchange"};
  int bytes = dtype_bytes(dtype);
  const char *word = FORMAT("Atomic%d(at).at", bytes), *y = to_bits(e, dtype, "y"), *old;
  if (kind == ATOMIC_LOAD) {
    old = FORMAT("load_atomically%d(at)", bytes);
  } else if (bytes < 4 || (dtype_is_float(dtype) && kind < ATOMIC_EXCHANGE)) {
    return FORMAT("%sRETRY%d(%s); return %s;", dtype == DTYPE_F32 && kind == ATOMIC_ADD ? "ADD_NATIVELY(at, y); " : "",
                  bytes, changed_bits(e, kind, dtype), from_bits(e, dtype, "old"));
  } else if (kind == ATOMIC_STORE) {
    return FORMAT("atomicStore(%s, %s, RELAXED); return y;", word, y);
  } else if (kind == ATOMIC_CAS) {
    old = FORMAT("atomicCompSwap(%s, %s, %s, RELAXED, 0, 0)", word, to_bits(e, dtype, "expected"), y);
  } else if (dtype_is_signed(dtype)) {
    return FORMAT("return atomic%s(Signed%d(at).at, y, RELAXED);", natives[kind], bytes);
  } else {
    old = FORMAT("atomic%s(%s, %s, RELAXED)", natives[kind], word, y);
  }
  return FORMAT("return %s;", from_bits(e, dtype, old));
}

static const char *atomic_function(Emitter *e, AtomicKind kind, DType dtype) {
  const char *type = dtype_name(dtype), *name = FORMAT("atomic_%s_%s", atomic_name(kind), type);
  const char *head = FORMAT("%s %s(u64 at, %s y, %s expected)", type, name, type, type);
  if (!strstr(text_string(&e->wrappers), head))
    text_add(&e->wrappers, "%s { %s }\n", head, atomic_body(e, kind, dtype));
  return name;
}

static void emit_update(Emitter *e, const Node *node) {
  const char *inside = operand(e, node->operands[GLOBAL_INSIDE]);
  const char *update = FORMAT("%s(%s, %s)", atomic_function(e, node->at.atomic, node->type.dtype), address_of(e, node),
                              list(e, node, GLOBAL_VALUES, node->operand_count));
  if (node->uses)
    define_node(e, node, FORMAT("%s ? %s : %s(0)", inside, update, type_name(node)));
  else
    line(e, "%sif (%s) %s;", each(e, count_of(node)), inside, update);
}

// ---- The rest

static void emit_record(Emitter *e, const Node *node) {
  Node *const *operands = node->operands;
  const char *records = parameter(e, node->at.fails ? PARAMETER_TRAPS : PARAMETER_PRINTS, 0, 0);
  const char *bits = to_bits(e, operands[RECORD_VALUES]->type.dtype, element(e, operands[RECORD_VALUES]));
  line(e, "%sif (%s) %s.words[u32(%s)] = %s;", each(e, count_of(operands[RECORD_POSITIONS])),
       element(e, operands[RECORD_OWNER]), records, element(e, operands[RECORD_POSITIONS]), bits);
}

static void emit_over_registers(Emitter *e, const Node *node) {
  bool any = node->op == OP_ANY_REGISTER;
  const char *each_one = each(e, count_of(source_of(node))), *value = element(e, source_of(node));
  define_node(e, node, any ? "false" : "0x7fffffffffffffffl");
  const char *name = e->forms[node->id].name;
  line(e, any ? "%s%s = any(bvec2(%s, %s));" : "%s%s = min(%s, %s);", each_one, name, name, value);
}

static void emit_shuffle(Emitter *e, const Node *node) {
  const char *value = element(e, node->operands[SHUFFLE_VALUE]), *lane = element(e, node->operands[SHUFFLE_LANE]);
  define_node(e, node, FORMAT("subgroupShuffle%s(%s, u32(%s))", node->op == OP_SHUFFLE ? "" : "Xor", value, lane));
}

static void emit_product(Emitter *e, const Node *node) {
  const char *sums = declare(e, node), *fragments[2];
  assign(e, sums, node->operands[MMA_SYNC_ACC]);
  for (int i = 0; i < 2; i++) {
    const char *words = variable(e, node->operands[MMA_SYNC_A + i]);
    fragments[i] = FORMAT("%s(%s, %s)", i ? "TWO" : "FOUR", words, operand(e, node->operands[MMA_SYNC_A_AT + i]));
  }
  line(e, "UNROLL for (int i = 0; i < %d; i++) mma_%s(FOUR(%s, 4 * i), uvec4(%s), uvec2(%s));", count_of(node) / 4,
       dtype_name(node->at.dtype), sums, fragments[0], fragments[1]);
}

// Ordering the arrays too would wait for every fetch.
static void emit_barrier(Emitter *e, const Node *node) {
  line(e, "sync_%s();", node->thread_notes && node->thread_notes->orders_arrays ? "block" : "shared");
}

// NVIDIA's compiler can crash where exits leave a loop of products unreachable, so they are hidden from it. Not so
// within a loop, where it can fail on a hidden one.
static void emit_exit(Emitter *e, const Node *node) {
  line(e, "%sreturn;", enclosing_loop(node) ? "" : "if (unknown_zero() == 0) ");
}

void glsl_statement(Emitter *e, const Node *node) {
  switch (node->op) {
  case OP_SHUFFLE:
  case OP_SHUFFLE_XOR: emit_shuffle(e, node); break;
  case OP_OPAQUE: define_node(e, node, element(e, source_of(node))); break;
  case OP_ANY_REGISTER:
  case OP_LEAST_REGISTER: emit_over_registers(e, node); break;
  case OP_READ: emit_read(e, node); break;
  case OP_FETCH: emit_fetch(e, node); break;
  case OP_WRITE: emit_write(e, node); break;
  case OP_SHARED_READ: emit_shared_read(e, node); break;
  case OP_SHARED_WRITE: emit_shared_write(e, node); break;
  case OP_SHARED_ADD: emit_shared_add(e, node); break;
  case OP_MMA_SYNC: emit_product(e, node); break;
  case OP_UPDATE: emit_update(e, node); break;
  case OP_RECORD: emit_record(e, node); break;
  case OP_BARRIER: emit_barrier(e, node); break;
  case OP_EXIT: emit_exit(e, node); break;
  case OP_SYNC_WARP:
  case OP_FENCE_DEVICE:
  case OP_RESERVE: cuda_statement(e, node); break; // these read the same in both
  default:
    if (!is_expression(node)) arena_fail(e->arena, "internal error: GLSL has no %s", op_info[node->op].name);
    if (!e->forms[node->id].folded) define_node(e, node, glsl_expression(e, node));
  }
}
