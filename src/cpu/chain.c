#include "cpu/chain.h"

#include "cpu/access.h"
#include "cpu/elements.h"

enum { MOST_LINKS = MOST_ACTIONS / 4, MOST_PORTS = 4 * MOST_LINKS };
enum { LEAST_PIECE = 128, MOST_PIECE = 2048, SCRATCH_BYTES = MOST_LINKS * LEAST_PIECE * sizeof(Scalar) };
enum { CACHED_BYTES = 32 << 10 };

// ---- Running

static bool is_flat(size_t step, ptrdiff_t pitch, int columns) {
  return (size_t)pitch == step / STRIP * (size_t)columns;
}

// Has a loop ask for the next stretch of what the thread foresees.
static void give_hints(Thread *thread, Span *span, int hints) {
  Foreseen *box = &thread->foreseen[thread->first_foreseen % FORESEEN];
  Foresight *next = &box->rest;
  int pace = thread->launch->program->pace, bytes = LESSER(next->bytes - next->done, hints * pace);
  span->hint = next->first + next->done;
  span->hint_step = (unsigned)(bytes == hints * pace ? pace : (bytes + hints - 1) / hints);
  if ((next->done += bytes) < next->bytes) return;
  next->done = 0, next->first += next->pitch;
  if (--next->rows) return;
  box->plane.first += box->pitch;
  *next = box->plane;
  thread->first_foreseen += !--box->planes;
}

static void run_calls(const Chain *c, Thread *thread, const Strips *ports, int rows, int columns) {
  for (const Call *call = c->calls.items; call < c->calls.items + c->calls.count; call++) {
    Span span = {call->flat ? 1 : rows, call->flat ? rows * columns : columns, 0, 0};
    if (thread->first_foreseen != thread->end_foreseen)
      give_hints(thread, &span, (rows * columns + STRIP - 1) / STRIP * call->hints);
    if (call->formula)
      thread->loops->run_formula(call->formula, ports, &span);
    else
      call->loop(&ports[call->out], &ports[call->in[0]], &ports[call->in[1]], &ports[call->in[2]], &span);
  }
}

// Of the first so many rows, from column `first` to `end`.
static void run_pieces(const Chain *c, Thread *thread, Strips *ports, int rows, int first, int end) {
  if (first >= end) return;
  int width = LESSER(end - first, c->piece), height = c->piece / width, count = 0;
  struct Moving {
    Strips *port;
    char *origin;
  } moving[MOST_PORTS];
  for (int i = 0; i < c->ports.count; i++)
    if (c->ports.items[i].scratch)
      ports[i].pitch = (ptrdiff_t)(ports[i].step / STRIP) * width;
    else if (ports[i].step || ports[i].pitch)
      moving[count++] = (struct Moving){&ports[i], ports[i].at};
  for (int row = 0; row < rows; row += height)
    for (int column = first; column < end; column += width) {
      for (const struct Moving *m = moving; m < moving + count; m++)
        m->port->at = m->origin + row * m->port->pitch + column * (m->port->step / STRIP);
      run_calls(c, thread, ports, LESSER(height, rows - row), LESSER(width, end - column));
    }
  for (const struct Moving *m = moving; m < moving + count; m++) m->port->at = m->origin;
}

// Whether the chain can compute only what the store keeps, and straight into its array.
static bool find_target(const Chain *c, Thread *thread, RowsPart *target) {
  if (!c->store || !store_rows(c->store, thread, c->columns, target) || target->columns < STRIP) return false;
  return !c->keeps || (target->count == c->rows && target->columns == c->columns && c->columns % STRIP == 0);
}

// How many columns of the part's rows can be read in the operand's array, while the chain writes a target of `bytes`,
// if that is not 0.
static int find_lent(const LoopOperand *place, const Thread *thread, int columns, const RowsPart *part, int bytes,
                     Rows *rows) {
  const Source *source = place->lent;
  RowsPart in;
  if (!source_part_rows(source, thread, columns, &in)) return 0;
  if (!place->pitch) in.count = part->count, in.rows.pitch = 0;
  *rows = in.rows;
  if (in.count < part->count) return 0;
  int whole_strips = LESSER(in.columns, part->columns) / STRIP * STRIP;
  if (!bytes) return whole_strips;
  if (in.columns < part->columns) return 0;
  if (in.rows.first == part->rows.first && in.rows.pitch == part->rows.pitch && source->bytes == bytes)
    return whole_strips == part->columns ? whole_strips : 0;
  return reaches_meet(reach_of_rows(part->rows, part, bytes), reach_of_rows(in.rows, part, source->bytes))
             ? 0
             : part->columns;
}

