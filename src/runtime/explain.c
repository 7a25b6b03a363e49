// GPUTILE_EXPLAIN: the compiler's remarks, by Lua line.
#include <stdio.h>
#include <string.h>

#include "runtime/environment.h"
#include "runtime/program.h"

// The library's kernels have no line of the user's, and nothing in them is the user's to change.
static bool has_users_line(const Remarks *remarks) {
  for (int i = 0; i < remarks->count; i++)
    if (remarks->items[i].where) return true;
  return false;
}

void explain_compilation(const Compilation *compilation) {
  const Remarks *remarks = &compilation->remarks;
  if (!has_users_line(remarks)) return;
  fprintf(stderr, "%s, for %s: %d threads", compilation->program->kernel->name, compilation->arch,
          compilation->plan->threads);
  if (compilation->registers) fprintf(stderr, " of %d registers", compilation->registers);
  fprintf(stderr, ", %d KB of shared memory\n", (compilation->plan->shared_bytes + 1023) >> 10);
  for (int i = 0; i < remarks->count; i++) {
    const Remark *remark = &remarks->items[i];
    fputs(remark->fast ? "    " : "  ! ", stderr);
    if (remark->where) fprintf(stderr, "%s:%d: ", remark->where->chunk, remark->where->line);
    fprintf(stderr, "%s\n", remark->text);
  }
}

typedef struct SeenLaunch {
  Program *program;
  Facts facts;
  bool is_new;
} SeenLaunch;

static void remember(void *context) {
  SeenLaunch *seen = context;
  Program *program = seen->program;
  for (int i = 0; i < program->explained.count; i++)
    if (!memcmp(&program->explained.items[i], &seen->facts, facts_bytes(program->kernel))) return;
  PUSH(program->kernel->arena, program->explained, seen->facts);
  seen->is_new = true;
}

static bool wants_gpu_code(const Runtime *runtime) {
  bool wanted = runtime->explain || dumped_gpu_pass(runtime);
  for (int i = 0; i < runtime->backend_count; i++)
    wanted |= runtime->backends[i]->dump_source || runtime->backends[i]->dump_assembly;
  return wanted;
}

void explain_launch(const Launch *launch) {
  Program *program = launch->program;
  const Runtime *runtime = program->runtime;
  if (!wants_gpu_code(runtime)) return;
  const char *arch = environment("GPUTILE_ARCH");
  for (int i = 0; !arch && i < runtime->backend_count; i++) arch = runtime->backends[i]->ops->usual_arch;
  SeenLaunch seen = {.program = program};
  facts_of_launch(program->kernel, launch->grid, launch->arguments, &seen.facts);
  Error error;
  if (!arch || !arena_run(program->kernel->arena, remember, &seen, &error) || !seen.is_new) return;
  Arena scratch = {0};
  if (!program_compile(&scratch, &(Compilation){.program = program, .facts = &seen.facts, .arch = arch}, &error))
    fprintf(stderr, "%s does not compile for %s: %s\n", program->kernel->name, arch, error.message);
  arena_free(&scratch);
}
