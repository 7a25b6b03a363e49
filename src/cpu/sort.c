// SORTED. Short lines are ranked by comparing every pair, and long ones sorted a byte at a time. When few places are
// wanted, a bound is found that not many more keys are under, and only those are sorted.
#include "cpu/elements.h"
#include "cpu/program.h"
#include "opt/opt.h"

enum {
  RANKED_BYTES = 512, // of the keys in a short line
  DIGITS = 256,
  FEW = 6, // a line has at least so many times the places that are wanted
};

// Each has room for a line.
typedef struct Spares {
  char *keys[2];
  U32 *places[2];
} Spares;

typedef struct SortPlan {
  const KeyLoops *loops;
  int lines, length, wanted, bytes;
  size_t keys[3], places[3];
} SortPlan;

INLINE U64 key_at(const char *keys, int i, size_t bytes) { return bytes == 4 ? ((U32 *)keys)[i] : ((U64 *)keys)[i]; }

// The functions below give places from 0, in one of the spares.

// Each choice waits for the one before, so it works from both ends at once while neither run can give out.
INLINE U32 *merge_runs(const char *keys, int count, int second, const Spares *spares, size_t bytes) {
  U32 *places = spares->places[0], *front = places, *back = places + count - 1;
  int i = 0, j = second, last_i = second - 1, last_j = count - 1;
  for (int steps; (steps = (LESSER(last_i - i, last_j - j) + 1) / 2) > 0;)
    while (steps--) {
      int later = key_at(keys, j, bytes) < key_at(keys, i, bytes);
      int earlier = key_at(keys, last_j, bytes) < key_at(keys, last_i, bytes);
      *front++ = (U32)(later ? j : i), *back-- = (U32)(earlier ? last_i : last_j);
      j += later, i += !later, last_i -= earlier, last_j -= !earlier;
    }
  while (i <= last_i && j <= last_j) *front++ = (U32)(key_at(keys, j, bytes) < key_at(keys, i, bytes) ? j++ : i++);
  for (int rest = i <= last_i ? i : j; front <= back;) *front++ = (U32)rest++;
  return places;
}

INLINE U32 digit_at(const char *keys, int i, int shift, size_t bytes) {
  return (key_at(keys, i, bytes) >> shift) % DIGITS;
}

// One stable pass. The first has no `places` yet, and the last has no use for `to_keys`.
INLINE void deal(const char *keys, const U32 *places, char *to_keys, U32 *to_places, int count, U32 *next, int shift,
                 size_t bytes) {
  for (int i = 0; i < count; i++) {
    U32 place = next[digit_at(keys, i, shift, bytes)]++;
    if (to_keys) memcpy(to_keys + place * bytes, keys + i * bytes, bytes);
    to_places[place] = places ? places[i] : (U32)i;
  }
}

// Only the digits in which the keys differ count, and there is at least one.
INLINE U32 *sort_by_digits(const char *keys, int count, const Spares *spares, size_t bytes) {
  U64 differing = 0;
  for (int i = 0; i < count; i++) differing |= key_at(keys, i, bytes) ^ key_at(keys, 0, bytes);
  int shifts[sizeof(U64)], passes = 0;
  for (int shift = 0; shift < 8 * (int)bytes; shift += 8)
    if ((differing >> shift) % DIGITS) shifts[passes++] = shift;
  U32 starts[sizeof(U64)][DIGITS], *places = NULL;
  memset(starts, 0, (size_t)passes * sizeof starts[0]);
  for (int pass = 0; pass + 1 < passes; pass += 2)
    for (int i = 0, first = shifts[pass], second = shifts[pass + 1]; i < count; i++)
      starts[pass][digit_at(keys, i, first, bytes)]++, starts[pass + 1][digit_at(keys, i, second, bytes)]++;
  for (int i = 0, last = passes - 1; passes % 2 && i < count; i++)
    starts[last][digit_at(keys, i, shifts[last], bytes)]++;
  for (int pass = 0; pass < passes; pass++) {
    U32 *next = starts[pass], *to_places = spares->places[pass % 2];
    for (U32 i = 0, sum = 0; i < DIGITS; i++) sum += next[i], next[i] = sum - next[i];
    char *to_keys = spares->keys[pass % 2];
    deal(keys, places, pass + 1 < passes ? to_keys : NULL, to_places, count, next, shifts[pass], bytes);
    keys = to_keys, places = to_places;
  }
  return places;
}

INLINE U32 *sort_sized(const KeyLoops *loops, const char *keys, int count, const Spares *spares, size_t bytes) {
  if (count * bytes <= RANKED_BYTES) {
    loops->rank(spares->places[0], keys, count);
    for (int i = 0; i < count; i++) spares->places[1][spares->places[0][i]] = (U32)i;
    return spares->places[1];
  }
  int second = 1, end; // where the second rising run starts and ends
  while (second < count && key_at(keys, second - 1, bytes) <= key_at(keys, second, bytes)) second++;
  for (end = second + 1; end < count && key_at(keys, end - 1, bytes) <= key_at(keys, end, bytes);) end++;
  return end >= count ? merge_runs(keys, count, second, spares, bytes) : sort_by_digits(keys, count, spares, bytes);
}

