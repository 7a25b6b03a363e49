// Passes over a table's text, whose cells libcsv finds. lua/gpu/files/csv decides what they mean.
#include <csv.h>
#include <math.h>
#include <string.h>

#include "base/fields.h"
#include "files/numerals.h"

#define CSV_FUNCTIONS(X) \
  X(csv_error) \
  X(csv_fini) X(csv_free) X(csv_init) X(csv_parse) X(csv_set_blk_size) X(csv_set_delim) X(csv_set_opts) X(csv_set_quote)

typedef struct Libcsv {
  CSV_FUNCTIONS(LIBRARY_POINTER)
} Libcsv;

static const Library LIBCSV = {"libcsv", (const char *const[]){"libcsv.so.3", NULL},
                               (const char *const[]){CSV_FUNCTIONS(LIBRARY_NAME) NULL}};

enum { STRICT = CSV_STRICT | CSV_STRICT_FINI | CSV_EMPTY_IS_NULL, BUFFER_STEP = 1 << 16 };
enum { TEXT = 1, DIALECT, FIRST_OWN, SECOND_OWN, MISSING, RESULT }; // places on the stack

// ---- Rows that are not blank, with their lines

typedef struct Scan Scan;

struct Scan {
  Libcsv lib;
  struct csv_parser parser;
  bool has_parser;
  bool is_aligned; // by spaces, of which a run is one separator
  lua_State *L;
  void (*cell)(Scan *scan, const char *text, size_t length);
  void (*end_row)(Scan *scan);
  lua_Integer line, row_line; // where the parser is, and where its row began
  lua_Integer row, column;    // from 0
  lua_Integer held_back;      // empty cells, until it is known that their row is not blank
  bool row_ended, after_blank, starts_quoted, has_bare_quote, stop;
  lua_Integer width;                   // of the table
  lua_Integer least_cells, cells_left; // in a row of a survey; for a list of rows
  void *columns;
};

static void give_cell(Scan *scan, const char *text, size_t length) {
  scan->cell(scan, text, length);
  scan->column++;
}

// An empty cell is NULL unless it is quoted, which is how a row of missing values differs from a blank one.
static void on_cell(void *text, size_t length, void *context) {
  Scan *scan = context;
  if (!text && scan->is_aligned) return;
  if (!text && !scan->column) {
    scan->held_back++;
    return;
  }
  for (; scan->held_back; scan->held_back--) give_cell(scan, "", 0);
  give_cell(scan, text ? text : "", length);
}

static void on_row(int terminator, void *context) {
  (void)terminator;
  Scan *scan = context;
  if (scan->column) {
    scan->end_row(scan);
    scan->row++;
  }
  scan->after_blank = !scan->column;
  scan->column = scan->held_back = 0;
  scan->row_ended = true;
}

static int release_scan(lua_State *L) {
  Scan *scan = lua_touserdata(L, 1);
  if (scan->has_parser) scan->lib.csv_free(&scan->parser);
  scan->has_parser = false;
  return 0;
}

// Leaves a new table at RESULT.
static Scan *push_scan(lua_State *L) {
  lua_settop(L, SECOND_OWN);
  lua_getfield(L, DIALECT, "missing");
  lua_newtable(L);
  Scan *scan = push_guard(L, "gpu.codecs.csv", sizeof *scan, release_scan);
  open_library(L, &LIBCSV, &scan->lib);
  scan->L = L;
  scan->has_parser = !scan->lib.csv_init(&scan->parser, STRICT);
  scan->lib.csv_set_blk_size(&scan->parser, BUFFER_STEP);
  lua_getfield(L, DIALECT, "separator");
  char separator = *luaL_checkstring(L, -1);
  scan->lib.csv_set_delim(&scan->parser, separator);
  scan->is_aligned = separator == ' ';
  lua_getfield(L, DIALECT, "quotes");
  scan->lib.csv_set_quote(&scan->parser, lua_toboolean(L, -1) ? '"' : 0);
  lua_pop(L, 2);
  return scan;
}

