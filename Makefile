# make              the interpreter, the Lua module and the libraries, under build/
# make deps         install what the build and the tests need; it may go before other goals: make deps demo
# make demo         run an example and show its result
# make test         run the specs; make test-5.5 runs the front end's under Lua 5.5
# make fuzz         compare random kernels between the GPU, the CPU and plain Lua
# make sanitize     run the specs under ASan, UBSan and TSan; make fuzz-readers fuzzes the file readers
# make test-vulkan  run some specs on lavapipe, a Vulkan driver for the CPU
# make lint         check format, style and types; make format mends the first
# make bench        measure speed beside the peers
# make install      install under PREFIX; make uninstall undoes it

ifneq ($(filter deps,$(MAKECMDGOALS)),)

# The other goals get a make of their own, which looks at the machine only after deps has changed it.
LATER_GOALS := $(filter-out deps,$(MAKECMDGOALS))
DEPS_FOR := $(if $(filter-out demo,$(or $(LATER_GOALS),all)),all,demo)
LATER_MAKE = $(MAKE) --no-print-directory $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc)) DEPS_FOR=$(DEPS_FOR)
.PHONY: $(MAKECMDGOALS)
deps:
	@tools/deps packages $(DEPS_FOR)
	+@tools/deps build $(LATER_MAKE) build/gputile
	@tools/deps nvrtc $(DEPS_FOR)
	+@for goal in $(LATER_GOALS); do $(LATER_MAKE) --silent $$goal || exit; done
$(LATER_GOALS): deps ; @:

else

CFLAGS ?= $(if $(filter demo,$(DEPS_FOR)),-O2,-O2 -g)
LIBFLAG ?= -shared
PKG_CONFIG ?= pkg-config
# A cross-compiler knows its own.
OBJCOPY ?= $(shell $(CC) -print-prog-name=objcopy)
LDCONFIG ?= ldconfig
PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
ABI := 0

LUA_SETTINGS := LUA LUA_VERSION LUA_INCDIR LUA_LIBDIR LUALIB PKG_CONFIG
find_lua = $(shell $(foreach name,$(LUA_SETTINGS),$(name)='$($(name))') tools/lua $(1))
override LUA := $(or $(call find_lua,interpreter),$(LUA))
override LUA_VERSION := $(or $(call find_lua,version),$(LUA_VERSION))
LUA_CFLAGS := $(call find_lua,cflags)
LUA_LIBS := $(call find_lua,libs)

PACKAGES := libpng libjpeg libexif libxxhash
# Keeping every -L links the very libraries whose headers are used, where a machine has two versions of one.
LIBS := $(shell PKG_CONFIG_ALLOW_SYSTEM_LIBS=1 $(PKG_CONFIG) --libs $(PACKAGES)) -pthread -ldl -lm
# Clang would fuse a * b + c wherever the processor can, and the CPU's results would differ from Lua's.
ALL_CFLAGS := -std=c11 -D_GNU_SOURCE -Wall -Wextra -ffp-contract=off -fPIC -fvisibility=hidden -pthread -Isrc \
  $(LUA_CFLAGS) $(shell $(PKG_CONFIG) --cflags $(PACKAGES)) $(CPPFLAGS) $(CFLAGS)

CLI_SOURCES := $(wildcard src/cli/*.c)
SOURCES := $(filter-out $(CLI_SOURCES),$(wildcard src/*/*.c src/*/*/*.c))
# Vulkan's back end needs its headers, from version 1.3 on, and is left out where there are none.
HAS_VULKAN := $(shell $(CC) $(CPPFLAGS) -x c -include vulkan/vulkan_core.h -E -dM /dev/null 2>&1 | grep -o 'VK_VERSION_1_3 ')
SOURCES := $(if $(HAS_VULKAN),$(SOURCES),$(filter-out src/vulkan/% src/emit/glsl/%,$(SOURCES)))
EMBEDDED := $(sort $(shell find lua kernels src/emit/prelude -name '*.lua' ! -name '*.d.lua' -o -name '*.cuh' -o -name '*.glsl' 2>/dev/null))
OBJECTS := $(SOURCES:src/%.c=build/obj/%.o) build/obj/files/json.o build/obj/embedded.o
CLI_OBJECTS := $(CLI_SOURCES:src/%.c=build/obj/%.o) build/obj/cli/embedded.o