// Brings the columns from `first` on into the operand's buffer, with their padding, and has the port read there.
static void settle_margin(const Chain *c, const LoopOperand *place, const Thread *thread, Strips *port, int first) {
  const Source *source = place->lent;
  RowsPart in;
  int bytes = source->bytes, rows = place->pitch ? c->rows : 1;
  char *tile = thread->frame + place->offset;
  if (source_part_rows(source, thread, c->columns, &in)) {
    if (in.columns == c->columns && c->columns % STRIP == 0) return;
    if (in.columns < c->columns)
      thread->loops->copy(tile + first * bytes, (const char *)&AT(Lent, source->loan->slot).pad,
                          &(CopyAxis){rows, place->pitch, 0}, &(CopyAxis){c->columns - first, bytes, 0}, bytes, false);
    if (in.columns > first)
      thread->loops->copy(tile + first * bytes, port->at + first * bytes, &(CopyAxis){rows, place->pitch, port->pitch},
                          &(CopyAxis){in.columns - first, bytes, bytes}, bytes, false);
  }
  port->at = tile, port->pitch = place->pitch;
}

static bool run_chain(const Step *step, Thread *thread) {
  const Chain *c = step->plan;
  RowsPart part;
  bool direct = find_target(c, thread, &part), flat = true;
  if (!direct) part.count = c->rows, part.columns = c->columns;
  int inside = part.columns; // that all loans have in their arrays
  Strips ports[MOST_PORTS];
  for (int i = 0; i < c->ports.count; i++) {
    const LoopOperand *place = &c->ports.items[i].place;
    Rows rows = {thread->frame + place->offset, place->pitch}, lent = rows;
    if (direct && i == c->calls.items[c->calls.count - 1].out) rows = part.rows;
    int columns = place->lent ? find_lent(place, thread, c->columns, &part, direct ? c->store->bytes : 0, &lent) : 0;
    if (columns == part.columns || columns >= LEAST_PIECE)
      rows = lent, inside = LESSER(inside, columns);
    else if (place->lent)
      settle(place->lent->loan, thread);
    ports[i].at = rows.first, ports[i].step = place->step, ports[i].pitch = rows.pitch;
    flat &= c->ports.items[i].scratch || is_flat(place->step, rows.pitch, part.columns);
  }
  if (inside < part.columns) {
    run_pieces(c, thread, ports, part.count, 0, inside);
    for (int i = 0; i < c->ports.count; i++)
      if (c->ports.items[i].place.lent) settle_margin(c, &c->ports.items[i].place, thread, &ports[i], inside);
    run_pieces(c, thread, ports, part.count, inside, part.columns);
  } else {
    int rows = flat ? 1 : part.count, columns = flat ? part.count * part.columns : part.columns;
    // In an array, a row's last strip overlaps the one before.
    int rest = direct ? columns % STRIP : 0;
    run_pieces(c, thread, ports, rows, 0, columns - rest);
    if (rest) run_pieces(c, thread, ports, rows, columns - STRIP, columns);
  }
  if (c->store && !direct) store_box(c->store, thread);
  return true;
}

// A small tile that is in the frame.
static bool run_link(const Step *step, Thread *thread) {
  const Link *link = step->plan;
  Strips ports[4];
  for (int i = 0; i < 4; i++) {
    const LoopOperand *place = i < 3 ? &link->operands[i] : &link->out;
    ports[i].at = thread->frame + place->offset, ports[i].step = place->step, ports[i].pitch = place->pitch;
  }
  link->entry->loop(&ports[3], &ports[0], &ports[1], &ports[2], &(Span){link->rows, link->columns, 0, 0});
  return true;
}

// ---- Closing

// A result needs its buffer only if a later step reads it there.
static void choose_scratch(const StepPlanner *p, Chain *c) {
  int last = c->calls.count - 1;
  for (int i = 0; i < c->ports.count; i++) {
    Port *port = &c->ports.items[i];
    const Storage *buffer = port->place.buffer;
    if (port->writer < 0 || port->writer == last) continue;
    port->scratch = buffer->port != i + 1 || buffer->end < p->now;
    c->keeps |= !port->scratch;
  }
}

static bool is_of_f32(const Call *call) { return call->entry && call->entry->from == DTYPE_F32; }