// False if text follows a closing quote. Being lenient there would join the rows up to the next quote into one cell.
static bool feed(Scan *scan, const char *at, const char *end) {
  while ((at += scan->lib.csv_parse(&scan->parser, at, (size_t)(end - at), on_cell, on_row, scan)) < end) {
    if (scan->lib.csv_error(&scan->parser) != CSV_EPARSE) codec_fail(scan->L, "not enough memory");
    if (scan->parser.quoted) return false;
    // A quote within a cell that does not start with one is a character like any other, as in 5" disk.
    scan->has_bare_quote = true;
    scan->lib.csv_set_opts(&scan->parser, CSV_EMPTY_IS_NULL);
    at += scan->lib.csv_parse(&scan->parser, at, 1, on_cell, on_row, scan);
    scan->lib.csv_set_opts(&scan->parser, STRICT);
  }
  return true;
}

// Returns what is wrong with the row at `row_line`, if anything. libcsv counts no lines, so it gets one at a time.
static const char *run(Scan *scan) {
  lua_State *L = scan->L;
  const char *at = luaL_checkstring(L, TEXT), *end = at + lua_rawlen(L, TEXT);
  lua_getfield(L, DIALECT, "first_line");
  lua_Integer first_line = lua_tointeger(L, -1);
  lua_pop(L, 1);
  scan->row_ended = true;
  for (const char *next; at < end && !scan->stop; at = next) {
    next = at + strcspn(at, "\r\n");
    if (next < end) next += next[0] == '\r' && next[1] == '\n' ? 2 : 1;
    if (++scan->line < first_line) continue;
    if (scan->row_ended && strchr("\r\n", at[strspn(at, " \t")])) {
      scan->after_blank = true;
      continue;
    }
    if (scan->row_ended) {
      scan->row_line = scan->line;
      scan->starts_quoted = *at == '"';
      scan->has_bare_quote = false;
    }
    scan->row_ended = false;
    if (!feed(scan, at, next)) return "has text after a closing quote, or a quote that is not closed";
  }
  if (!scan->stop && scan->lib.csv_fini(&scan->parser, on_cell, on_row, scan)) return "has a quote that is not closed";
  return NULL;
}

static void run_or_fail(Scan *scan) {
  const char *problem = run(scan);
  if (problem)
    codec_fail(scan->L, "line %lld %s; if quotes are plain characters in this file, pass {quotes = false}",
               scan->row_line, problem);
}

// ---- The first rows, as strings

static void list_cell(Scan *scan, const char *text, size_t length) {
  lua_State *L = scan->L;
  if (!scan->column) lua_newtable(L);
  if (scan->column > scan->width) return;
  lua_pushlstring(L, text, length);
  lua_rawseti(L, -2, scan->column + 1);
}

static void list_row(Scan *scan) {
  lua_State *L = scan->L;
  set_integer(L, "line", scan->row_line);
  set_integer(L, "last_line", scan->line);
  set_boolean(L, "after_blank", scan->after_blank);
  set_boolean(L, "starts_quoted", scan->starts_quoted);
  set_boolean(L, "has_bare_quote", scan->has_bare_quote);
  lua_rawseti(L, RESULT, scan->row + 1);
  scan->cells_left -= scan->column;
  scan->stop = scan->row + 1 >= lua_tointeger(L, FIRST_OWN) || scan->cells_left < 0;
}

int table_rows(lua_State *L) {
  enum { WIDEST_ROWS = 8 };
  Scan *scan = push_scan(L);
  scan->width = luaL_checkinteger(L, SECOND_OWN);
  scan->cells_left = WIDEST_ROWS * scan->width;
  scan->cell = list_cell;
  scan->end_row = list_row;
  run(scan);
  lua_pushvalue(L, RESULT);
  return 1;
}

// ---- What each column holds

static bool is_declared_missing(const Scan *scan, const char *text, size_t length) {
  if (lua_isnil(scan->L, MISSING)) return false;
  lua_pushlstring(scan->L, text, length);
  bool found = lua_rawget(scan->L, MISSING) != LUA_TNIL;
  lua_pop(scan->L, 1);
  return found;
}

