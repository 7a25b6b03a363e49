// Memory is shared out when a temporary ends, not when it is made: only then is it known that the script will not read
// or fill it between launches. Its work has not run, so that can be pointed at the memory of an earlier temporary, if
// the last use of that comes before this one's first. Its own memory then goes back to the device.
#include "runtime/temporaries.h"

#include "lower/facts.h"

enum { SPARES_SEARCHED = 256 };

// One use of a buffer by the graph's work.
typedef struct Mention {
  struct Mention *earlier, *next_spare;
  Use *use;
  Strided *view;
  int place, first_place;
  int count; // with the earlier ones
} Mention;

static bool is_marked(const Temporaries *temporaries, const Buffer *buffer) {
  return buffer->temporary_mark && buffer->temporary_mark == temporaries->mark;
}

void temporaries_note_made(Temporaries *temporaries, Buffer *buffer) {
  if (!temporaries->mark) temporaries->mark = buffer->serial;
  if (buffer->data && !buffer->pinner) buffer->temporary_mark = temporaries->mark;
}

void temporaries_note_use(Temporaries *temporaries, Arena *arena, int place, Use *use, Strided *view) {
  Buffer *buffer = use->buffer;
  if (!is_marked(temporaries, buffer)) return;
  Mention *earlier = buffer->mentions, *mention = NEW(arena, Mention, 1);
  *mention = (Mention){.earlier = earlier, .use = use, .view = view, .place = place, .first_place = place, .count = 1};
  if (earlier) mention->first_place = earlier->first_place, mention->count += earlier->count;
  buffer->mentions = mention;
}

// What is read before any work has written it was filled by the host.
static bool is_written_first(const Mention *mention) {
  for (; mention; mention = mention->earlier)
    if (mention->place == mention->first_place && mention->use->writes && mention->use->bytes) return true;
  return false;
}

// On a GPU the move must not change a launch's facts.
static bool can_move(const Buffer *buffer, const Mention *spare) {
  const Buffer *to = spare->use->buffer;
  return spare->place < buffer->mentions->first_place && to->device == buffer->device && to->bytes >= buffer->bytes &&
         to->bytes / 2 <= buffer->bytes &&
         (to->device->is_host || ((uintptr_t)to->data - (uintptr_t)buffer->data) % TEXTURE_ALIGNMENT == 0);
}

static void move(Buffer *buffer, Buffer *to) {
  for (const Mention *mention = buffer->mentions; mention; mention = mention->earlier) {
    Use *use = mention->use;
    use->buffer = buffer_hold(to);
    buffer->holders--;
    if (!use->bytes) continue;
    use->first = to->data + (use->first - buffer->data);
    if (mention->view) mention->view->data = to->data + (mention->view->data - buffer->data);
  }
}

void temporaries_note_drop(Temporaries *temporaries, Buffer *buffer) {
  Mention *last = buffer->mentions;
  if (!is_marked(temporaries, buffer) || !last || buffer->holders != last->count) return;
  buffer_stays_put(buffer);
  if (!is_written_first(last)) return;
  Mention **link = &temporaries->spares;
  for (int i = 0; *link && i < SPARES_SEARCHED; i++, link = &(*link)->next_spare) {
    if (!can_move(buffer, *link)) continue;
    move(buffer, (*link)->use->buffer);
    *link = (*link)->next_spare;
    break;
  }
  last->next_spare = temporaries->spares;
  temporaries->spares = last;
}
