# `make demo` and `make test` install whatever they need. Everything built lands in $(BUILD).
BUILD ?= build
CFLAGS ?= -O2 -g
MAKEFLAGS += -j$(shell nproc) --no-print-directory

PACKAGES := libwebsockets libuv libcjson sqlite3 libseccomp libcrypto libarchive zlib
WARNINGS := -Wall -Wextra -Werror -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wformat=2 -Wvla \
	-Wno-format-truncation
LANGUAGE := -std=c17 -D_GNU_SOURCE -Iinclude -Iserver
COMPILE = $(CC) $(LANGUAGE) $(WARNINGS) $(CFLAGS) -fPIE -fstack-protector-strong -ffunction-sections \
	-fdata-sections -Wa,-I$(BUILD) -MMD -MP
LIBRARIES = $(shell pkg-config --libs $(PACKAGES)) -lhttp_parser -pthread
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer

sources = $(sort $(shell find $(1) -name '*.c' 2>/dev/null))
objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(1))
sanitized = $(patsubst %.c,$(BUILD)/sanitized/%.o,$(1))
# The objects of a source file that embeds other files, in both builds.
embedder = $(call objects,$(1)) $(call sanitized,$(1))

# The agent and the holder are static programs of their own, carried inside the server.
BASE := $(addprefix server/base/,buffer.c error.c fs.c memory.c)
AGENT := $(call sources,server/agent)
HOLDER := $(call sources,server/engine/process/holder)
HOLDER_SHARES := $(call sources,server/engine/process/shared)
SERVER := $(filter-out $(AGENT) $(HOLDER),$(call sources,server))
UNIT := $(call sources,tests/unit) $(filter-out server/cli/main.c,$(SERVER))

.PHONY: all unit clean
all: $(BUILD)/coppice

$(BUILD)/coppice: $(call objects,$(SERVER))
	$(CC) $(CFLAGS) $(LDFLAGS) -pie -Wl,-z,relro,-z,now -o $@ $^ $(LIBRARIES)

$(BUILD)/coppice-agent: $(call objects,$(AGENT) $(BASE))
	$(CC) -static -s -Wl,--gc-sections -o $@ $^

$(BUILD)/coppice-holder: $(call objects,$(HOLDER) $(HOLDER_SHARES) $(BASE))
	$(CC) -static-pie -Wl,--gc-sections,--strip-debug -o $@ $^ -lz

$(BUILD)/unit-tests: $(call sanitized,$(UNIT))
	$(CC) $(SANITIZE) -o $@ $^ $(LIBRARIES) -lcriterion

$(BUILD)/obj/%.o: %.c
	@mkdir -p $(@D)
	@echo "CC $<"
	@$(COMPILE) -c -o $@ $<

$(BUILD)/sanitized/%.o: %.c
	@mkdir -p $(@D)
	@echo "CC $< (sanitized)"
	@$(COMPILE) -O1 $(SANITIZE) -c -o $@ $<

$(call embedder,server/engine/process/programs.c): $(BUILD)/coppice-agent $(BUILD)/coppice-holder
$(call embedder,server/image/bootstrap.c): $(addprefix server/image/,bootstrap.sh customize.sh packages.txt)

unit: $(BUILD)/unit-tests
	$(BUILD)/unit-tests

clean:
	rm -rf $(BUILD)

-include $(shell find $(BUILD)/obj $(BUILD)/sanitized -name '*.d' 2>/dev/null)