static bool means_missing(const char *text, size_t length) {
  static const char *const words[] = {"NA",  "N/A",  "n/a", "#N/A", "#NA",  "<NA>", "NaN",
                                      "NAN", "-NaN", "nan", "-nan", "NULL", "null", "None"};
  for (int i = 0; i < COUNT_OF(words); i++)
    if (strlen(words[i]) == length && !memcmp(words[i], text, length)) return true;
  return false;
}

int table_means_missing(lua_State *L) {
  size_t length;
  const char *text = luaL_checklstring(L, 1, &length);
  lua_pushboolean(L, !length || means_missing(text, length));
  return 1;
}

static const char *const MARKS[] = {".", ","};

// A column's cells, if this were the decimal mark.
typedef struct Reading {
  lua_Integer numbers, integers;
  bool has_stray, has_proof, beyond_f64, beyond_i64;
} Reading;

typedef struct Survey {
  lua_Integer filled;
  bool has_ambiguous;
  Reading readings[COUNT_OF(MARKS)];
} Survey;

// Keeps the first cell of a kind, for messages.
static void note_example(const Scan *scan, bool *noted, const char *mark, const char *kind, const char *text,
                         size_t length) {
  if (*noted) return;
  *noted = true;
  lua_State *L = scan->L;
  int top = lua_gettop(L);
  lua_rawgeti(L, RESULT, scan->column + 1);
  if (mark) lua_getfield(L, -1, mark);
  lua_createtable(L, 0, 2);
  set_integer(L, "line", scan->row_line);
  lua_pushlstring(L, text, length);
  lua_setfield(L, -2, "text");
  lua_setfield(L, -2, kind);
  lua_settop(L, top);
}

static void count_number(Reading *reading, const Numeral *numeral) {
  enum { ALWAYS_EXACT = 15 }; // digits, in a double
  reading->numbers++;
  reading->integers += numeral->is_integer;
  if (!numeral->is_integer || numeral->length <= ALWAYS_EXACT) return;
  int64_t value;
  reading->beyond_i64 |= !numeral_integer(numeral, &value);
  reading->beyond_f64 |= value > 1LL << 53 || value < -(1LL << 53);
}

static void survey_cell(Scan *scan, const char *text, size_t length) {
  if (!length) return;
  if (scan->column >= scan->width)
    codec_fail(scan->L,
               "line %lld has more than the %lld cells of the table's first row: quote a cell that holds the "
               "separator, or pass {skip = n} if the table starts after line n",
               scan->row_line, scan->width);
  if (is_declared_missing(scan, text, length)) return;
  Numeral numerals[COUNT_OF(MARKS)];
  bool valid[COUNT_OF(MARKS)];
  for (int i = 0; i < COUNT_OF(MARKS); i++) valid[i] = numeral_parse(text, length, *MARKS[i], &numerals[i]);
  if (!valid[0] && !valid[1] && means_missing(text, length)) return;

  Survey *survey = (Survey *)scan->columns + scan->column;
  survey->filled++;
  if (valid[0] && valid[1] && numerals[0].has_decimal_mark != numerals[1].has_decimal_mark)
    note_example(scan, &survey->has_ambiguous, NULL, "ambiguous", text, length);
  for (int i = 0; i < COUNT_OF(MARKS); i++) {
    Reading *reading = &survey->readings[i];
    if (valid[i])
      count_number(reading, &numerals[i]);
    else
      note_example(scan, &reading->has_stray, MARKS[i], "stray", text, length);
    if (valid[i] && !valid[1 - i] && numerals[i].has_decimal_mark)
      note_example(scan, &reading->has_proof, MARKS[i], "proof", text, length);
  }
}

static void check_row(Scan *scan) {
  if (scan->column < scan->least_cells)
    codec_fail(scan->L,
               "line %lld has only %lld of the table's %lld cells: if it is no part of the table, pass {skip = {%lld}}",
               scan->row_line, scan->column, scan->least_cells, scan->row_line);
}

static void report_reading(lua_State *L, const Reading *reading) {
  set_integer(L, "numbers", reading->numbers);
  set_integer(L, "integers", reading->integers);
  set_boolean(L, "beyond_f64", reading->beyond_f64);
  set_boolean(L, "beyond_i64", reading->beyond_i64);
}