# Half of the build's time goes to the CPU's loops, which are built for each instruction set. The demo does not wait to
# optimise those that this processor will not run; any other goal does, and links again.
ifeq ($(DEPS_FOR),demo)
OWN_LOOPS := $(firstword $(shell for set in avx512 avx2; do grep -qs $$set /proc/cpuinfo && echo $$set; done) baseline)
HASTY := $(patsubst %,build/obj/cpu/loops_%.o,$(filter-out $(OWN_LOOPS),avx512 avx2 baseline))
HASTY := $(filter-out $(wildcard $(HASTY)),$(HASTY))
OBJECTS := $(filter-out $(HASTY),$(OBJECTS)) $(HASTY:build/obj/cpu/%=build/obj/hasty/%)
endif

all: build/gpu.so build/libgputile.a build/libgputile.so build/gputile

build/gputile: $(CLI_OBJECTS) build/libgputile.a
	$(CC) $(LDFLAGS) -Wl,-E -o $@ $^ $(LUA_LIBS) $(LIBS) -ledit

# Never linked to liblua: the host's own Lua supplies it. nodelete keeps the code under threads that outlive lua_close.
# Lua's symbols are weak, so that the module loads in any Lua and can say which it needs, by the one that all have.
build/gpu.so: build/obj/gputile.o
	$(OBJCOPY) --wildcard $(foreach name,!luaL_error !luaopen_gpu lua_* luaL_* luaopen_*,-W '$(name)') $< build/obj/gpu.o
	$(CC) $(LDFLAGS) $(LIBFLAG) -Wl,-z,nodelete -o $@ build/obj/gpu.o $(LIBS)

build/libgputile.so: $(OBJECTS)
	$(CC) $(LDFLAGS) -shared -Wl,-z,nodelete,-soname,$(@F).$(ABI) -o $@ $^ $(LUA_LIBS) $(LIBS)
	ln -sf $(@F) $@.$(ABI)

build/libgputile.a: build/obj/gputile.o
	$(AR) rcs $@ $<

# One object whose hidden symbols are local, so that no internal name can clash with the host's.
build/obj/gputile.o: $(OBJECTS)
	$(CC) -r -nostdlib -o $@ $^
	$(OBJCOPY) --localize-hidden $@

# Nothing that was compiled for one version of Lua is kept for another.
$(OBJECTS) $(CLI_OBJECTS): build/obj/lua-$(LUA_VERSION)
build/obj/lua-$(LUA_VERSION): | prerequisites
	@mkdir -p $(@D) && rm -f $(@D)/lua-* && touch $@

build/obj/%.o: src/%.c | prerequisites
	@mkdir -p $(@D)
	$(CC) $(ALL_CFLAGS) -MMD -MP -c -o $@ $<

# With no exceptions and no type information, RapidJSON's templates link as C does.
build/obj/%.o: src/%.cpp | prerequisites
	@mkdir -p $(@D)
	$(CC) $(subst -std=c11,-std=c++17,$(ALL_CFLAGS)) -fno-exceptions -fno-rtti -MMD -MP -c -o $@ $<

# It is built again once Vulkan's headers have come.
build/obj/module/backends.o: $(if $(HAS_VULKAN),build/obj/vulkan/backend.o)
build/obj/module/backends.o: ALL_CFLAGS += $(if $(HAS_VULKAN),,-DWITHOUT_VULKAN)

# The CPU's inner loops are written for the vectoriser; these flags change no result.
LOOP_CFLAGS := -O2 -g1 -ftree-vectorize -fno-math-errno -fno-trapping-math
build/obj/cpu/loops_%.o: ALL_CFLAGS += $(LOOP_CFLAGS)

