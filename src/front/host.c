// Turns the host's values into the evaluator's, leaving a guard for each read: see guard.h.
#include <lauxlib.h>
#include <stdio.h>
#include <string.h>

#include "front/builtin.h"
#include "front/complex.h"
#include "front/host.h"
#include "front/mistakes.h"
#include "front/table.h"

// How a value was reached.
typedef struct Origin {
  Source source;
  bool fixed, argument;
  Guard *guard; // the read, still to be given its check; NULL if it is fixed, or is an argument or the kernel itself
  int slot;
} Origin;

static lua_State *state_of(const Eval *e) { return e->compile->L; }
static Arena *kernel_arena(const Eval *e) { return e->b.kernel->arena; }
static void push_host(Eval *e, const Host *host) { lua_rawgeti(state_of(e), ANCHORS, host->anchor); }

// Valid until the next one is added.
static Guard *add_guard(Eval *e, Guard guard) {
  if (e->guards->reads.count == MAX_HOST_READS)
    FAIL(e, "a kernel can read at most %d values from the host's tables and variables; put them in an array",
         MAX_HOST_READS);
  PUSH(e->scratch, e->guards->reads, guard);
  return &e->guards->reads.items[e->guards->reads.count - 1];
}

static void set_check(const Origin *origin, Check check, int64_t expected) {
  if (!origin->guard) return;
  origin->guard->check = check;
  origin->guard->expected = expected;
}

static void add_pin(Eval *e, int index, int axis, int64_t bits) {
  PUSH(e->scratch, e->guards->pins, (Guard){READ_PIN, CHECK_NUMBER, index, .key.i = axis, .expected = bits});
}

// ---- Values that change

static int count_values(Eval *e, uint64_t path, uint64_t value) {
  PUSH(kernel_arena(e), e->compiled->sightings, (Sighting){path, value});
  return variants_count_values(&e->compile->front->variants, (Sighting){path, value});
}

// The variant is compiled for this one value. `axis` is that of an extent, else -1.
static void note_compile_time(Eval *e, const Source *source, int axis, uint64_t value) {
  if (source->quiet) return;
  Compile *compile = e->compile;
  int count = count_values(e, hash_pair(source->path, (uint64_t)axis), value);
  if (count <= compile->culprit_values) return;
  compile->culprit_values = count;
  if (axis < 0)
    snprintf(compile->culprit, sizeof compile->culprit, "'%s'", source->name);
  else
    snprintf(compile->culprit, sizeof compile->culprit, "'%s.shape[%d]'", source->name, axis + 1);
}

// ---- Adopting values

static Value known_number(Eval *e, Scalar number, bool is_integer) {
  return node_value(is_integer ? ir_integer(&e->b, number.i) : ir_float(&e->b, number.f));
}

static Value adopt_number(Eval *e, const Origin *origin, Scalar number, bool is_integer) {
  if (origin->fixed) return known_number(e, number, is_integer);
  const Source *source = &origin->source;
  bool known = marked(e, source->path) || e->numbers.count == MAX_NUMBERS ||
               (!origin->argument && count_values(e, source->path, (uint64_t)number.i) <= VALUES_BEFORE_RUN_TIME);
  if (known) note_compile_time(e, source, -1, (uint64_t)number.i);
  if (known && origin->guard) {
    set_check(origin, CHECK_NUMBER, number.i);
    return known_number(e, number, is_integer);
  }
  // An argument itself always takes a place among the numbers, since a launch collects it before it finds the variant.
  int index = e->numbers.count;
  PUSH(e->scratch, e->numbers, *source);
  PUSH(kernel_arena(e), e->b.kernel->numbers,
       (NumberParameter){is_integer ? DTYPE_I64 : DTYPE_F64, kept_name(e, source->name)});
  set_check(origin, TAKE_NUMBER, index);
  if (!known) return node_value(ir_leaf(&e->b, OP_NUMBER, index, 0));
  add_pin(e, index, -1, number.i);
  return known_number(e, number, is_integer);
}