static void *push_zeroed(lua_State *L, size_t bytes) { return memset(lua_newuserdatauv(L, bytes, 0), 0, bytes); }

int table_survey(lua_State *L) {
  Scan *scan = push_scan(L);
  scan->width = luaL_checkinteger(L, FIRST_OWN);
  scan->least_cells = luaL_checkinteger(L, SECOND_OWN);
  const Survey *surveys = scan->columns = push_zeroed(L, (size_t)scan->width * sizeof *surveys);
  for (lua_Integer i = 1; i <= scan->width; i++) {
    lua_newtable(L);
    for (int mark = 0; mark < COUNT_OF(MARKS); mark++) {
      lua_newtable(L);
      lua_setfield(L, -2, MARKS[mark]);
    }
    lua_rawseti(L, RESULT, i);
  }
  scan->cell = survey_cell;
  scan->end_row = check_row;
  run_or_fail(scan);
  for (lua_Integer i = 0; i < scan->width; i++) {
    lua_rawgeti(L, RESULT, i + 1);
    set_integer(L, "filled", surveys[i].filled);
    for (int mark = 0; mark < COUNT_OF(MARKS); mark++) {
      lua_getfield(L, -1, MARKS[mark]);
      report_reading(L, &surveys[i].readings[mark]);
      lua_pop(L, 1);
    }
    lua_pop(L, 1);
  }
  lua_pushvalue(L, RESULT);
  lua_pushinteger(L, scan->row);
  return 2;
}

// ---- The columns themselves

typedef struct Column {
  int64_t *integers; // or
  double *floats;    // or neither, for text
  char mark;
} Column;

// A number that is declared missing is so in any spelling: -999 as -999.00 too.
static double float_of(const Scan *scan, const char *text, size_t length, char mark) {
  Numeral numeral;
  if (is_declared_missing(scan, text, length) || !numeral_parse(text, length, mark, &numeral)) return NAN;
  double value = numeral_float(&numeral);
  if (lua_isnil(scan->L, MISSING)) return value;
  lua_pushnumber(scan->L, value);
  bool found = lua_rawget(scan->L, MISSING) != LUA_TNIL;
  lua_pop(scan->L, 1);
  return found ? NAN : value;
}

static void store_cell(Scan *scan, const char *text, size_t length) {
  if (scan->column >= scan->width) return;
  const Column *column = (Column *)scan->columns + scan->column;
  if (column->integers) {
    Numeral numeral;
    numeral_parse(text, length, column->mark, &numeral);
    numeral_integer(&numeral, &column->integers[scan->row]);
  } else if (column->floats) {
    column->floats[scan->row] = float_of(scan, text, length, column->mark);
  } else {
    lua_rawgeti(scan->L, RESULT, scan->column + 1);
    lua_pushlstring(scan->L, text, length);
    lua_rawseti(scan->L, -2, scan->row + 1);
    lua_pop(scan->L, 1);
  }
}

static void fill_row(Scan *scan) {
  while (scan->column < scan->width) give_cell(scan, "", 0);
}

int table_columns(lua_State *L) {
  Scan *scan = push_scan(L);
  scan->width = luaL_len(L, FIRST_OWN);
  int64_t rows = luaL_checkinteger(L, SECOND_OWN);
  Column *columns = scan->columns = push_zeroed(L, (size_t)scan->width * sizeof *columns);
  for (lua_Integer i = 0; i < scan->width; i++) {
    lua_geti(L, FIRST_OWN, i + 1);
    lua_getfield(L, -1, "mark");
    columns[i].mark = *luaL_optstring(L, -1, ".");
    if (lua_getfield(L, -2, "dtype") == LUA_TNIL)
      lua_createtable(L, (int)rows, 0);
    else if (check_dtype(L, -1) == DTYPE_I64)
      columns[i].integers = push_new_array(L, DTYPE_I64, 1, &rows);
    else
      columns[i].floats = push_new_array(L, DTYPE_F64, 1, &rows);
    lua_rawseti(L, RESULT, i + 1);
    lua_pop(L, 3);
  }
  scan->cell = store_cell;
  scan->end_row = fill_row;
  run_or_fail(scan);
  lua_pushvalue(L, RESULT);
  return 1;
}
