# libgputile-private.so: the C library with a Lua inside that the process cannot see, for hosts that have another Lua.
# It is built, and installed, where Lua's static library is found.

LUA_FOLDERS = $(patsubst -L%,%,$(filter -L%,$(LUA_LIBS)))
LUA_NAMES = $(patsubst -l%,lib%.a,$(filter -llua%,$(LUA_LIBS)))
LUA_ARCHIVE := $(firstword $(wildcard $(filter %.a,$(LUA_LIBS)) \
  $(foreach name,$(LUA_NAMES),$(LUA_FOLDERS:%=%/$(name)) $(shell $(CC) -print-file-name=$(name)))))
PRIVATE := libgputile-private.so

ifneq ($(LUA_ARCHIVE),)
all: build/$(PRIVATE)
install: install-private
endif
uninstall: uninstall-private

# src/private_lua.c has what these become, and says why. The object is made again whenever the Lua changes.
build/obj/liblua.a: $(LUA_ARCHIVE) build/obj/module/module.o
	$(OBJCOPY) $(foreach name,stdin stdout stderr dlopen dlerror,--redefine-sym $(name)=private_$(name)) $< $@

# luaopen_gpu stays inside too: no state of the host's is of this Lua.
build/obj/private.map: | prerequisites
	@mkdir -p $(@D) && echo '{ global: gputile_*; local: *; };' >$@

# The first link only asks whether this Lua can be part of a shared library at all.
PRIVATE_LINK = $(CC) $(LDFLAGS) -shared -Wl,-z,nodelete,-soname,$(PRIVATE).$(ABI),--version-script,build/obj/private.map
build/$(PRIVATE): $(OBJECTS) build/obj/private_lua.o build/obj/liblua.a | build/obj/private.map
	@if $(PRIVATE_LINK) -o build/obj/probe.so -Wl,-u,luaL_openlibs $(filter-out $(OBJECTS),$^) 2>/dev/null; then \
	  $(PRIVATE_LINK) -o $@ $^ $(LIBS) && ln -sf $(@F) $@.$(ABI); \
	else echo "$(PRIVATE) is left out: $(LUA_ARCHIVE) was not compiled with -fPIC or -fPIE." >&2; fi

install-private: build/$(PRIVATE)
	[ ! -e $< ] || install -D $< "$(DESTDIR)$(LIBDIR)/$(PRIVATE).$(ABI)"
	[ ! -e $< ] || ln -sf $(PRIVATE).$(ABI) "$(DESTDIR)$(LIBDIR)/$(PRIVATE)"

uninstall-private:
	rm -f "$(DESTDIR)$(LIBDIR)/$(PRIVATE)" "$(DESTDIR)$(LIBDIR)/$(PRIVATE).$(ABI)"

.PHONY: install-private uninstall-private
