# `make demo` and `make test` install whatever they need. Everything built lands in $(BUILD).
BUILD ?= build
PREFIX ?= /usr/local
CFLAGS ?= -O2 -g
MAKEFLAGS += -j$(shell nproc) --no-print-directory

PACKAGES := libwebsockets libuv libcjson sqlite3 libseccomp libssl libcrypto libarchive zlib libgit2
WARNINGS := -Wall -Wextra -Werror -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wformat=2 -Wvla \
	-Wno-format-truncation
LLHTTP_HEADERS := /usr/share/include/llhttp
LANGUAGE := -std=c17 -D_GNU_SOURCE -Iinclude -Iserver -isystem $(LLHTTP_HEADERS)
EMBEDDED = $(BUILD)
COMPILE = $(CC) $(LANGUAGE) $(WARNINGS) $(CFLAGS) -fPIE -fstack-protector-strong -ffunction-sections \
	-fdata-sections -Wa,-I$(EMBEDDED) -MMD -MP
LIBRARIES = $(shell pkg-config --libs $(PACKAGES)) -L$(BUILD)/llhttp -lllhttp -lslirp -lresolv -pthread
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer

sources = $(sort $(shell find $(1) -name '*.c' 2>/dev/null))
objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(1))
sanitized = $(patsubst %.c,$(BUILD)/sanitized/%.o,$(1))
instrumented = $(patsubst %.c,$(BUILD)/instrumented/%.o,$(1))
# The objects of a source file that embeds other files, in every build.
embedder = $(call objects,$(1)) $(call sanitized,$(1)) $(call instrumented,$(1))

# Each folder of server/programs is a program that the server carries inside itself. All but the query's are static.
PROCESS_SHARED := server/engine/process/shared
BASE := $(addprefix server/base/,buffer.c descriptors.c error.c fs.c memory.c pairs.c table.c)
AGENT := $(call sources,server/programs/agent)
ZYGOTE_SHARES := $(call sources,$(PROCESS_SHARED)) server/base/index.c server/volume/version.c
ZYGOTE := $(call sources,server/programs/zygote) $(ZYGOTE_SHARES)
FILES := $(call sources,server/programs/files server/volume) $(addprefix $(PROCESS_SHARED)/kernel/,maps.c procfs.c)
SUPERVISOR := $(call sources,server/programs/supervisor) server/base/text.c \
	$(addprefix $(PROCESS_SHARED)/kernel/,procfs.c landlock.c loopback.c outermost.c)
INIT := $(call sources,server/programs/init server/engine/overlay)
QUERY := $(call sources,server/programs/query) server/base/json_text.c server/base/text.c
SERVER := $(filter-out server/programs/%,$(call sources,server))
UNIT := $(call sources,tests/unit) $(filter-out server/cli/main.c,$(SERVER))

WEB := $(addprefix $(BUILD)/web/,index.html app.js app.css)

.PHONY: all demo run test test-quick unit e2e e2e-sanitized fixtures soak bench install deb test-service clean
.DELETE_ON_ERROR:
all: $(BUILD)/coppice

include scripts/setup.mk scripts/lint.mk scripts/fuzz.mk scripts/nested/nested.mk

$(BUILD)/coppice: $(call objects,$(SERVER))
	@echo "LD $@"
	@$(CC) $(CFLAGS) $(LDFLAGS) -pie -Wl,-z,relro,-z,now -o $@ $^ $(LIBRARIES)