static Value adopt_array(Eval *e, const Origin *origin, const Strided *array) {
  const Source *source = &origin->source;
  if (origin->fixed) FAIL(e, "the array '%s' is out of a kernel's reach; pass it as an argument", source->name);
  int index = e->arrays.count;
  if (index == MAX_ARRAYS)
    FAIL(e, "a kernel can use at most %d arrays, and '%s' is one more", MAX_ARRAYS, source->name);
  if (array->dtype == DTYPE_C128 && array->rank == MAX_RANK)
    FAIL(e, "a kernel cannot use a c128 array of more than %d axes", MAX_RANK - 1);
  bool is_complex = dtype_is_complex(array->dtype);
  Strided words = is_complex ? complex_words(array) : *array;
  Kernel *kernel = e->b.kernel;
  PUSH(e->scratch, e->arrays, *source);
  PUSH(kernel->arena, kernel->arrays,
       (ArrayParameter){words.dtype, words.rank, kept_name(e, source->name), .is_complex = is_complex});
  set_check(origin, TAKE_ARRAY, index);

  int64_t extents[MAX_RANK];
  for (int axis = 0; axis < array->rank; axis++) {
    extents[axis] = marked(e, hash_pair(source->path, (uint64_t)axis)) ? array->shape[axis] : -1;
    if (extents[axis] < 0) continue;
    add_pin(e, index, axis, extents[axis]);
    note_compile_time(e, source, axis, (uint64_t)extents[axis]);
  }
  if (words.rank > array->rank) extents[array->rank] = 2;
  // Any later path may find it among the reads already made, so it goes where all can see it.
  Builder top = {kernel, kernel->body, kernel->body->first, e->b.where};
  return node_value(ir_view(&top, index, extents));
}

static int add_to_dump(lua_State *L, const void *bytes, size_t length, void *dump) {
  (void)L;
  Text *text = dump;
  if (text->bytes && length) memcpy(text->bytes + text->length, bytes, length);
  text->length += length;
  return 0;
}

// Of the Lua function on top of the stack.
static Proto *find_proto(Eval *e, uint64_t outline) {
  Compile *compile = e->compile;
  Proto *proto = map_find(&compile->protos, outline);
  if (proto) return proto;
  lua_State *L = compile->L;
  Text dump = {0}; // measured first, so that the arena cannot fail within lua_dump
  lua_dump(L, add_to_dump, &dump, false);
  dump = (Text){.bytes = arena_alloc(e->scratch, dump.length)};
  lua_dump(L, add_to_dump, &dump, false);

  lua_Debug info;
  lua_pushvalue(L, -1);
  lua_getinfo(L, ">S", &info);
  Where source = {.chunk = arena_format(&compile->arena, "%s", info.short_src),
                  .library = chunk_is_library(info.source)};
  if (*info.source == '@' && !source.library) source.path = arena_format(&compile->arena, "%s", info.source + 1);
  return map_put(&compile->arena, &compile->protos, outline, proto_read(&compile->arena, dump.bytes, &source));
}

// Pushes a function of Lua's own library, such as "math.floor" or "type", or whatever is in its place.
static void push_library_function(lua_State *L, const char *name) {
  int top = lua_gettop(L);
  const char *dot = strchr(name, '.');
  lua_getfield(L, LUA_REGISTRYINDEX, LUA_LOADED_TABLE);
  lua_pushlstring(L, dot ? name : LUA_GNAME, dot ? (size_t)(dot - name) : strlen(LUA_GNAME));
  if (lua_rawget(L, -2) == LUA_TTABLE) {
    lua_pushstring(L, dot ? dot + 1 : name);
    lua_rawget(L, -2);
  }
  lua_replace(L, top + 1);
  lua_settop(L, top + 1);
}

static const Intrinsic *find_builtin(lua_State *L, lua_CFunction function) {
  const Intrinsic *const lists[] = {math_builtins, report_builtins, base_builtins};
  for (int i = 0; i < COUNT_OF(lists); i++) {
    for (const Intrinsic *builtin = lists[i]; builtin->name; builtin++) {
      push_library_function(L, builtin->name);
      bool found = lua_tocfunction(L, -1) == function;
      lua_pop(L, 1);
      if (found) return builtin;
    }
  }
  return NULL;
}