static U32 *sort_keys(const SortPlan *s, const char *keys, int count, const Spares *spares) {
  return s->bytes == 4 ? sort_sized(s->loops, keys, count, spares, 4) : sort_sized(s->loops, keys, count, spares, 8);
}

static void sort_line(const SortPlan *s, char *frame, const char *keys, U32 *out) {
  const Spares spares = {{frame + s->keys[0], frame + s->keys[1]},
                         {(U32 *)(frame + s->places[0]), (U32 *)(frame + s->places[1])}};
  // Padding has the greatest key, and is in its place already.
  int count = s->length, bytes = s->bytes, lanes = (2 * s->wanted + STRIP - 1) / STRIP * STRIP;
  while (count > 1 && key_at(keys, count - 1, bytes) == UINT64_MAX >> (64 - 8 * bytes)) count--;
  for (int i = count; i < s->wanted; i++) out[i] = (U32)i + 1;
  if (count < FEW * s->wanted || count < 2 * lanes) {
    const U32 *places = sort_keys(s, keys, count, &spares);
    int i = 0, end = LESSER(count, s->wanted);
    // To count from 1. At -O2, GCC would not vectorise a loop of unknown length.
    for (U32 __attribute__((vector_size(16))) four; i + 4 <= end; i += 4) {
      memcpy(&four, places + i, sizeof four);
      four += 1;
      memcpy(out + i, &four, sizeof four);
    }
    for (; i < end; i++) out[i] = places[i] + 1;
    return;
  }
  // Each lane's least key is another element, so enough are no greater than the wanted'th of those.
  char *chosen = frame + s->keys[2];
  U32 *positions = (U32 *)(frame + s->places[2]);
  s->loops->minima(chosen, lanes, keys, count);
  const char *bound = chosen + sort_keys(s, chosen, lanes, &spares)[s->wanted - 1] * bytes;
  count = s->loops->below(positions, keys, count, bound, s->wanted);
  for (int i = 0; i < count; i++) copy_element(chosen + i * bytes, keys + positions[i] * bytes, bytes);
  const U32 *places = sort_keys(s, chosen, count, &spares);
  for (int i = 0; i < s->wanted; i++) out[i] = positions[places[i]] + 1;
}

static bool run_sort(const Step *step, Thread *thread) {
  const SortPlan *s = step->plan;
  for (size_t line = 0; line < (size_t)s->lines; line++)
    sort_line(s, thread->frame, &AT(char, step->in[0] + line * s->length * s->bytes),
              &AT(U32, step->out) + line * s->wanted);
  return true;
}

Location plan_sorted(StepPlanner *p, const Node *node) {
  Location keys = lent_value_of(p, node->operands[SORTED_KEYS]);
  int last = keys.shape.rank - 1, axis = (uint8_t)node->at.axis;
  int8_t order[MAX_RANK], inverse[MAX_RANK]; // which bring the axis to the end, and back
  move_axis_last(last + 1, axis, order, inverse);
  keys = dense_value(p, permute_value(&keys, order));
  Shape shape = keys.shape, line = {1, {shape.sides[last] + 1}}; // never a slot, which would have no padding
  shape.sides[last] = node->type.shape.sides[axis];
  SortPlan *s = NEW(p->arena, SortPlan, 1);
  *s = (SortPlan){&p->program->loops->keys[keys.dtype == DTYPE_U64], shape_size(&shape) / shape.sides[last],
                  keys.shape.sides[last], shape.sides[last], .bytes = dtype_bytes(keys.dtype)};
  for (int i = 0; i < COUNT_OF(s->keys); i++) {
    s->keys[i] = new_value(p, keys.dtype, &line).offset;
    s->places[i] = new_value(p, DTYPE_U32, &line).offset;
  }
  Location places = new_value(p, DTYPE_I32, &shape);
  add_step(p, (Step){run_sort, places.offset, {keys.offset}, s}, s->lines * (4 * s->length + 64 * (int64_t)s->wanted));
  return dense_value(p, permute_value(&places, inverse));
}

// ---- What only a GPU needs

static bool has_network(const Region *region) {
  EACH_NODE (node, region) {
    if (node->op == OP_SORTED && node->operand_count > SORTED_PLACES) return true;
    for (int i = 0; i < 2 && node->regions[i]; i++)
      if (has_network(node->regions[i])) return true;
  }
  return false;
}

static void drop_network(Node *node, void *context) {
  (void)context;
  if (node->op == OP_SORTED) node->operand_count = SORTED_PLACES;
}

const Kernel *without_networks(Arena *arena, const Kernel *kernel) {
  if (!has_network(kernel->body)) return kernel;
  Kernel *copy = ir_copy_kernel(arena, kernel);
  ir_walk(copy->body, drop_network, NULL);
  opt_dce(copy);
  return copy;
}
