// The frame of the source: the prelude, the kernel's parameters, and lines that say where in Lua they came from.
#include "emit/emit.h"

#include <string.h>

#include "base/embedded.h"
#include "emit/emitter.h"

static const char *declare_parameter(Emitter *e, Parameter wanted, const char **type) {
  const Kernel *kernel = e->l->kernel;
  const ArrayParameter *arrays = kernel->arrays.items;
  int index = wanted.index, axis = wanted.axis + 1;
  *type = "i64 ";
  switch (wanted.kind) {
  case PARAMETER_TENSOR_MAP: *type = "GRID_CONSTANT TensorMap "; return FORMAT("map%d", index);
  case PARAMETER_DATA:
    *type = FORMAT(is_read_only(e->l, index) ? "const %s *__restrict__ " : "%s *", dtype_name(arrays[index].dtype));
    return name_like(e->arena, arrays[index].name, FORMAT("array%d", index));
  case PARAMETER_TEXTURE: *type = "u64 "; return name_like(e->arena, arrays[index].name, FORMAT("texture%d", index));
  case PARAMETER_EXTENT: return name_like(e->arena, arrays[index].name, FORMAT("array%d_extent%d", index, axis));
  case PARAMETER_STRIDE: return name_like(e->arena, arrays[index].name, FORMAT("array%d_stride%d", index, axis));
  case PARAMETER_NUMBER:
    if (kernel->numbers.items[index].dtype == DTYPE_F64) *type = "f64 ";
    return name_like(e->arena, kernel->numbers.items[index].name, FORMAT("number%d", index));
  case PARAMETER_NUM_BLOCKS: return FORMAT("num_blocks%d", axis);
  case PARAMETER_PRINTS: *type = "Records *"; return "prints";
  case PARAMETER_TRAPS: *type = "Records *"; return "traps";
  default: *type = "u64 "; return "tag";
  }
}

static void declare_parameters(Emitter *e) {
  const Plan *plan = &e->l->plan;
  e->parameter_names = NEW(e->arena, const char *, plan->parameters.count);
  for (int i = 0; i < plan->parameters.count; i++) {
    const char *type, *name = e->parameter_names[i] = declare_parameter(e, plan->parameters.items[i], &type);
    text_add(&e->parameters, "%s\n    %s%s", i ? "," : "", type, name);
  }
}

const char *parameter(Emitter *e, ParameterKind kind, int index, int axis) {
  int place = find_parameter(&e->l->plan, (Parameter){kind, index, axis});
  if (place < 0) arena_fail(e->arena, "internal error: the plan lacks a parameter that the code reads");
  return e->parameter_names[place];
}

static void mark_line(Emitter *e) {
  const Where *where = where_of_user(e->where);
  if (!where || where->line < 1) return;
  const char *file = where->path ? where->path : where->chunk;
  text_add(&e->body, "#line %d", where->line);
  if (!e->file || strcmp(file, e->file) != 0) {
    text_add(&e->body, " \"");
    for (const unsigned char *at = (const unsigned char *)file; *at; at++) // ptxas takes only plain ASCII
      text_add(&e->body, "%c", *at < ' ' || *at > '~' || strchr("\"\\?", *at) ? '_' : *at);
    text_add(&e->body, "\"");
  }
  e->file = file;
  text_add(&e->body, "\n");
}

void line(Emitter *e, const char *format, ...) {
  if (format[0] == '}')
    e->indent--;
  else
    mark_line(e);
  text_add(&e->body, "%*s", 2 * e->indent, "");
  va_list arguments;
  va_start(arguments, format);
  text_add_list(&e->body, format, arguments);
  va_end(arguments);
  if (e->body.bytes[e->body.length - 1] == '{') e->indent++;
  text_add(&e->body, "\n");
}