static void depend_on_code(Eval *e, const Proto *proto, uint64_t outline) {
  Compiled *compiled = e->compiled;
  PUSH(kernel_arena(e), compiled->codes, outline);
  compiled->family = hash_pair(compiled->family, outline);
  if (!proto->source.path && !proto->source.library) compiled->provenance = FROM_TEXT;
}

static Value adopt_function(Eval *e, Host *host, uint64_t outline) {
  lua_State *L = state_of(e);
  Function *function = COPY(e, Function, {.host = host});
  if (front_push_binding(L, -1) == LUA_TSTRING)
    function->operation = arena_format(e->scratch, "%s", lua_tostring(L, -1));
  lua_pop(L, 1);
  if (function->operation) return function_value(function);
  function->native = lua_tocfunction(L, -1);
  if (function->native)
    function->intrinsic = find_builtin(L, function->native);
  else
    function->proto = find_proto(e, outline);
  if (function->proto && !host->fixed && host->slot) depend_on_code(e, function->proto, outline);
  host->path = hash_pair(host->path, outline);
  return function_value(function);
}

static Host *host_of(Value object) {
  if (object.kind == VALUE_TABLE) return object.table->host;
  return object.kind == VALUE_FUNCTION ? object.function->host : object.kind == VALUE_OPAQUE ? object.opaque : NULL;
}

static Value adopt_object(Eval *e, Origin *origin, uint64_t outline) {
  lua_State *L = state_of(e);
  const void *address = lua_topointer(L, -1);
  uint64_t key = hash_pair((uintptr_t)address, origin->fixed);
  Value *seen = map_find(&e->hosts, key);
  bool module = front_push_binding(L, -1) == LUA_TBOOLEAN;
  lua_pop(L, 1);
  if ((seen || module) && !origin->guard && !origin->fixed) // the outline of an argument says less than this
    origin->guard = add_guard(e, (Guard){READ_SLOT, .from = origin->slot});
  if (module)
    set_check(origin, CHECK_MODULE, (intptr_t)address);
  else if (seen)
    set_check(origin, CHECK_SAME, host_of(*seen)->slot);
  if (seen) return *seen;

  const Source *source = &origin->source;
  Host *host = COPY(e, Host,
                    {address, ++e->anchor_count, origin->slot, origin->fixed, module, origin->argument, source->quiet,
                     .path = source->path, .name = source->name, .type = luaL_typename(L, -1)});
  lua_pushvalue(L, -1);
  lua_rawseti(L, ANCHORS, host->anchor);
  Value value = {.kind = VALUE_OPAQUE, .opaque = host};
  if (lua_istable(L, -1)) value = table_value(COPY(e, Table, {.host = host}));
  if (lua_isfunction(L, -1)) value = adopt_function(e, host, outline);
  map_put(e->scratch, &e->hosts, key, COPY(e, Value, value));
  return value;
}

static Value adopt_fixed(Eval *e, const char *name);
static Value remember(Eval *e, const Host *from, const Guard *guard, Value value);

// Gives a table of the host's one of the metatables of lua/gpu/tile/complex, in place of its own.
static Value as_complex(Eval *e, Value table, const char *module) {
  e->compile->front->host->require(state_of(e), module);
  table.table->host->is_complex = true;
  remember(e, table.table->host, &(Guard){.read = READ_METATABLE}, adopt_fixed(e, module));
  return table;
}

// The table is the host's, since every path must see it.
static Value adopt_complex_array(Eval *e, const Origin *origin, const Strided *array) {
  Value words = adopt_array(e, origin, array);
  lua_newtable(state_of(e));
  Value table = adopt_fixed(e, origin->source.name);
  table_find(e, table.table, string_value(e, "words"), true)->value = words;
  return as_complex(e, table, "gpu.tile.complex.view");
}

