// What tells one variant from another, in words. Traits are lines of a subject, a tab and what it is.
#include <limits.h>
#include <string.h>

#include "runtime/bundle/bundle.h"

enum { MOST_SHOWN = 6, LONGEST_SHOWN = 120 };

static void add_shape(Node *node, void *context) {
  Text *shapes = context;
  if (!op_has(node->op, READS) || !node->type.shape.rank) return;
  const char *shape = shape_text(shapes->arena, &node->type.shape);
  if (!strstr(text_string(shapes), shape)) text_add(shapes, "%s%s", shapes->length ? ", " : "", shape);
}

static void add_layout(Text *text, const char *name, ArrayFacts facts) {
  text_add(text, "the axis of %s with stride 1\t", name);
  if (facts.unit_axis < 0)
    text_add(text, "none\n");
  else
    text_add(text, "%d\n", facts.unit_axis + 1);
  const char *alignment = facts.whole_vectors ? "whole vectors of 16 bytes"
                          : facts.aligned     ? "aligned to 16 bytes, but ends inside a vector"
                          : facts.row_bits    ? arena_format(text->arena, "packed rows of %d", 1 << facts.row_bits)
                                              : "not aligned to 16 bytes";
  text_add(text, "the memory of %s\t%s%s\n", name, alignment, facts.texturable ? ", as a texture" : "");
}

static void add_hint(Text *text, const char *name, int value) {
  text_add(text, "the hint %s\t%s\n", name, value ? arena_format(text->arena, "%d", value) : "not given");
}

const char *traits_of(Arena *arena, const Program *program, const Facts *facts) {
  const Kernel *kernel = program->kernel;
  if (program->source) return "";
  Text text = {.arena = arena}, shapes = {.arena = arena};
  text_add(&text, "the count of arrays\t%d\n", kernel->arrays.count);
  text_add(&text, "the count of numbers that are not constants\t%d\n", kernel->numbers.count);
  ir_walk(kernel->body, add_shape, &shapes);
  text_add(&text, "the shape of what it loads\t%s\n", shapes.length ? shapes.bytes : "scalar");
  for (int i = 0; i < kernel->arrays.count; i++) {
    const ArrayParameter *array = &kernel->arrays.items[i];
    const char *name = arena_format(arena, "array %d", i + 1);
    if (array->name) name = arena_format(arena, "%s ('%.*s')", name, (int)strcspn(array->name, "\t\n"), array->name);
    text_add(&text, "%s\t%s of rank %d\n", name, dtype_name(array->dtype), array->rank);
    add_layout(&text, name, facts->arrays[i]);
  }
  text_add(&text, "an array that it writes\t%s\n", facts->overlap ? "shared with another" : "apart from the others");
  text_add(&text, "the count of the grid's axes\t%d\n", facts->grid_rank);
  text_add(&text, "the cluster\t{%d, %d}\n", facts->cluster[0], facts->cluster[1]);
  add_hint(&text, "warps", facts->warps), add_hint(&text, "stages", facts->stages);
  add_hint(&text, "split", facts->split > 1 ? facts->split : 0);
  text_add(&text, "fast_math\t%s\n", kernel->fast_math ? "on" : "off");
  return text_string(&text);
}

static int line_length(const char *text) { return (int)strcspn(text, "\n"); }
static const char *next_line(const char *text) { return text + line_length(text) + (text[line_length(text)] != 0); }
static int shown_length(const char *text) {
  return line_length(text) < LONGEST_SHOWN ? line_length(text) : LONGEST_SHOWN;
}

// Returns how many of the subjects that both have differ, and says how, unless `text` is NULL.
static int differences(Text *text, const char *wanted, const char *bundled) {
  int count = 0;
  for (const char *line = wanted; *line; line = next_line(line)) {
    int subject = (int)strcspn(line, "\t");
    const char *other = bundled;
    while (*other && strncmp(other, line, (size_t)subject + 1) != 0) other = next_line(other);
    if (!*other || !strncmp(other, line, (size_t)line_length(line) + 1)) continue;
    const char *here = line + subject + 1, *there = other + subject + 1;
    if (text && count < MOST_SHOWN)
      text_add(text, "\n  %.*s is %.*s here, and %.*s there", subject, line, shown_length(here), here,
               shown_length(there), there);
    count++;
  }
  if (text && count > MOST_SHOWN) text_add(text, "\n  and %d more", count - MOST_SHOWN);
  return count;
}

void traits_compare(Text *text, const Bundle *bundle, const Compilation *compilation) {
  enum { OTHER_CODE = 1 << 10 };
  const Program *program = compilation->program;
  const char *traits = traits_of(text->arena, program, compilation->facts);
  CacheKey digest = program_digest(text->arena, program);
  CacheKey checked = program->checked ? program_digest(text->arena, program->checked) : digest;
  const BundledKernel *nearest = NULL;
  int least = INT_MAX;
  for (int i = 0; i < bundle->kernels.count; i++) {
    const BundledKernel *kernel = &bundle->kernels.items[i];
    bool same_code = keys_equal(kernel->digest, digest) || keys_equal(kernel->digest, checked);
    if (strcmp(kernel->arch, compilation->device->arch) != 0) continue;
    if (!same_code && strcmp(kernel->name, program->kernel->name) != 0) continue;
    int distance = differences(NULL, traits, kernel->traits) + (same_code ? 0 : OTHER_CODE);
    if (distance < least) nearest = kernel, least = distance;
  }
  if (!nearest) {
    text_add(text, "\nNo bundled kernel has that name or that code.");
    return;
  }
  text_add(text, "\nThe nearest bundled kernel differs so:");
  if (differences(text, traits, nearest->traits)) return;
  text_add(text, "\n  %s",
           least ? "its code, or a value that is compiled into it, is another"
                 : "its variables have other names, or another build of gputile compiled it");
}
