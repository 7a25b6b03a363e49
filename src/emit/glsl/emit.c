// The frame of a shader: what it asks of the device, the prelude, shared memory and the parameters.
#include "emit/glsl/emit.h"

#include "emit/glsl/emitter.h"

static const char *unrolled(Emitter *e, const Node *loop, int times) {
  (void)e;
  return times == 1 ? "[[dont_unroll]] " : loop->operands[FOR_COUNT]->range.high <= times ? "UNROLL " : "";
}

// ---- What the kernel needs

typedef struct Needs {
  const Lowering *l;
  bool f64, math[2]; // the latter in f32 and in f64
  bool products[DTYPE_COUNT];
} Needs;

static bool is_math(const Node *node) {
  if (!op_has(node->op, ON_FLOAT) || !dtype_is_float(node->type.dtype)) return false;
  return node->op == OP_MOD || node->op == OP_FMOD || node->op == OP_POW || node->op == OP_ATAN2 ||
         (node->operand_count == 1 && !op_has(node->op, ON_INTEGER) && node->op != OP_ROUND && node->op != OP_FLOOR &&
          node->op != OP_CEIL && node->op != OP_TRUNC && node->op != OP_SQRT && node->op != OP_RSQRT);
}

// Whether soft.glsl has this operation on f64.
static bool can_be_soft(const Node *node) {
  if (is_math(node)) return node->op == OP_EXP || node->op == OP_LOG || node->op == OP_LOG1P;
  return node->op != OP_FMA;
}

static void note_needs(Node *node, void *context) {
  Needs *needs = context;
  const Lowering *l = needs->l;
  if (is_math(node)) needs->math[node->type.dtype == DTYPE_F64] = true;
  if (node->op == OP_MMA_SYNC) needs->products[node->at.dtype] = true;
  if (!computes_in_f64(node)) return;
  needs->f64 = true;
  if (!l->target.f64 && !can_be_soft(node))
    ir_fail_in_pass(&(Builder){l->kernel, .where = node->where},
                    "this device has no f64, which '%s' needs here: convert to f32 first, or for Lua's floats do that "
                    "outside the kernel",
                    op_info[node->op].name);
}

// ---- Parameters

static const char *parameter_name(Emitter *e, Parameter wanted, const char **type) {
  int index = wanted.index, axis = wanted.axis + 1;
  *type = "i64";
  switch (wanted.kind) {
  case PARAMETER_DATA: *type = "u64"; return FORMAT("array%d", index);
  case PARAMETER_EXTENT: return FORMAT("array%d_extent%d", index, axis);
  case PARAMETER_STRIDE: return FORMAT("array%d_stride%d", index, axis);
  case PARAMETER_NUMBER: *type = dtype_name(e->l->kernel->numbers.items[index].dtype); return FORMAT("number%d", index);
  case PARAMETER_NUM_BLOCKS: return FORMAT("num_blocks%d", axis);
  case PARAMETER_PRINTS: *type = "Records"; return "prints";
  case PARAMETER_TRAPS: *type = "Records"; return "traps";
  default: *type = "u64"; return "tag";
  }
}

static void declare_parameters(Emitter *e) {
  const Plan *plan = &e->l->plan;
  int count = plan->parameters.count, pushed = glsl_pushed_parameters(&e->l->target, count);
  Text lists[2] = {{.arena = e->arena}, {.arena = e->arena}};
  e->parameter_names = NEW(e->arena, const char *, count);
  for (int i = 0; i < count; i++) {
    const char *type, *name = parameter_name(e, plan->parameters.items[i], &type);
    text_add(&lists[i >= pushed], "  %s %s;\n", type, name);
    e->parameter_names[i] = i < pushed ? name : FORMAT("%s(further.%s)", type, name);
  }
  if (pushed < count) {
    text_add(&e->parameters, "AT_ADDRESS(8) restrict readonly buffer Further {\n%s};\n", lists[1].bytes);
    text_add(&lists[0], "  Further further;\n");
  }
  if (count) text_add(&e->parameters, "layout(push_constant) uniform Parameters {\n%s};\n", lists[0].bytes);
}

// ---- The source

// `real` stands for each float in turn.
static void add_for_real(Text *source, const char *file, bool is_f64) {
  text_add(source, "#define DOUBLE %d\n", is_f64);
  add_prelude_file(source, "real.glsl");
  add_prelude_file(source, file);
  text_add(source, "#undef DOUBLE\n");
}

void emit_glsl(Text *source, const Lowering *l) {
  static const Language glsl = {glsl_expression, glsl_statement, unrolled, "gl_"};
  Needs needs = {.l = l};
  ir_walk(l->kernel->body, note_needs, &needs);
  Emitter e = new_emitter(l, &glsl);
  declare_parameters(&e);
  emit_region(&e, l->kernel->body);

  unsigned dialect = l->target.dialect;
  const struct {
    const char *name;
    int value;
  } settings[] = {{"THREADS", l->plan.threads},
                  {"LANES", target_lanes(&l->target)},
                  {"SHARED_BYTES", l->plan.shared_bytes},
                  {"ROW_OF_BLOCKS", GLSL_ROW_OF_BLOCKS},
                  {"FAST_MATH", l->kernel->fast_math},
                  {"F16_PRODUCTS", needs.products[DTYPE_F16]},
                  {"BF16_PRODUCTS", needs.products[DTYPE_BF16]},
                  {"HAS_F64", l->target.f64},
                  {"SUBNORMALS", l->target.subnormals},
                  {"FLOAT_ATOMICS", (dialect & GLSL_FLOAT_ATOMICS) != 0},
                  {"SOFTWARE", (dialect & GLSL_SOFTWARE) != 0}};
  text_add(source, "#version 460\n// %s\n", l->plan.entry);
  for (int i = 0; i < COUNT_OF(settings); i++) text_add(source, "#define %s %d\n", settings[i].name, settings[i].value);
  add_prelude_file(source, "core.glsl");
  add_prelude_file(source, "numbers.glsl");
  if (needs.f64 && !l->target.f64) add_prelude_file(source, "soft.glsl");
  for (int is_f64 = 0; is_f64 <= (needs.f64 && l->target.f64); is_f64++) {
    add_for_real(source, "floats.glsl", is_f64);
    if (needs.math[is_f64]) add_for_real(source, "math.glsl", is_f64);
  }
  if (e.uses[OP_UPDATE] || e.uses[OP_RESERVE]) add_prelude_file(source, "effects.glsl");
  if (e.uses[OP_MMA_SYNC]) add_prelude_file(source, "matrices.glsl");
  text_add(source, "%s%s\nvoid main() {\n%s%s}\n", text_string(&e.wrappers), text_string(&e.parameters),
           e.uses[OP_MMA_SYNC] ? "  PROBE_IF_ASKED\n" : "", text_string(&e.body));
}