// Pops the value.
static Value adopt(Eval *e, Origin origin) {
  lua_State *L = state_of(e);
  Sight sight = guard_look(L, e->compile->front, lua_gettop(L));
  if (origin.guard) origin.guard->outline = sight.outline;
  int type = lua_type(L, -1);
  if (!origin.fixed && (type == LUA_TSTRING || type == LUA_TFUNCTION))
    note_compile_time(e, &origin.source, -1, sight.outline);

  Value value = NIL;
  if (sight.array) {
    value = (dtype_is_complex(sight.array->dtype) ? adopt_complex_array : adopt_array)(e, &origin, sight.array);
  } else if (sight.is_complex) {
    value = as_complex(e, adopt_object(e, &origin, sight.outline), "gpu.tile.complex.tile");
  } else if (type == LUA_TNUMBER) {
    value = adopt_number(e, &origin, sight.number, lua_isinteger(L, -1));
  } else if (type == LUA_TBOOLEAN) {
    value = boolean_value(e, lua_toboolean(L, -1));
  } else if (type == LUA_TSTRING) {
    value = bytes_value(e, lua_tostring(L, -1), lua_rawlen(L, -1));
  } else if (type != LUA_TNIL) {
    value = adopt_object(e, &origin, sight.outline);
  }
  lua_pop(L, 1);
  return value;
}

static Value adopt_fixed(Eval *e, const char *name) { return adopt(e, (Origin){{.name = name}, .fixed = true}); }

Value host_begin(Eval *e, Values *arguments) {
  lua_State *L = state_of(e);
  front_push(L, e->compile->front, FRONT_FUNCTION);
  Value function = adopt(e, (Origin){.source = {.name = "the kernel", .quiet = true}});
  const Proto *proto = function.kind == VALUE_FUNCTION ? function.function->proto : NULL;
  int given = e->compile->argument_count, wanted = proto && !proto->source.library ? proto->parameter_count : 0;
  *arguments = new_values(e, given > wanted ? given : wanted);
  e->parameters = NEW(e->scratch, const char *, arguments->count);
  for (int i = 0; i < arguments->count; i++) {
    const char *name = proto && i < proto->parameter_count ? proto_local_name(proto, 0, i) : NULL;
    e->parameters[i] = name ? name : arena_format(e->scratch, "argument %d", i + 1);
    if (i < given) {
      Source source = {hash_pair(1, (uint64_t)i), e->parameters[i], .quiet = !proto || proto->source.library};
      lua_pushvalue(L, FIRST_ARGUMENT + i);
      arguments->items[i] = adopt(e, (Origin){source, .argument = true, .slot = ~i});
    }
    if (i < wanted && arguments->items[i].kind == VALUE_NIL) arguments->items[i] = missing_argument(i);
  }
  if (given < wanted) snprintf(e->compile->unfilled, sizeof e->compile->unfilled, "%s", e->parameters[given]);
  return function;
}

// ---- Reads

// Pushes what the read gives, and returns its guard unless the host is fixed.
static Guard *push_read(Eval *e, const Host *from, Guard guard, const Host *other) {
  lua_State *L = state_of(e);
  int top = lua_gettop(L);
  push_host(e, from);
  if (other) push_host(e, other);
  guard_read(L, &guard, top + 1, top + 2);
  lua_replace(L, top + 1);
  lua_settop(L, top + 1);
  guard.from = from->slot;
  return from->fixed ? NULL : add_guard(e, guard);
}

// `origin` gives the name, and says whether the value counts as quiet and as an argument.
static Value read_value(Eval *e, const Host *from, Guard guard, const Host *other, Origin origin) {
  origin.source.path = hash_pair(from->path, guard_step(&guard));
  origin.fixed = from->fixed;
  origin.guard = push_read(e, from, guard, other);
  origin.slot = e->guards->reads.count;
  return adopt(e, origin);
}

static Value *recall(Eval *e, const Host *from, const Guard *guard) {
  return map_find(&e->host_reads, hash_pair((uintptr_t)from, guard_step(guard)));
}

static Value remember(Eval *e, const Host *from, const Guard *guard, Value value) {
  map_put(e->scratch, &e->host_reads, hash_pair((uintptr_t)from, guard_step(guard)), COPY(e, Value, value));
  return value;
}

Value host_upvalue(Eval *e, const Function *function, int index) {
  Guard guard = {READ_UPVALUE, .key.i = index + 1};
  const Value *known = recall(e, function->host, &guard);
  if (known) return *known;
  const char *name = function->proto->captures[index].name;
  Source source = {.name = name ? name : "an upvalue", .quiet = function->proto->source.library};
  return remember(e, function->host, &guard, read_value(e, function->host, guard, NULL, (Origin){.source = source}));
}

