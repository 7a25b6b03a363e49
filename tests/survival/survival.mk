# make sanitize and make fuzz-readers, which docs/trust.md describes. Each builds in a copy of the tree under build/, so
# that the specs find an instrumented build/ where they expect the usual one.

TREE := Makefile .busted LICENSE README.md bench docs examples kernels lua rocks src tests tools
copy_tree = mkdir -p $(1) && cd $(1) && rm -rf $(TREE) && cd $(CURDIR) && cp -a $(TREE) $(1)

# The specs' C host. It is linked so that it sees, and can refuse, each of gputile's own allocations.
WRAPPED := malloc calloc realloc aligned_alloc posix_memalign strdup free
build/survivor: tests/survival/survivor.c build/libgputile.a
	$(CC) $(ALL_CFLAGS) $(LDFLAGS) $(WRAPPED:%=-Wl,--wrap=%) -o $@ $^ $(LUA_LIBS) $(LIBS)

build/cache_user: tests/survival/cache.c $(addprefix build/obj/,runtime/cache.o base/arena.o base/error.o)
	$(CC) $(ALL_CFLAGS) $(LDFLAGS) -o $@ $^ $(LIBS)

test: build/survivor build/cache_user

# ---- The specs under sanitizers. Any report fails the run, even from a process whose output a spec ignores.

SANITIZE_FLAGS := -O1 -g1 -fno-omit-frame-pointer -fno-sanitize-recover=all
SANITIZE_address := address,undefined
SANITIZE_thread := thread
# The specs of installing build a tree of their own, and those of the stand-in run none of gputile's code.
SPECS_address = $(filter-out tests/install/% tests/standin/%,$(SPECS))
# Those with several states, or many blocks on the CPU. The stand-in puts TSan's hooks to a use of its own.
# processes_spec counts threads, of which TSan adds one, and starts them after a fork, which TSan does not allow.
SPECS_thread = $(filter-out %/processes_spec.lua, \
  $(filter %/host_spec.lua %/together_spec.lua tests/arrays/% tests/cpu/% tests/kernels/%,$(SPECS)))

sanitize: sanitize-address sanitize-thread

sanitize-address sanitize-thread: sanitize-%:
	@$(call copy_tree,build/$*)
	@cd build/$* && tests/survival/sanitized $(SANITIZE_$*) \
	  $(MAKE) -s test CFLAGS='$(SANITIZE_FLAGS) -fsanitize=$(SANITIZE_$*)' LDFLAGS=-fsanitize=$(SANITIZE_$*) LOOP_CFLAGS= \
	  SPECS='$(SPECS_$*)' $(if $(filter thread,$*),CAPABILITIES=)

# ---- libFuzzer, on each of READERS in turn. An input that fails is left in build/fuzz. Leaks are sought at exit alone,
# since Lua holds memory from one input to the next.

READERS ?= npy safetensors npz csv safetensors.index.json bundle
READER_SECONDS ?= 1200
FUZZ_FLAGS := -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all

build/fuzz_reader: tests/survival/fuzz_reader.c build/libgputile.a
	$(CC) $(ALL_CFLAGS) -fsanitize=fuzzer -o $@ $^ $(LUA_LIBS) $(LIBS)

build/obj/files/%.o build/obj/module/%.o build/obj/runtime/bundle/%.o: ALL_CFLAGS += $(COVERAGE)
# RapidJSON finds that its buffer is not yet made by adding to a null pointer.
build/obj/files/json.o: ALL_CFLAGS += -fno-sanitize=pointer-overflow

build/fuzz_bundle: tests/survival/fuzz_bundle.c build/libgputile.a
	$(CC) $(ALL_CFLAGS) -fsanitize=fuzzer -o $@ $^ $(LUA_LIBS) $(LIBS)

fuzz-readers: build/gputile
	@$(call copy_tree,build/fuzz)
	@$(MAKE) -s -C build/fuzz CC=clang CFLAGS='$(FUZZ_FLAGS)' LOOP_CFLAGS=-O0 \
	  COVERAGE=-fsanitize=fuzzer-no-link build/fuzz_reader build/fuzz_bundle
	@mkdir -p build/fuzz/shards && cp tests/files/fixtures/*.safetensors build/fuzz/shards
	@cd build/fuzz && for reader in $(filter-out bundle,$(READERS)); do \
	  mkdir -p $$reader && cp tests/files/fixtures/*.$$reader $$reader && \
	  READER=$$reader build/fuzz_reader -max_total_time=$(READER_SECONDS) -max_len=2048 -timeout=60 -malloc_limit_mb=256 \
	    -detect_leaks=0 -dict=tests/survival/readers.dict -print_final_stats=1 $$reader || exit; \
	done
ifneq ($(filter bundle,$(READERS)),)
	@mkdir -p build/fuzz/bundle && build/gputile tests/survival/bundle_seed.lua build/fuzz/bundle/seed
	@cd build/fuzz && build/fuzz_bundle -max_total_time=$(READER_SECONDS) -max_len=16384 -timeout=60 -print_final_stats=1 bundle
endif

.PHONY: sanitize sanitize-address sanitize-thread fuzz-readers

# ---- The library and the examples on a GPU, under NVIDIA's compute-sanitizer. Use -j.

SPECS_gpu := $(wildcard tests/arrays/[ael]*_spec.lua tests/kernels/*_spec.lua tests/examples/[gps]*_spec.lua) \
  tests/examples/examples_spec.lua tests/lower/memory_spec.lua tests/lower/textures_spec.lua

sanitize-gpu: $(foreach tool,memcheck racecheck,$(SPECS_gpu:%=compute-sanitizer/$(tool)/%))

compute-sanitizer/%: all
	@output=$$(GPUTILE_CACHE='$(CURDIR)/build/cache' compute-sanitizer --tool $(word 2,$(subst /, ,$@)) \
	  --error-exitcode 1 --require-cuda-init no $(LUA) "$$(command -v busted)" -o plainTerminal --lazy \
	  --filter=' on cuda:%d' tests/$(word 2,$(subst /tests/, ,$@)) 2>&1) || { echo "$$output"; exit 1; }; \
	  echo "$* $$(echo "$$output" | grep -E 'success|SUMMARY' | xargs)"

.PHONY: sanitize-gpu
