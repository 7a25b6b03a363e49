#include "front/complex.h"

#include <string.h>

#include "front/host.h"
#include "front/table.h"

const char *complex_kind(Eval *e, Value value) {
  if (value.kind != VALUE_TABLE || (value.table->host && !value.table->host->is_complex)) return NULL;
  Value metatable = table_peek_metatable(e, e->heap, value.table);
  if (metatable.kind != VALUE_TABLE || !metatable.table->host || !metatable.table->host->fixed) return NULL;
  Value kind = table_field(e, metatable.table, COMPLEX_FIELD);
  return kind.kind == VALUE_STRING ? kind.string->bytes : NULL;
}

static bool is_or_names_complex(Eval *e, Value value) {
  DType dtype;
  if (value.kind != VALUE_STRING) return complex_kind(e, value);
  return *value.string->bytes == 'c' && dtype_parse(value.string->bytes, &dtype);
}

// Lists of tiles and tables of options count too.
static bool holds_complex(Eval *e, Value value) {
  if (is_or_names_complex(e, value)) return true;
  for (int i = 0; value.kind == VALUE_TABLE && !value.table->host && i < value.table->fields.count; i++)
    if (is_or_names_complex(e, heap_get(e->heap, value.table->fields.items[i]->slot))) return true;
  return false;
}

Value complex_operation(Eval *e, const char *name, Values arguments) {
  int i = 0;
  while (i < arguments.count && !holds_complex(e, arguments.items[i])) i++;
  if (i == arguments.count) return NIL;
  Value function = host_library_field(e, "gpu.tile.complex", name);
  // The hidden intrinsics, such as `kind` and `fail`, see to their own arguments.
  if (function.kind == VALUE_NIL && host_operation(e, name, false).kind != VALUE_NIL)
    FAIL(e, "%s does not take complex numbers; use z:real(), z:imag() or z:abs()", name);
  return function;
}

const Where *complex_caller(const Where *where) {
  while (where->library && where->caller && strstr(where->chunk, "/tile/complex/")) where = where->caller;
  return where;
}
