// Elementwise loops that follow one another over tiles of one size are the links of a chain. A chain is one step, which
// takes all its links through one piece of the tile after another. So what only the next links need stays in the first
// cache whatever the tile's size, and the reading and writing of arrays overlap with the arithmetic.
//
// A chain stays open while nodes that have nothing to do with it are planned, and their steps come before it.
#pragma once

#include "cpu/loans.h"

// A tile as rows, along which it is either dense or one strip for each.
typedef struct LoopOperand {
  size_t offset, step; // from one strip to the next; 0 if it repeats along a row
  ptrdiff_t pitch;
  Storage *buffer;    // may be NULL
  const Source *lent; // NULL if it has no loan
} LoopOperand;

typedef struct Link {
  const ElementEntry *entry;
  int rows, columns, count;
  LoopOperand operands[3], out;
} Link;

// Where some links read or write. Scratch memory holds one piece, and the others hold the whole tile.
typedef struct Port {
  LoopOperand place;
  int writer, last_reader; // links; there is no writer, -1, for what comes from before the chain
  int readings;
  bool scratch;
  bool unused; // its value passes in registers
} Port;

// One for each link, until the chain is closed. Then those go that have neither a loop nor a formula, since a later one
// does their work.
typedef struct Call {
  const ElementEntry *entry; // NULL once it is joined with another
  ElementLoop *loop;
  const Formula *formula;
  uint8_t out, in[3]; // ports
  int first;          // the first link of those that are joined with it
  int hints;          // for each strip
  bool flat;          // its rows follow one another in every port
} Call;

typedef struct Chain {
  int rows, columns, piece;
  int passed; // the elements of the links that have gone before it
  VECTOR(Port) ports;
  VECTOR(Call) calls;
  VECTOR(Storage *) buffers;
  const struct TileAccess *store; // of the last link's result, or NULL
  bool keeps;                     // some other result, for later steps
} Chain;

// Before anything is planned for a loop on these operands, which have one shape. Gives the columns that it must take
// them in to join the open chain, or 0.
int chain_columns(const StepPlanner *p, const Location *operands, int count);
// Closes the chain if it uses the value's buffer.
void close_chain_on(StepPlanner *p, const Location *value);
void close_chain(StepPlanner *p);
// For a link that has no loan.
Step step_of_link(StepPlanner *p, const Link *link);
// Unless it `joins`, the link starts a new chain or is a step by itself.
void add_link(StepPlanner *p, const Link *link, bool joins);
// Whether the value is the open chain's last result, and nothing needs it after the present position.
bool ends_chain(const StepPlanner *p, const Location *value);
// Closes the chain, which then also does this store of that result.
void store_chain(StepPlanner *p, const struct TileAccess *store);

// formula.c
void join_into_formulas(StepPlanner *p, Chain *c);
