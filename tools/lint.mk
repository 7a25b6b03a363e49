# Each check is a goal of its own, so that -j spreads them and one can be run alone: make lint/tidy/src/cli/main.c

FIND = $(sort $(shell find $(wildcard src lua kernels tests bench examples tools) -type f \( $(1) \)))
LINT_C = $(call FIND,-name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')
LINT_LUA = $(call FIND,-name '*.lua')
TIDY_CHECKS := $(addprefix lint/tidy/,$(filter %.c %.cpp,$(LINT_C)))
LINT_CHECKS := lint/clang-format lint/stylua lint/luacheck lint/types lint/includes $(TIDY_CHECKS)

lint: $(LINT_CHECKS)
	@echo "$(words $^) checks passed"

lint/clang-format:
	@clang-format --dry-run -Werror $(LINT_C)

lint/stylua:
	@$(LUA) tools/stylua.lua --check $(LINT_LUA)

lint/luacheck:
	@luacheck --quiet --no-color $(LINT_LUA) rocks/*.rockspec
	@$(LUA) tools/portable.lua $(LINT_LUA)

lint/types:
	@lua-language-server --check=. --checklevel=Warning

lint/includes:
	@$(LUA) tools/includes.lua $(filter-out src/gputile.h %.cuh,$(filter src/%,$(LINT_C)))

$(TIDY_CHECKS): lint/tidy/%:
	@clang-tidy --quiet $* -- $(if $(filter %.c,$*),$(ALL_CFLAGS),$(subst =c11,=c++17,$(ALL_CFLAGS))) -fno-caret-diagnostics

format:
	clang-format -i $(LINT_C)
	$(LUA) tools/stylua.lua $(LINT_LUA)

.PHONY: lint format $(LINT_CHECKS)