static void declare_queues(Emitter *e) {
  const Lowering *l = e->l;
  if (l->uses_tma_store) line(e, "StoreStage<%d, %d> store_stage;", l->store_stage, l->store_box_bytes);
  if (!l->has_producer && !l->joins.count) return;
  for (int i = 0; i < l->joins.count; i++) {
    const Join *join = &l->joins.items[i];
    line(e, "Join<%d, %d, %d, %d, %d, %#llxull> join%d;", l->plan.split, cluster_size(&l->plan) / l->plan.split,
         join->data, join->barriers, join->bytes, (unsigned long long)join->vectors, i);
  }
  for (int i = 0; i < l->rings.count; i++) {
    const Ring *ring = l->rings.items[i];
    if (!ring->slot_bytes) continue;
    const char *kind = ring->sharers > 1 ? FORMAT("SharedRing<%d, %d, ", ring->sharers, ring->rank_step) : "Ring<";
    line(e, "%s%d, %d, %d, %d> ring%d;", kind, ring->data, ring->slot_bytes, ring->stages, ring->barriers, i);
  }
  if (e->uses[OP_ARRIVE]) line(e, "SplitBarrier<%d> split_barrier;", l->split_barrier);
  for (int i = 0; i < l->plan.tensor_maps.count; i++) // by another warp than the one that sets up the barriers
    line(e, "if (thread_id() == %d) prefetch_map(%s);", l->plan.threads - 1, parameter(e, PARAMETER_TENSOR_MAP, i, 0));
  line(e, "if (thread_id() == 0) {");
  if (e->uses[OP_ARRIVE]) line(e, "split_barrier.init(%d);", warps_of(l));
  for (int i = 0; i < l->rings.count; i++) {
    const Ring *ring = l->rings.items[i];
    if (!ring->slot_bytes) continue;
    line(e, "ring%d.init(%d, %d);", i, ring->by_copies ? WARPGROUP_SIZE : 1, warps_of(l) * ring->sharers);
  }
  for (int i = 0; i < l->joins.count; i++) line(e, "join%d.init(%d);", i, owned_warps(l));
  if (l->reuses_rings) line(e, "barrier_init(%d, %d);", l->meeting, warps_of(l) * l->plan.split);
  line(e, "fence_barrier_init();");
  line(e, "}");
  line(e, "sync_block();");
  if (cluster_size(&l->plan) > 1) line(e, "sync_cluster();");
}

void add_prelude_file(Text *source, const char *name) {
  const EmbeddedFile *file = embedded_find(arena_format(source->arena, "src/emit/prelude/%s", name));
  text_add_bytes(source, file->bytes, file->length);
  text_add(source, "\n");
}

static void add_prelude(Text *source, const char *name) {
  add_prelude_file(source, arena_format(source->arena, "%s.cuh", name));
}

Emitter new_emitter(const Lowering *l, const Language *language) {
  Arena *arena = l->arena;
  Emitter e = {l,
               arena,
               NEW(arena, Form, l->kernel->node_count),
               .body.arena = arena,
               .parameters.arena = arena,
               .wrappers.arena = arena,
               .indent = 1,
               .language = language};
  choose_forms(&e);
  return e;
}

static const char *unrolled(Emitter *e, const Node *loop, int times) {
  (void)loop;
  return FORMAT("_Pragma(\"unroll %d\") ", times);
}

void emit_cuda(Text *source, const Lowering *l) {
  static const Language cuda_c = {cuda_expression, cuda_statement, unrolled, NULL};
  Emitter e = new_emitter(l, &cuda_c);
  declare_parameters(&e);
  declare_queues(&e);
  if (l->plan.starts_early) line(&e, "wait_for_earlier_kernels();");
  emit_region(&e, l->kernel->body);

  bool matrices = e.uses[OP_MMA_SYNC] || e.uses[OP_COPY] || e.uses[OP_SHARED_READ];
  bool tma = l->target.tma && (l->plan.shared_bytes || e.uses[OP_FENCE_ASYNC]);
  bool clustered = cluster_size(&l->plan) > 1;
  add_prelude(source, "types");
  add_prelude(source, "ptx_core");
  if (l->target.mma_sync && matrices) add_prelude(source, "ptx_ampere");
  if (tma) add_prelude(source, "ptx_tma");
  if (e.uses[OP_WGMMA]) add_prelude(source, "ptx_wgmma");
  if (clustered) add_prelude(source, "ptx_cluster");
  text_add(source, "%s" END_OF_PTX, text_string(&e.wrappers));
  add_prelude(source, "numbers");
  add_prelude(source, "memory");
  if (e.uses[OP_MMA_SYNC]) add_prelude(source, "f8");
  if (e.uses[OP_UPDATE] || e.uses[OP_RESERVE]) add_prelude(source, "effects");
  if (l->has_producer || l->uses_tma_store || clustered) add_prelude(source, "rings");
  if (e.uses[OP_WGMMA]) add_prelude(source, "wgmma");
  if (clustered) add_prelude(source, "clusters");
  text_add(source, "KERNEL(%d, %d) %s(%s) {\n%s}\n", l->plan.threads, l->plan.resident_blocks, l->plan.entry,
           text_string(&e.parameters), text_string(&e.body));
}