Value host_property(Eval *e, Host *table, Read read) {
  Guard guard = {.read = read};
  const Value *known = recall(e, table, &guard);
  if (known) return *known;
  if (read == READ_METATABLE) {
    Source source = {.name = table->name, .quiet = table->quiet};
    return remember(e, table, &guard, read_value(e, table, guard, NULL, (Origin){.source = source}));
  }
  lua_State *L = state_of(e);
  Guard *added = push_read(e, table, guard, NULL);
  Sight sight = guard_look(L, e->compile->front, lua_gettop(L));
  lua_pop(L, 1);
  if (added) {
    *added = (Guard){read, CHECK_NUMBER, table->slot, .outline = sight.outline, .expected = sight.number.i};
    Source source = {hash_pair(table->path, read), arena_format(e->scratch, "#%s", table->name), table->quiet};
    note_compile_time(e, &source, -1, (uint64_t)sight.number.i);
  }
  return remember(e, table, &guard, integer_value(e, sight.number.i));
}

// A module may make its functions on first use, so this read alone lets a metamethod run on the host.
static bool push_module_function(Eval *e, const Host *module, const String *key) {
  lua_State *L = state_of(e);
  push_host(e, module);
  lua_pushlstring(L, key->bytes, key->length);
  lua_gettable(L, -2);
  bool bound = front_push_binding(L, -1) == LUA_TSTRING || lua_iscfunction(L, -2);
  lua_pop(L, 1);
  lua_remove(L, -2);
  if (!bound) lua_pop(L, 1);
  return bound;
}

Value host_field(Eval *e, Host *table, Value key) {
  Guard guard;
  const char *name;
  Host *other = NULL;
  if (key.kind == VALUE_STRING) {
    const String *string = key.string;
    guard = (Guard){READ_AT_STRING, .key.i = (int64_t)string->length, .key_bytes = string->bytes};
    name = strcmp(table->name, "_ENV") ? arena_format(e->scratch, "%.80s.%.40s", table->name, string->bytes)
                                       : string->bytes;
    if (!strcmp(string->bytes, "__index")) name = table->name; // what it inherits goes by its own name
    if (table->module && push_module_function(e, table, string)) return adopt_fixed(e, name);
  } else {
    name = arena_format(e->scratch, "%.80s[%s]", table->name, value_text(e, key));
    if (key.kind == VALUE_NODE) {
      DType dtype = key.node->type.dtype;
      Read read = dtype == DTYPE_BOOL ? READ_AT_BOOLEAN : dtype_is_float(dtype) ? READ_AT_FLOAT : READ_AT_INTEGER;
      guard = (Guard){read, .key = key.node->at.constant};
    } else {
      other = host_of(key);
      if (!other) return NIL; // the kernel made it
      if (other->fixed && !table->fixed)
        FAIL(e, "a kernel cannot index the host's table '%s' with '%s'", table->name, other->name);
      guard = (Guard){READ_AT_SLOT, .key.i = other->slot};
    }
  }
  return read_value(e, table, guard, other,
                    (Origin){{.name = name, .quiet = table->quiet}, .argument = table->argument});
}

Values host_keys(Eval *e, Host *table) {
  lua_State *L = state_of(e);
  int64_t count = host_property(e, table, READ_KEY_COUNT).node->at.constant.i;
  if (count > MAX_HOST_READS)
    FAIL(e, "a kernel can read at most %d values from the host's tables, and '%s' has %lld; put them in an array",
         MAX_HOST_READS, table->name, (long long)count);
  Values keys = new_values(e, (int)count);
  keys.count = 0;
  push_host(e, table);
  for (lua_pushnil(L); lua_next(L, -2); lua_pop(L, 1)) {
    int type = lua_type(L, -2);
    if (type != LUA_TNUMBER && type != LUA_TSTRING && type != LUA_TBOOLEAN)
      FAIL(e, "a kernel cannot go through the host's table '%s', which has a %s as a key", table->name,
           lua_typename(L, type));
    lua_pushvalue(L, -2);
    Value key = adopt_fixed(e, table->name);
    if (keys.count < count) keys.items[keys.count++] = key;
  }
  lua_pop(L, 1);
  return keys;
}

