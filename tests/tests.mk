# make test runs every spec; SPECS names fewer. CAPABILITIES are those of the stand-in, which runs if there is no GPU.
SPECS ?= $(sort $(shell find tests -name '*_spec.lua'))
CAPABILITIES ?= 9.0
TEST_JOBS ?= $(shell nproc)

test: all
	@GPUTILE_VERIFY=1 GPUTILE_CACHE='$(CURDIR)/build/cache' \
	  $(LUA) tests/runner.lua $(TEST_JOBS) '$(CAPABILITIES)' $(SPECS)

# The front end under Lua 5.5, in a tree of its own. LUA_55 is that interpreter.
LUA_55 ?= lua5.5
SPECS_55 ?= $(wildcard tests/front/*_spec.lua tests/rules/*_spec.lua) tests/fuzz/fuzz_spec.lua \
  tests/cli/interpreter_spec.lua tests/cli/prompt_spec.lua tests/module/requirements_spec.lua tests/module/host_spec.lua

test-5.5:
	@$(call copy_tree,build/5.5)
	@[ ! -d build/standin ] || { mkdir -p build/5.5/build && cp -au build/standin build/5.5/build; }
	@$(MAKE) -s -C build/5.5 test LUA='$(LUA_55)' LUA_VERSION=5.5 CFLAGS=-O0 LOOP_CFLAGS= CAPABILITIES= SPECS='$(SPECS_55)'

# make fuzz tries new seeds for FUZZ_SECONDS, on the stand-in if there is no GPU. docs/trust.md has more.
FUZZ_SEED ?= $(shell date +%s)000
FUZZ_SECONDS ?= 300

fuzz: all
	@export GPUTILE_VERIFY=1 GPUTILE_CACHE='$(CURDIR)/build/cache'; seed=$(FUZZ_SEED); \
	  build/gputile -e 'os.exit(gpu.devices()[1].id ~= "cpu")' || standin=tests/standin/run; \
	  $(LUA) tests/fuzz/run.lua scalars $$seed 10000 && \
	  GPUTILE_DEVICE=cpu $(LUA) tests/fuzz/run.lua numbers $$seed 10000 && \
	  GPUTILE_DEVICE=cpu $(LUA) tests/fuzz/run.lua edges $$seed 500 && \
	  GPUTILE_DEVICE=cpu $(LUA) tests/fuzz/run.lua fusion $$seed 2000 $(TEST_JOBS) && \
	  $$standin $(LUA) tests/fuzz/run.lua tiles $$seed 1000000 $(TEST_JOBS) $(FUZZ_SECONDS)

.PHONY: test test-5.5 fuzz
