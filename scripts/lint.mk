# `make lint`. clang-tidy is slow, so it runs once for each file and again only when that file or a header changes.
C_FILES = $(shell find server include tests -name node_modules -prune -o -name '*.[ch]' -print)
TIDY_STAMPS := $(patsubst %.c,$(BUILD)/tidy/%.ok,$(filter %.c,$(C_FILES)))
SHELL_FILES = .ci/run $(shell find scripts server tests -name node_modules -prune -o -name '*.sh' -print)
BIOME := web/node_modules/.bin/biome

.PHONY: lint lint-c lint-python lint-web lint-shell format
lint: lint-c lint-python lint-web lint-shell

lint-c: $(TIDY_STAMPS) | $(SETUP)/lint
	@clang-format --dry-run --Werror $(C_FILES)

$(BUILD)/tidy/%.ok: %.c $(wildcard .clang-tidy tests/.clang-tidy) | $(SETUP)/build $(SETUP)/unit $(SETUP)/lint
	@mkdir -p $(@D)
	@echo "TIDY $<"
	@$(CC) $(LANGUAGE) -MM -MP -MT $@ -MF $(@:.ok=.d) $<
	@clang-tidy --quiet $< -- $(LANGUAGE) -fno-caret-diagnostics
	@touch $@

lint-python: $(VENV)/.dev
	$(VENV)/bin/ruff check --quiet
	$(VENV)/bin/ruff format --quiet --diff
	$(VENV)/bin/mypy $(shell find scripts server -name '*.py')

lint-web: $(WEB_MODULES)
	$(BIOME) check --error-on-warnings
	web/node_modules/.bin/tsc --project web

lint-shell: | $(SETUP)/lint
	shellcheck $(SHELL_FILES)

format: $(VENV)/.dev $(WEB_MODULES) | $(SETUP)/lint
	@clang-format -i $(C_FILES)
	$(VENV)/bin/ruff check --quiet --select I --fix
	$(VENV)/bin/ruff format --quiet
	$(BIOME) check --write