void host_compare(Eval *e, Host *object) {
  if (object->fixed || object->compared) return;
  object->compared = true;
  for (int i = 0; i < e->compared.count; i++)
    add_guard(e, (Guard){READ_EQUALITY, CHECK_OUTLINE, object->slot, .key.i = e->compared.items[i]->slot,
                         .outline = LUA_TBOOLEAN});
  PUSH(e->scratch, e->compared, object);
}

// ---- Libraries

Value host_library_field(Eval *e, const char *module, const char *name) {
  lua_State *L = state_of(e);
  e->compile->front->host->require(L, module);
  bool found = lua_getfield(L, -1, name) == LUA_TFUNCTION;
  lua_remove(L, -2);
  if (found) return adopt_fixed(e, name);
  lua_pop(L, 1);
  return NIL;
}

Value host_operation(Eval *e, const char *name, bool hidden_too) {
  uint64_t key = hash_bytes(name, strlen(name));
  const Value *value = map_find(&e->operations, key);
  if (!value) {
    const Intrinsic *intrinsic = tile_intrinsic(name);
    for (const Intrinsic *own = own_operations; own->name; own++)
      if (!strcmp(own->name, name)) intrinsic = own;
    Value found = intrinsic ? function_value(COPY(e, Function, {.operation = intrinsic->name, .intrinsic = intrinsic}))
                            : host_library_field(e, "gpu.tile", name);
    value = map_put(e->scratch, &e->operations, key, COPY(e, Value, found));
  }
  const Intrinsic *intrinsic = value->kind == VALUE_FUNCTION ? value->function->intrinsic : NULL;
  return intrinsic && intrinsic->hidden && !hidden_too ? NIL : *value;
}

Value host_string_method(Eval *e, Value key) {
  if (key.kind != VALUE_STRING) return NIL;
  const char *name = arena_format(e->scratch, "string.%s", key.string->bytes);
  push_library_function(state_of(e), name);
  return adopt_fixed(e, name);
}

static void push_known(Eval *e, Value value, const char *name, int position) {
  lua_State *L = state_of(e);
  value = definite(e, value);
  if (value.kind == VALUE_NIL) {
    lua_pushnil(L);
  } else if (value.kind == VALUE_STRING) {
    lua_pushlstring(L, value.string->bytes, value.string->length);
  } else if (value.kind == VALUE_NODE) {
    const Node *known = known_scalar(value);
    if (!known)
      known = demand_constant(e, value.node, arena_format(e->scratch, "argument #%d to '%s'", position, name));
    if (known->type.dtype == DTYPE_BOOL)
      lua_pushboolean(L, (int)known->at.constant.i);
    else if (dtype_is_float(known->type.dtype))
      lua_pushnumber(L, known->at.constant.f);
    else
      lua_pushinteger(L, known->at.constant.i);
  } else {
    FAIL(e, "bad argument #%d to '%s' (in a kernel it takes strings and numbers, not %s)", position, name,
         value_text(e, value));
  }
}

const char *host_try_fold(Eval *e, lua_CFunction function, const char *name, Values arguments, Values *results) {
  lua_State *L = state_of(e);
  int top = lua_gettop(L);
  luaL_checkstack(L, arguments.count + LUA_MINSTACK, NULL);
  lua_pushcfunction(L, function);
  for (int i = 0; i < arguments.count; i++) push_known(e, arguments.items[i], name, i + 1);
  int status = lua_pcall(L, arguments.count, LUA_MULTRET, 0);
  if (status == LUA_ERRMEM) lua_error(L);
  if (status != LUA_OK) return arena_format(e->scratch, "%s", lua_tostring(L, -1));
  luaL_checkstack(L, LUA_MINSTACK, NULL);
  *results = new_values(e, lua_gettop(L) - top);
  for (int i = results->count - 1; i >= 0; i--) results->items[i] = adopt_fixed(e, name);
  return NULL;
}

Values host_fold(Eval *e, lua_CFunction function, const char *name, Values arguments) {
  Values results = NO_VALUES;
  const char *error = host_try_fold(e, function, name, arguments, &results);
  if (error) FAIL(e, "%s", error);
  return results;
}
