# make              the interpreter, the Lua module and the libraries, under build/
# make deps         install what the build and the tests need; it may go before other goals: make deps demo
# make demo         run an example and show its result
# make test         run the specs
# make fuzz         compare random kernels between the GPU, the CPU and plain Lua
# make sanitize     run them under ASan, UBSan and TSan; make fuzz-readers fuzzes the file readers
# make lint         check format, style and types; make format mends the first
# make bench        measure speed beside the peers
# make install      install under PREFIX; make uninstall undoes it

ifneq ($(filter deps,$(MAKECMDGOALS)),)

# The other goals get a make of their own, which looks at the machine only after deps has changed it.
LATER_GOALS := $(filter-out deps,$(MAKECMDGOALS))
.PHONY: $(MAKECMDGOALS)
deps:
	@tools/deps packages
	@$(MAKE) --no-print-directory --silent build/gputile
	@tools/deps nvrtc
	$(if $(LATER_GOALS),@$(MAKE) --no-print-directory $(LATER_GOALS))
$(LATER_GOALS): deps ; @:

else

LUA ?= lua5.4
CFLAGS ?= -O2 -g
OBJCOPY ?= objcopy
LDCONFIG ?= ldconfig
PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
ABI := 0

PACKAGES := libpng libjpeg libexif libxxhash
LUA_CFLAGS := $(shell pkg-config --cflags lua5.4)
LUA_LIBS := $(shell pkg-config --libs lua5.4)
# Keeping every -L links the very libraries whose headers are used, where a machine has two versions of one.
LIBS := $(shell PKG_CONFIG_ALLOW_SYSTEM_LIBS=1 pkg-config --libs $(PACKAGES)) -pthread -ldl -lm
ALL_CFLAGS := -std=c11 -D_GNU_SOURCE -Wall -Wextra -fPIC -fvisibility=hidden -pthread -Isrc \
  $(LUA_CFLAGS) $(shell pkg-config --cflags $(PACKAGES)) $(CPPFLAGS) $(CFLAGS)

CLI_SOURCES := $(wildcard src/cli/*.c)
SOURCES := $(filter-out $(CLI_SOURCES),$(wildcard src/*/*.c src/*/*/*.c))
EMBEDDED := $(sort $(shell find lua kernels src/emit/prelude -name '*.lua' ! -name '*.d.lua' -o -name '*.cuh' 2>/dev/null))
OBJECTS := $(SOURCES:src/%.c=build/obj/%.o) build/obj/files/json.o build/obj/embedded.o
CLI_OBJECTS := $(CLI_SOURCES:src/%.c=build/obj/%.o) build/obj/cli/embedded.o

all: build/gpu.so build/libgputile.a build/libgputile.so build/gputile

build/gputile: $(CLI_OBJECTS) build/libgputile.a
	$(CC) $(LDFLAGS) -Wl,-E -o $@ $^ $(LUA_LIBS) $(LIBS) -ledit

# Never linked to liblua: the host's own Lua supplies it. nodelete keeps the code under threads that outlive lua_close.
build/gpu.so: $(OBJECTS)
	$(CC) $(LDFLAGS) -shared -Wl,-z,nodelete -o $@ $^ $(LIBS)

build/libgputile.so: $(OBJECTS)
	$(CC) $(LDFLAGS) -shared -Wl,-z,nodelete,-soname,$(@F).$(ABI) -o $@ $^ $(LUA_LIBS) $(LIBS)
	ln -sf $(@F) $@.$(ABI)

# One object whose hidden symbols are local, so that no internal name can clash with the host's.
build/libgputile.a: $(OBJECTS)
	$(LD) -r -o build/obj/gputile.o $^
	$(OBJCOPY) --localize-hidden build/obj/gputile.o
	$(AR) rcs $@ build/obj/gputile.o

build/obj/%.o: src/%.c | prerequisites
	@mkdir -p $(@D)
	$(CC) $(ALL_CFLAGS) -MMD -MP -c -o $@ $<

# With no exceptions and no type information, RapidJSON's templates link as C does.
build/obj/%.o: src/%.cpp | prerequisites
	@mkdir -p $(@D)
	$(CC) $(subst -std=c11,-std=c++17,$(ALL_CFLAGS)) -fno-exceptions -fno-rtti -MMD -MP -c -o $@ $<