// Has a call do the work of the one that gives its operand, if there is a loop for the two. That spares a store and a
// load.
static bool pair_up(const Loops *loops, Chain *c, int index, int operand) {
  Call *second = &c->calls.items[index];
  Port *between = &c->ports.items[second->in[operand]];
  // A result that is kept may overwrite what the first call reads.
  if (!between->scratch || between->readings > 1 || (c->keeps && between->writer < index - 1)) return false;
  Call *first = &c->calls.items[between->writer];
  if (!is_of_f32(first) || !is_of_f32(second)) return false;
  Op earlier = first->entry->op, later = second->entry->op;
  bool swapped = operand == 1 && later == OP_SUB;
  const PairEntry *pair = loops->pairs;
  while (pair->loop && (pair->first != earlier || pair->second != later || pair->swapped != swapped)) pair++;
  if (!pair->loop) return false;
  *second = (Call){NULL,  pair->loop, NULL, second->out, {first->in[0], first->in[1], second->in[!operand]},
                   index, .hints = 1};
  for (int i = 0; i < 2; i++) {
    Port *port = &c->ports.items[first->in[i]];
    port->last_reader = GREATER(port->last_reader, index);
  }
  first->entry = NULL, first->loop = NULL, between->unused = true;
  return true;
}

// Elements of another size lie elsewhere in a piece, so they may not be written by a call that still reads the old.
static bool can_follow(const Chain *c, const Port *port, const Port *holder) {
  return holder->place.step == port->place.step ? holder->last_reader <= port->writer
                                                : holder->last_reader < c->calls.items[port->writer].first;
}

// Gives each scratch port a place that is free from its writer to its last reader, and sizes the pieces.
static void place_scratch(StepPlanner *p, Chain *c) {
  const Port *holders[MOST_LINKS];
  int places = 0, others = 0;
  size_t widest = 1;
  for (Port *port = c->ports.items; port < c->ports.items + c->ports.count; port++) {
    widest = GREATER(widest, port->place.step / STRIP);
    others += !port->scratch && port->place.step;
    if (!port->scratch || port->unused) continue;
    int place = 0;
    while (place < places && !can_follow(c, port, holders[place])) place++;
    holders[place] = port, places = GREATER(places, place + 1);
    port->place.offset = (size_t)place;
  }
  for (c->piece = MOST_PIECE; c->piece > LEAST_PIECE && (size_t)((places + others) * c->piece) * widest > CACHED_BYTES;)
    c->piece /= 2;
  if (!places) c->piece = 2 * MOST_PIECE;
  if (places && !p->scratch) p->scratch = new_slot(p, SCRATCH_BYTES);
  for (Port *port = c->ports.items; port < c->ports.items + c->ports.count; port++)
    if (port->scratch && !port->unused)
      port->place.offset = p->scratch + port->place.offset * (size_t)c->piece * widest;
}

// Each port costs time in every tile. What still names one that is dropped does not use it, and names the first.
static void drop_unused_ports(Chain *c) {
  uint8_t places[MOST_PORTS];
  int count = 0;
  for (int i = 0; i < c->ports.count; i++) {
    places[i] = c->ports.items[i].unused ? 0 : (uint8_t)count;
    if (!c->ports.items[i].unused) c->ports.items[count++] = c->ports.items[i];
  }
  c->ports.count = count;
  for (Call *call = c->calls.items; call < c->calls.items + c->calls.count; call++) {
    call->out = places[call->out];
    for (int i = 0; i < 3; i++) call->in[i] = places[call->in[i]];
    for (int i = 0; call->formula && i < call->formula->count; i++)
      call->formula->actions[i].port = places[call->formula->actions[i].port];
  }
}

static bool has_flat_rows(const Port *port) { return port->scratch || (!port->place.step && !port->place.pitch); }

void close_chain(StepPlanner *p) {
  Chain *c = p->chain;
  if (!c) return;
  p->chain = NULL;
  choose_scratch(p, c);
  join_into_formulas(p, c);
  for (int i = 0; i < c->calls.count; i++)
    if (!pair_up(p->program->loops, c, i, 0)) pair_up(p->program->loops, c, i, 1);
  place_scratch(p, c);
  int count = 0;
  for (int i = 0; i < c->calls.count; i++)
    if (c->calls.items[i].loop || c->calls.items[i].formula) c->calls.items[count++] = c->calls.items[i];
  c->calls.count = count;
  drop_unused_ports(c);
  int64_t hints = 0, size = (int64_t)c->rows * c->columns;
  for (Call *call = c->calls.items; call < c->calls.items + c->calls.count; call++) {
    call->flat = has_flat_rows(&c->ports.items[call->out]);
    for (int i = 0; i < 3; i++) call->flat &= has_flat_rows(&c->ports.items[call->in[i]]);
    for (int i = 0; call->formula && i < call->formula->count; i++)
      call->flat &= has_flat_rows(&c->ports.items[call->formula->actions[i].port]);
    hints += call->hints;
  }
  for (int i = 0; i < c->buffers.count; i++) c->buffers.items[i]->chained = false, c->buffers.items[i]->port = 0;
  p->hints += hints * size / STRIP;
  add_step(p, (Step){run_chain, .plan = c}, hints * size);
  p->tail = 0;
}