# Debian 12 and Ubuntu 24.04 package only llhttp's source. Elsewhere this folder stays empty.
$(BUILD)/coppice $(BUILD)/sanitized/coppice $(BUILD)/unit-tests $(FUZZ_TARGETS:%=$(BUILD)/fuzz/%): | $(BUILD)/llhttp/.built
$(BUILD)/llhttp/.built: | $(SETUP)/build
	@mkdir -p $(@D) && cd $(@D) && if [ -e /usr/share/llhttp/llhttp.c ]; then \
		$(CC) -O2 -fPIE -I$(LLHTTP_HEADERS) -c /usr/share/llhttp/*.c && $(AR) rcs libllhttp.a *.o; fi
	@touch $@

$(BUILD)/coppice-agent: $(call objects,$(AGENT) $(BASE))
	@echo "LD $@"
	@$(CC) -static -s -Wl,--gc-sections -o $@ $^

$(BUILD)/coppice-init: $(call objects,$(INIT) $(BASE))
	@echo "LD $@"
	@$(CC) -static -s -Wl,--gc-sections -o $@ $^

$(BUILD)/coppice-zygote: $(call objects,$(ZYGOTE) $(BASE))
	@echo "LD $@"
	@$(CC) -static-pie -Wl,--gc-sections,--strip-debug -o $@ $^ -lz

$(BUILD)/coppice-supervisor: $(call objects,$(SUPERVISOR) $(BASE))
	@echo "LD $@"
	@$(CC) -static-pie -s -Wl,--gc-sections -o $@ $^

$(BUILD)/coppice-files: $(call objects,$(FILES) $(BASE))
	@echo "LD $@"
	@$(CC) -static-pie -Wl,--gc-sections,--strip-debug -o $@ $^ -lz -pthread

$(BUILD)/coppice-query: $(call objects,$(QUERY) $(BASE))
	@echo "LD $@"
	@$(CC) $(CFLAGS) $(LDFLAGS) -pie -s -Wl,--gc-sections -o $@ $^ $(shell pkg-config --libs sqlite3 libcjson)

$(BUILD)/openssl-random.so: server/programs/openssl_random/provider.c | $(SETUP)/build
	@echo "LD $@"
	@$(CC) $(LANGUAGE) $(WARNINGS) -Os -fPIC -ffreestanding -fno-stack-protector -shared -nostdlib -s \
		-Wl,-z,noseparate-code,-z,norelro,-z,defs -o $@ $<

$(BUILD)/unit-tests: $(call sanitized,$(UNIT))
	@echo "LD $@"
	@$(CC) $(SANITIZE) -o $@ $^ $(LIBRARIES) -lcriterion

$(BUILD)/sanitized/coppice: $(call sanitized,$(SERVER) tests/sanitized/options.c)
	@echo "LD $@"
	@$(CC) $(SANITIZE) -o $@ $^ $(LIBRARIES)

$(BUILD)/obj/%.o: %.c | $(SETUP)/build
	@mkdir -p $(@D)
	@echo "CC $<"
	@$(COMPILE) -c -o $@ $<

$(BUILD)/sanitized/%.o: %.c | $(SETUP)/build $(SETUP)/unit
	@mkdir -p $(@D)
	@echo "CC $< (sanitized)"
	@$(COMPILE) -O1 $(SANITIZE) -c -o $@ $<

$(BUILD)/web/app.js $(BUILD)/web/app.css &: web/build.mjs $(shell find web/src db/examples) $(WEB_MODULES)
	node $< $(BUILD)/web

$(BUILD)/web/index.html: web/index.html
	@install -D -m 644 $< $@

CARRIED := $(addprefix coppice-,agent zygote supervisor files)
$(call embedder,server/engine/process/programs.c): $(addprefix $(BUILD)/,$(CARRIED))
# Static programs cannot have the sanitizers' libraries, so the sanitized server's trap at undefined behaviour.
$(call sanitized,server/engine/process/programs.c): private EMBEDDED = $(BUILD)/trapping
$(call sanitized,server/engine/process/programs.c): $(BUILD)/trapping/.built
$(BUILD)/trapping/.built: $(addprefix $(BUILD)/,$(CARRIED))
	@$(MAKE) BUILD=$(@D) SETUP=$(SETUP) CFLAGS='-O1 -fsanitize=undefined -fsanitize-undefined-trap-on-error' \
		$(addprefix $(@D)/,$(CARRIED))
	@touch $@

$(call embedder,server/engine/microvm/machine/assets.c): $(BUILD)/coppice-init server/engine/microvm/machine/assets.sh
$(call embedder,server/image/bootstrap.c server/image/recipe.c): $(wildcard server/image/stock/*.*)
$(call embedder,server/core/build/script.c): server/core/build/steps.sh
$(call embedder,server/core/hooks/hooks.c): $(BUILD)/openssl-random.so \
	$(wildcard $(addprefix server/core/hooks/*.,sh cjs))
$(call embedder,server/api/e2b/control/logs.c): server/api/e2b/control/logs.sql
$(call embedder,server/api/page/page.c): $(WEB)
$(call embedder,server/store/query.c): $(BUILD)/coppice-query
$(call embedder,server/store/migrations.c): $(wildcard db/*.sql)
$(call embedder,server/store/trail.c): $(wildcard db/audit/*.sql)
$(call embedder,server/cli/manual.c): server/cli/completion.sh
$(call embedder,server/core/code/contexts.c): $(wildcard server/core/code/kernels/*.*)
$(call embedder,server/demo/search.c): $(wildcard server/demo/repository/*.py)

export COPPICE_BINARY ?= $(abspath $(BUILD)/coppice)

run: $(BUILD)/coppice
	$(BUILD)/coppice serve

demo: $(BUILD)/coppice $(VENV)/.sdk $(WEB_MODULES)
	@$(PYTHON) scripts/demo.py

# Two benchmarks compare with the last release, and tests read what it stores. Name a ready binary of it to save building one.
RELEASED_COMMIT := 1352bdad4f531540c74811f33ff9c4ee5eb825d7
export COPPICE_RELEASED_BINARY ?= $(BUILD)/released/coppice
COMPARES = $(if $(findstring --only,$(ARGS)),$(filter %ordinary-work %fan-out-released,$(ARGS)),all)

$(BUILD)/released/coppice: | $(SETUP)/build $(SETUP)/python $(SETUP)/released
	rm -rf $(@D) && mkdir -p $(@D)/source
	git archive --output $(@D)/source/tree.tar $(RELEASED_COMMIT)
	tar -xf $(@D)/source/tree.tar -C $(@D)/source
	$(MAKE) -C $(@D)/source BUILD=build build/coppice
	mv $(@D)/source/build/coppice $@ && rm -rf $(@D)/source

# For example: make bench ARGS='--only many-files --only ordinary-work'
bench: $(BUILD)/coppice $(VENV)/.dev $(if $(COMPARES),$(COPPICE_RELEASED_BINARY)) | $(SETUP)/browser $(SETUP)/microvm
	@PYTHONPATH=scripts $(PYTHON) -m bench $(ARGS)

# Most tests wait more than they compute.
SIDE_BY_SIDE := --numprocesses 2 --dist loadfile

test: unit
	@$(MAKE) fuzz-briefly
	@$(MAKE) e2e ARGS='$(SIDE_BY_SIDE)'
	@$(MAKE) e2e-sanitized ARGS='$(SIDE_BY_SIDE) --core'
	@$(MAKE) e2e-sanitized ARGS='$(SIDE_BY_SIDE) --engine microvm --core'

test-quick: unit
	@$(MAKE) e2e ARGS='$(SIDE_BY_SIDE) --core -m "not slow"'

unit: $(BUILD)/unit-tests
	$(BUILD)/unit-tests

# For example: make e2e ARGS='-k dashboard'
e2e: $(BUILD)/coppice
e2e-sanitized: $(BUILD)/sanitized/coppice
e2e-sanitized: export COPPICE_BINARY = $(abspath $(BUILD)/sanitized/coppice)
e2e e2e-sanitized: $(COPPICE_RELEASED_BINARY) $(VENV)/.dev $(CLIENTS) $(E2E_MODULES) | $(SETUP)/browser $(SETUP)/images $(SETUP)/microvm \
	$(SETUP)/package $(SETUP)/package-tests
	$(PYTHON) -m pytest tests/e2e $(ARGS)

# As root, after a stored format's version was raised.
fixtures: $(BUILD)/coppice $(VENV)/.dev | $(SETUP)/images $(SETUP)/microvm
	for engine in process microvm; do PYTHONPATH=scripts $(PYTHON) tests/e2e/stored_data.py $$engine || exit; done

# For example: make soak ARGS='--rounds 20 --seed 7 --full-disk'
soak: $(BUILD)/coppice $(BUILD)/unit-tests $(VENV)/.dev $(E2E_MODULES)
	VOLUME_ROUNDS=1000 $(BUILD)/unit-tests --filter 'volume/*'
	@$(MAKE) fuzz FUZZ_TARGETS=volume FUZZ_SECONDS=120
	PYTHONPATH=scripts $(PYTHON) tests/e2e/crashing.py $(ARGS)
	PYTHONPATH=scripts $(PYTHON) tests/e2e/restarting.py
	PYTHONPATH=scripts $(PYTHON) tests/e2e/restarting.py --engine microvm --rounds 40
	STRESS_SEEDS=$${STRESS_SEEDS:-1-20} $(PYTHON) -m pytest tests/e2e/files/test_exact_files.py tests/e2e/files/test_forked_tools.py
	SOAK=1 $(PYTHON) -m pytest tests/e2e/api/test_websocket.py -k ping_takes
	PYTHONPATH=scripts $(PYTHON) tests/e2e/branching.py

install: $(BUILD)/coppice
	@scripts/package/install.sh $< '$(PREFIX)' '$(DESTDIR)'

deb: $(BUILD)/coppice | $(SETUP)/package
	@scripts/package/deb.sh $< $(BUILD)/coppice.deb

# As root. The package is installed in an emulated machine, not on this host.
test-service: deb fill-cache | $(SETUP)/package-tests
	$(NESTED) /var/lib/dpkg -- tests/package/service.sh $(abspath $(BUILD))/coppice.deb $(CACHE)

clean:
	rm -rf $(BUILD)

-include $(shell find $(BUILD)/obj $(BUILD)/sanitized $(BUILD)/instrumented $(BUILD)/tidy -name '*.d' 2>/dev/null)
