#include "runtime/program.h"

#include <stdio.h>
#include <string.h>

#include "opt/opt.h"
#include "runtime/bundle/bundle.h"

typedef struct Preparation {
  Runtime *runtime;
  Kernel *kernel;
  Program *program;
} Preparation;

static void dump_after(const Runtime *runtime, const Kernel *kernel, const char *stage) {
  if (strcmp(runtime->dump_after, stage) != 0 && strcmp(runtime->dump_after, "all") != 0) return;
  Text text = {.arena = kernel->arena};
  ir_print(&text, kernel, NULL);
  fprintf(stderr, "-- after %s\n%s", stage, text_string(&text));
}

const char *dumped_gpu_pass(const Runtime *runtime) {
  const char *pass = runtime->dump_after;
  return *pass && strcmp(pass, "front") != 0 && strcmp(pass, "opt") != 0 ? pass : NULL;
}

static Program *optimised(Runtime *runtime, Kernel *kernel) {
  opt_kernel(kernel);
  if (runtime->verify) ir_verify(kernel);
  Program *program = NEW(kernel->arena, Program, 1);
  *program = (Program){.runtime = runtime, .kernel = kernel};
  return program;
}

static void prepare(void *context) {
  Preparation *preparation = context;
  Runtime *runtime = preparation->runtime;
  Kernel *kernel = preparation->kernel, *without = NULL;
  if (runtime->verify) ir_verify(kernel);
  dump_after(runtime, kernel, "front");
  opt_stop_endless_loops(kernel);
  opt_check(kernel, runtime->check);
  Proof *proof = proof_new(kernel, &without);
  Program *program = preparation->program = optimised(runtime, kernel);
  dump_after(runtime, kernel, "opt");
  if (!proof) return;
  program->proof = proof, program->proven = optimised(runtime, without);
  program->proven->checked = program;
}

Program *program_new(Runtime *runtime, Kernel *kernel, Error *error) {
  Preparation preparation = {runtime, kernel, NULL};
  if (!arena_run(kernel->arena, prepare, &preparation, error)) return NULL;
  Program *program = preparation.program;
  if (kernel->messages.count) {
    program->tag = runtime->last_tag + 1;
    runtime->last_tag += (uint64_t)kernel->messages.count;
    program->next = runtime->reporting;
    runtime->reporting = program;
    if (program->proven) program->proven->tag = program->tag;
  }
  return program;
}

Program *program_for_launch(Program *program, const Grid *grid, const Arguments *arguments) {
  return program->proof && proof_holds(program->proof, grid, arguments) ? program->proven : program;
}

// The printed IR, less the kernel's name and the comments, which hold names and lines.
CacheKey program_digest(Arena *arena, const Program *program) {
  Text printed = {.arena = arena}, bare = {.arena = arena};
  if (program->source) {
    text_add(&bare, "%s\n%s", program->kernel->name, program->source);
  } else {
    ir_print(&printed, program->kernel, NULL);
    text_add(&bare, "%d", program->kernel->fast_math);
    for (const char *line = strchr(printed.bytes, '\n'), *end; (end = strchr(line + 1, '\n')); line = end) {
      const char *comment = memmem(line, (size_t)(end - line), "  -- ", strlen("  -- "));
      text_add_bytes(&bare, line, (size_t)((comment ? comment : end) - line));
    }
  }
  return cache_key(bare.bytes, bare.length);
}

// The wait also reads the records that need this program's messages.
static void unload(Program *program) {
  for (Code *code; (code = program->code);) {
    Device *device = code->device;
    program->code = code->next;
    device->ops->drain(device, true, &program->runtime->unheard);
    if (device->ops->unload) device->ops->unload(code);
  }
}

void program_release(Program *program) {
  if (program->runtime && program->runtime->recorder) recorder_build(program->runtime);
  if (program->proven) unload(program->proven);
  unload(program);
  if (!program->runtime || !program->tag) return;
  Program **link = &program->runtime->reporting;
  while (*link != program) link = &(*link)->next;
  *link = program->next;
}