# The CPU's inner loops are written for the vectoriser; these flags change no result.
LOOP_CFLAGS := -O2 -g1 -ftree-vectorize -fno-math-errno -fno-trapping-math
build/obj/cpu/loops_%.o: ALL_CFLAGS += $(LOOP_CFLAGS)

build/obj/embedded.c: src/base/embed.lua src/module/list_operations.lua $(EMBEDDED) | prerequisites
	@mkdir -p $(@D)
	$(LUA) src/base/embed.lua $(EMBEDDED) >$@
	$(LUA) src/module/list_operations.lua lua/gpu/operations/table.lua >>$@

build/obj/cli/embedded.c: src/base/embed.lua $(wildcard src/cli/*.lua) lua/gpu.d.lua | prerequisites
	@mkdir -p $(@D)
	$(LUA) $^ >$@

build/obj/embedded.o build/obj/cli/embedded.o: %.o: %.c
	$(CC) $(ALL_CFLAGS) -MMD -MP -c -o $@ $<

prerequisites:
	@pkg-config --exists libedit $(PACKAGES) && \
	  $(CC) $(CPPFLAGS) -x c++ -include rapidjson/rapidjson.h -include zip.h -include csv.h -E /dev/null >/dev/null || \
	  { echo "A library is missing: run 'make deps'." >&2; exit 1; }
	@echo LUA_VERSION_NUM | $(CC) $(LUA_CFLAGS) -include lua.h -E -P - | tail -n 1 | grep -qx 504 || \
	  { echo "gputile compiles Lua 5.4's bytecode, so it needs the headers of Lua 5.4 and no other." >&2; exit 1; }

demo: build/gputile
	@build/gputile examples/demo.lua examples/rocket.jpg build/demo.png

install: all
	install -D build/gputile "$(DESTDIR)$(PREFIX)/bin/gputile"
	install -D -m 644 src/gputile.h "$(DESTDIR)$(PREFIX)/include/gputile.h"
	install -D -m 644 docs/gputile.1 "$(DESTDIR)$(PREFIX)/share/man/man1/gputile.1"
	install -D build/gpu.so "$(DESTDIR)$(LIBDIR)/lua/5.4/gpu.so"
	install -D -m 644 lua/gpu.d.lua "$(DESTDIR)$(PREFIX)/share/gputile/gpu.d.lua"
	install -m 644 build/libgputile.a "$(DESTDIR)$(LIBDIR)/libgputile.a"
	install build/libgputile.so "$(DESTDIR)$(LIBDIR)/libgputile.so.$(ABI)"
	ln -sf libgputile.so.$(ABI) "$(DESTDIR)$(LIBDIR)/libgputile.so"
	sed -e 's|@PREFIX@|$(PREFIX)|; s|@LIBDIR@|$(LIBDIR)|; s|@PACKAGES@|$(PACKAGES)|' \
	  -e "s|@VERSION@|$$(sed -n 's/^#define GPUTILE_VERSION "\(.*\)"/\1/p' src/gputile.h)|" src/gputile.pc.in | \
	  install -D -m 644 /dev/stdin "$(DESTDIR)$(LIBDIR)/pkgconfig/gputile.pc"
	$(if $(DESTDIR),,[ "$$(id -u)" != 0 ] || $(LDCONFIG))

uninstall:
	cd "$(DESTDIR)$(PREFIX)" && rm -f bin/gputile include/gputile.h share/man/man1/gputile.1 share/gputile/gpu.d.lua
	cd "$(DESTDIR)$(LIBDIR)" && rm -f lua/5.4/gpu.so pkgconfig/gputile.pc $(addprefix libgputile.,a so so.$(ABI))

clean:
	rm -rf build

.PHONY: all prerequisites demo install uninstall clean
.DELETE_ON_ERROR:
-include tests/tests.mk tests/survival/survival.mk bench/bench.mk $(wildcard build/obj/*.d build/obj/*/*.d build/obj/*/*/*.d)
include tools/lint.mk src/private_lua.mk

endif