build/obj/hasty/%.o: src/cpu/%.c | prerequisites
	@mkdir -p $(@D)
	$(CC) $(ALL_CFLAGS) -O0 -g0 -MMD -MP -c -o $@ $<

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
	@$(PKG_CONFIG) --exists libedit $(PACKAGES) && \
	  $(CC) $(CPPFLAGS) -x c++ -include rapidjson/rapidjson.h -include zip.h -include csv.h -E /dev/null >/dev/null || \
	  { echo "A library is missing: run 'make deps'." >&2; exit 1; }
	@[ -n '$(call find_lua,version)' ] || \
	  { echo "gputile needs Lua 5.4 or 5.5, and $(or $(LUA),the PATH) has neither:" \
	    "run 'make deps', or set LUA." >&2; exit 1; }
	@echo '_Static_assert(LUA_VERSION_NUM == $(subst .,0,$(LUA_VERSION)), "");' | \
	  $(CC) $(LUA_CFLAGS) $(CPPFLAGS) -include lua.h -fsyntax-only -x c - 2>/dev/null || \
	  { echo "gputile compiles the bytecode of $(LUA), so it needs the headers of Lua $(LUA_VERSION) and no other:" \
	    "run 'make deps', or set LUA_INCDIR." >&2; exit 1; }

demo: build/gputile
	@build/gputile examples/demo.lua examples/rocket.jpg build/demo.png

# fill,TEMPLATE,FOLDER: installs src/TEMPLATE.in under LIBDIR.
FILLED := PREFIX LIBDIR INCLUDES_FROM_LIBDIR VERSION ABI PACKAGES LIBS LUA_VERSION LUA_LIBS
VERSION = $(shell sed -n 's/^.define GPUTILE_VERSION "\(.*\)"/\1/p' src/gputile.h)
INCLUDES_FROM_LIBDIR = $(shell realpath -ms --relative-to='$(LIBDIR)' '$(PREFIX)/include')
fill = sed $(foreach name,$(FILLED),-e 's|@$(name)@|$(strip $($(name)))|g') src/$(1).in | \
  install -D -m 644 /dev/stdin "$(DESTDIR)$(LIBDIR)/$(2)/$(1)"

install: all
	install -D build/gputile "$(DESTDIR)$(PREFIX)/bin/gputile"
	install -D -m 644 src/gputile.h "$(DESTDIR)$(PREFIX)/include/gputile.h"
	install -D -m 644 docs/gputile.1 "$(DESTDIR)$(PREFIX)/share/man/man1/gputile.1"
	install -D build/gpu.so "$(DESTDIR)$(LIBDIR)/lua/$(LUA_VERSION)/gpu.so"
	install -D -m 644 lua/gpu.d.lua "$(DESTDIR)$(PREFIX)/share/gputile/gpu.d.lua"
	install -m 644 build/libgputile.a "$(DESTDIR)$(LIBDIR)/libgputile.a"
	install build/libgputile.so "$(DESTDIR)$(LIBDIR)/libgputile.so.$(ABI)"
	ln -sf libgputile.so.$(ABI) "$(DESTDIR)$(LIBDIR)/libgputile.so"
	@$(call fill,gputile.pc,pkgconfig)
	@$(call fill,gputile-config.cmake,cmake/gputile)
	@$(call fill,gputile-config-version.cmake,cmake/gputile)
	$(if $(DESTDIR),,[ "$$(id -u)" != 0 ] || $(LDCONFIG))

uninstall:
	cd "$(DESTDIR)$(PREFIX)" && rm -f bin/gputile include/gputile.h share/man/man1/gputile.1 share/gputile/gpu.d.lua
	cd "$(DESTDIR)$(LIBDIR)" && rm -f lua/$(LUA_VERSION)/gpu.so $(addprefix libgputile.,a so so.$(ABI))
	cd "$(DESTDIR)$(LIBDIR)" && rm -rf pkgconfig/gputile.pc cmake/gputile

clean:
	rm -rf build

.PHONY: all prerequisites demo install uninstall clean
.DELETE_ON_ERROR:
-include tests/tests.mk tests/survival/survival.mk bench/bench.mk $(wildcard build/obj/*.d build/obj/*/*.d build/obj/*/*/*.d)
include tools/lint.mk src/private_lua.mk

endif
