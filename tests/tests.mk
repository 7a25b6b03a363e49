# make test runs every spec; SPECS names fewer. CAPABILITIES are those of the stand-in, which runs if there is no GPU.
SPECS ?= $(sort $(shell find tests -name '*_spec.lua'))
CAPABILITIES ?= 9.0
TEST_JOBS ?= $(shell nproc)

test: all build/toy/gpu.so
	@GPUTILE_VERIFY=1 GPUTILE_CACHE='$(CURDIR)/build/cache' \
	  $(LUA) tests/runner.lua $(TEST_JOBS) '$(CAPABILITIES)' $(SPECS)

# The module with a second back end.
build/toy/gpu.so: tests/runtime/toy.c $(filter-out build/obj/module/backends.o,$(OBJECTS))
	@mkdir -p $(@D)
	$(CC) $(ALL_CFLAGS) $(LDFLAGS) -shared -Wl,-z,nodelete -o $@ $^ $(LIBS)

# The front end under Lua 5.5, in a tree of its own. LUA_55 is that interpreter.
LUA_55 ?= lua5.5
SPECS_55 ?= $(wildcard tests/front/*_spec.lua tests/rules/*_spec.lua) tests/fuzz/fuzz_spec.lua \
  tests/cli/interpreter_spec.lua tests/cli/prompt_spec.lua tests/module/requirements_spec.lua tests/module/host_spec.lua

test-5.5:
	@$(call copy_tree,build/5.5)
	@[ ! -d build/standin ] || { mkdir -p build/5.5/build && cp -au build/standin build/5.5/build; }
	@$(MAKE) -s -C build/5.5 test LUA='$(LUA_55)' LUA_VERSION=5.5 CFLAGS=-O0 LOOP_CFLAGS= CAPABILITIES= SPECS='$(SPECS_55)'

# Mesa's Vulkan for the CPU, with shaderc and the validation layer. Those of Debian 12 are too old.
lavapipe: build/lavapipe/layers
build/lavapipe/layers:
	micromamba create -q -y -p '$(CURDIR)/build/lavapipe' -c conda-forge mesa-lavapipe=26.2 shaderc vulkan-validation-layers
	mkdir $@ && sed 's|"libVk|"../lib/libVk|' $(@D)/share/vulkan/explicit_layer.d/*validation.json >$@/validation.json

# The specs of devices, on lavapipe. It compiles slowly, so by default it runs a sample.
VULKAN_SPECS ?= $(patsubst %,tests/%_spec.lua,fuzz/fuzz vulkan/device vulkan/math rules/indices kernels/small_matmul \
  $(addprefix lower/,memory pairs f8 numbers excerpts textures) $(addprefix tile/,operations memory parts) ir/numbers \
  $(addprefix runtime/,devices messages graphs streams ending together tuning) front/format front/elements \
  $(addprefix module/,arrays views kernel random))
test-vulkan: all lavapipe
	@GPUTILE_VERIFY=1 $(LUA) tests/runner.lua $(TEST_JOBS) lavapipe $(VULKAN_SPECS)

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

.PHONY: test test-5.5 lavapipe test-vulkan fuzz