void close_chain_on(StepPlanner *p, const Location *value) {
  if (value->buffer && value->buffer->chained) close_chain(p);
}

bool ends_chain(const StepPlanner *p, const Location *value) {
  const Chain *c = p->chain;
  if (!c || !is_spent(p, value) || value->buffer->port != c->ports.count) return false;
  // It may have been reshaped since, and the chain's rows must still be its last axes.
  int columns = 1;
  for (int axis = value->shape.rank; axis-- > 0 && columns < c->columns;) columns *= value->shape.sides[axis];
  return columns == c->columns && shape_size(&value->shape) == c->rows * c->columns;
}

void store_chain(StepPlanner *p, const TileAccess *store) {
  p->chain->store = store;
  close_chain(p);
}

// ---- Adding links

int chain_columns(const StepPlanner *p, const Location *operands, int count) {
  const Chain *c = p->chain;
  if (!c || c->calls.count == MOST_LINKS || shape_size(&operands->shape) != c->rows * c->columns) return 0;
  for (const Location *operand = operands; operand < operands + count; operand++)
    if (operand->buffer && operand->buffer->port && !is_dense(operand)) return 0;
  return c->columns;
}

static uint8_t add_port(StepPlanner *p, const LoopOperand *place, int writer) {
  Chain *c = p->chain;
  if (place->buffer && !place->buffer->chained) {
    place->buffer->chained = true;
    PUSH(p->arena, c->buffers, place->buffer);
  }
  PUSH(p->arena, c->ports, (Port){*place, writer, .last_reader = writer});
  return (uint8_t)(c->ports.count - 1);
}

static uint8_t find_port(StepPlanner *p, const LoopOperand *place) {
  if (place->buffer && place->buffer->port) return (uint8_t)(place->buffer->port - 1);
  for (int i = 0; i < p->chain->ports.count; i++) {
    const LoopOperand *known = &p->chain->ports.items[i].place;
    if (known->offset == place->offset && known->step == place->step && known->pitch == place->pitch &&
        !known->lent == !place->lent)
      return (uint8_t)i;
  }
  return add_port(p, place, -1);
}

static void add_call(StepPlanner *p, const Link *link) {
  Chain *c = p->chain;
  Call call = {link->entry, link->entry->loop, .first = c->calls.count, .hints = link->entry->slow ? SLOW_HINTS : 1};
  for (int i = 0; i < 3; i++) {
    call.in[i] = i < link->count ? find_port(p, &link->operands[i]) : call.in[0];
    c->ports.items[call.in[i]].last_reader = c->calls.count;
    c->ports.items[call.in[i]].readings += i < link->count;
  }
  call.out = add_port(p, &link->out, c->calls.count);
  link->out.buffer->port = call.out + 1;
  PUSH(p->arena, c->calls, call);
}

Step step_of_link(StepPlanner *p, const Link *link) {
  return (Step){run_link, .plan = arena_copy(p->arena, link, sizeof *link)};
}

static bool has_loan(const Link *link) {
  return link->operands[0].lent || link->operands[1].lent || link->operands[2].lent;
}

void add_link(StepPlanner *p, const Link *link, bool joins) {
  int size = link->rows * link->columns;
  Chain *waiting = NULL;
  if (!joins && size <= STRIP && !has_loan(link)) {
    add_step(p, step_of_link(p, link), size);
    p->tail = 0;
    return;
  }
  if (!joins) {
    // Smaller links go before the open chain, one by one, until that has cost more than closing it would.
    if (p->chain && (p->chain->passed += size) < p->chain->rows * p->chain->columns)
      waiting = p->chain;
    else
      close_chain(p);
    p->chain = NEW(p->arena, Chain, 1);
    p->chain->rows = link->rows, p->chain->columns = link->columns;
  }
  add_call(p, link);
  p->tail = 0;
  if (waiting || !p->links) close_chain(p);
  if (waiting) p->chain = waiting;
}
