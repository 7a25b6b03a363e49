// Indexing by a key that is known only at run time, and may differ for each element.
#pragma once

#include "front/eval.h"

// table[key], as a choice among the items under numbers. False if the key is to be demanded at compile time instead.
bool lookup_item(Eval *e, Table *table, Value key, Value *result);

// view[index], for a tile and a view of several axes: a row for each element. It is a table whose metamethods gather or
// scatter once every axis has its index.
Value row_new(Eval *e, Node *view, Value index);
bool is_row(Eval *e, Value value);
_Noreturn void row_refuse(Eval *e);
