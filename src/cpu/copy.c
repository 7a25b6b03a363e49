// Moves a box of elements between two strided places that do not overlap, a plane at a time.
#include <stdlib.h>

#include "cpu/program.h"

enum { SMALL_PLANE = 32, SMALL_PLANE_OF_ROWS = 256, LONG_GROUP = 64 }; // elements

static void copy_axes(const Thread *thread, char *to, const char *from, const CopyAxis *axes, int count, int bytes) {
  if (count == 2) {
    thread->loops->copy(to, from, &axes[0], &axes[1], bytes, thread->streams);
    return;
  }
  for (int64_t i = 0; i < axes->side; i++)
    copy_axes(thread, to + i * axes->to, from + i * axes->from, axes + 1, count - 1, bytes);
}

// ---- Transpositions of short axes, which fill vectors only together

enum { ROWS, COLUMNS };

typedef struct Groups {
  Listed lists[2];
  CopyAxis others[MAX_RANK];
  int count, bytes;
} Groups;

// Moves one of the other axes into the group, if one continues it.
static bool extend(Groups *groups, int which) {
  Listed *list = &groups->lists[which];
  for (CopyAxis *axis = groups->others; axis < groups->others + groups->count && list->count < LONG_GROUP; axis++) {
    int64_t along = which == ROWS ? axis->from : axis->to, step = which == ROWS ? axis->to : axis->from;
    if (along != (int64_t)list->count * groups->bytes || list->count * axis->side > MOST_LISTED) continue;
    for (int i = list->count; i < list->count * axis->side; i++)
      list->offsets[i] = list->offsets[i - list->count] + step;
    list->count *= (int)axis->side;
    memmove(axis, axis + 1, (size_t)(groups->others + --groups->count - axis) * sizeof *axis);
    return true;
  }
  return false;
}

static void transpose_groups(const Thread *thread, char *to, const char *from, const Groups *groups, int done) {
  if (done == groups->count) {
    thread->loops->transpose(to, from, &groups->lists[ROWS], &groups->lists[COLUMNS], groups->bytes);
    return;
  }
  const CopyAxis *axis = &groups->others[done];
  for (int64_t i = 0; i < axis->side; i++)
    transpose_groups(thread, to + i * axis->to, from + i * axis->from, groups, done + 1);
}

static __attribute__((noinline)) bool copy_by_groups(const Thread *thread, char *to, const char *from,
                                                     const CopyAxis *axes, int count, int bytes) {
  Groups groups;
  groups.count = count, groups.bytes = bytes;
  memcpy(groups.others, axes, (size_t)count * sizeof *axes);
  Listed *rows = &groups.lists[ROWS], *columns = &groups.lists[COLUMNS];
  rows->count = columns->count = 1;
  rows->offsets[0] = columns->offsets[0] = 0;
  for (bool grew = true; grew;) {
    int shorter = columns->count <= rows->count ? COLUMNS : ROWS;
    grew = extend(&groups, shorter) || extend(&groups, !shorter);
  }
  if (groups.count >= count - 2 || rows->count < 4 || columns->count < 4) return false;
  transpose_groups(thread, to, from, &groups, 0);
  return true;
}

// ---- Boxes

// The plane's other axis is the one that the source runs along, if its columns do not; and a long one if it is small.
static void choose_rows(CopyAxis *axes, int count, int bytes) {
  CopyAxis *rows = &axes[count - 2], *columns = &axes[count - 1], *best = rows;
  for (CopyAxis *axis = axes; axis < rows && columns->from && columns->from != bytes; axis++)
    if (axis->from == bytes) best = axis;
  for (CopyAxis *axis = rows;
       axis >= axes && best->side * columns->side < (columns->from == bytes ? SMALL_PLANE_OF_ROWS : SMALL_PLANE);
       axis--)
    if (axis->side > best->side) best = axis;
  CopyAxis chosen = *best;
  *best = *rows;
  *rows = chosen;
}

// The axes are in the order of the target's memory, and there is room for two more before them.
static void copy_ordered(const Thread *thread, char *to, const char *from, CopyAxis *axes, int count, int bytes) {
  if (count > 2 && axes[count - 1].from != bytes && copy_by_groups(thread, to, from, axes, count, bytes)) return;
  if (count > 2) choose_rows(axes, count, bytes);
  for (; count < 2; count++) *--axes = (CopyAxis){1, bytes, bytes};
  copy_axes(thread, to, from, axes, count, bytes);
}

// Whether the target is one stretch, in which short rows repeat along the first axis.
static bool repeats_short_rows(const CopyAxis *axes, int count, int bytes) {
  if (count < 2 || axes->from || axes[count - 1].side * bytes >= CACHE_LINE) return false;
  int64_t length = bytes;
  for (int i = count - 1; i >= 0; length *= axes[i--].side)
    if (axes[i].to != length) return false;
  return true;
}

void copy_box(const Thread *thread, char *to, const char *from, const Copy *box) {
  // In the order of the target's memory. Two axes of side 1 come first, so that there is a plane.
  CopyAxis all[2 + MAX_RANK], *axes = all + 2;
  int count = 0;
  for (int i = 0; i < box->rank; i++) {
    if (box->sides[i] == 1) continue;
    int place = count++;
    for (; place && llabs(axes[place - 1].to) < llabs(box->to[i]); place--) axes[place] = axes[place - 1];
    axes[place] = (CopyAxis){box->sides[i], box->to[i], box->from[i]};
  }
  // Axes that continue one another on both sides become one.
  int kept = 0;
  for (const CopyAxis *axis = axes; axis < axes + count; axis++) {
    CopyAxis *last = &axes[kept - 1];
    if (kept && last->to == axis->side * axis->to && last->from == axis->side * axis->from)
      *last = (CopyAxis){last->side * axis->side, axis->to, axis->from};
    else
      axes[kept++] = *axis;
  }
  if (!repeats_short_rows(axes, kept, box->bytes)) {
    copy_ordered(thread, to, from, axes, kept, box->bytes);
    return;
  }
  int64_t done = axes->to, length = axes->side * done;
  copy_ordered(thread, to, from, axes + 1, kept - 1, box->bytes);
  for (; done < length; done *= 2) memcpy(to + done, to, (size_t)(2 * done < length ? done : length - done));
}
