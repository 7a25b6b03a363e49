// Control flow: the paths through a function, and how values pass from one region to the next.
#pragma once

#include "front/table.h"

// A path that waits to go on at `pc`. The predicates of a set of edges exclude one another, and one of them holds.
typedef struct Edge {
  int64_t position; // the order in which edges go on
  int pc;
  Node *predicate;
  const Where *where; // of the branch that made it
  Values registers;   // the results, at RETURNED
  Heap *heap;
} Edge;
typedef VECTOR(Edge *) Edges; // in order of position, no two at the same

// A jump back waits just past the end of its loop, inner loops first.
enum { POSITIONS_PER_PC = 1 << 22 };
#define RETURNED INT64_MAX
static inline int64_t position_of(int pc) { return (int64_t)pc * POSITIONS_PER_PC; }
static inline int64_t position_again(const Loop *loop) { return position_of(loop->end + 1) - 1 - loop->depth; }

// ---- execute.c

// Runs an edge up to its next branch, return or loop, or to `limit`.
Edges execute(Eval *e, Edge *edge, int64_t limit);

// ---- flow.c

Edge *edge_copy(Eval *e, Edge *edge);
void edge_aim(Edge *edge, int pc);
bool edge_needs(Eval *e, const Edge *edge, int reg);
// The value of a register, seen through its cell if it has one.
Value edge_register(const Edge *edge, int reg);
// Merges it with the edge at the same position, if there is one.
void edges_add(Eval *e, Edges *edges, Edge *edge);
Edge *edges_take_first(Edges *edges);
// Evaluates until every edge has reached `limit`.
Edges walk(Eval *e, Edges edges, int64_t limit);
// The current mask, narrowed to the elements where `condition` holds.
Node *mask_with(Eval *e, Node *condition);
// Whether two nodes can be one variable's values on different paths, and in what type.
bool meeting_type(Eval *e, Node *a, Node *b, Type *type);
// Converts the tiles among these nodes to the dtype that they all meet in, and returns the list. Lua's numbers stay.
Values in_common_dtype(Eval *e, Values nodes);

// A node that must leave its region, or a pair that meets as one value. An absent side is NULL.
typedef struct Crossing {
  Node *sides[2];
  Type type;
  Node *result;
} Crossing;

// Brings values out of the two arms of a branch or the body of a loop. Once each crossing has been given a result,
// handover_finish writes the values to the places that asked for them.
typedef struct Handover {
  Region *regions[2];      // NULL where nothing needs to leave one
  Node *condition;         // what chooses between the sides, or the elements still in a loop; else NULL
  const Heap *heap_before; // holds nothing that was made in the regions
  VECTOR(Crossing *) crossings;
  VECTOR(struct Delivery) deliveries;
  Map seen;
} Handover;

// For an edge that comes from one side alone.
void handover_edge(Eval *e, Handover *h, Edge *edge, int side);
void handover_finish(Eval *e, Handover *h);
Node *zero_of(Builder *b, const Type *type);
