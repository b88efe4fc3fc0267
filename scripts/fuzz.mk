# `make fuzz`. Each file of tests/fuzz/targets is a libFuzzer program. See docs/testing.md.
FUZZ_SECONDS ?= 20
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard tests/fuzz/targets/*.c)))
FUZZ_SANITIZE := $(SANITIZE) -fsanitize=fuzzer-no-link

# A target takes what it needs from one archive, which leaves out whatever would start a sandbox or reach a network.
FUZZED := $(filter-out server/cli/% server/engine/% server/host/egress/% server/image/%,$(SERVER)) $(ZYGOTE_SHARES) \
	server/cli/client/display.c $(addprefix server/cli/dockerfile/,commands.c copies.c stages.c syntax.c variables.c) \
	$(addprefix server/image/,archives.c cancel.c modes.c repack.c sources.c) \
	$(wildcard server/engine/*.c) \
	$(addprefix server/host/egress/,names.c packet.c policy.c resolver.c) \
	$(addprefix tests/fuzz/support/,confine.c input.c)

.PHONY: fuzz fuzz-briefly
fuzz: $(FUZZ_TARGETS:%=fuzz-for-a-time/%)
fuzz-briefly: $(FUZZ_TARGETS:%=fuzz-repeatably/%)

fuzz-for-a-time/%: $(BUILD)/fuzz/%
	@scripts/fuzz.sh $< $(FUZZ_SECONDS)

fuzz-repeatably/%: $(BUILD)/fuzz/%
	@scripts/fuzz.sh $<

$(BUILD)/fuzz/server: $(call instrumented,$(wildcard tests/fuzz/support/server_*.c))
$(BUILD)/fuzz/bundle: $(call instrumented,$(call sources,server/engine/overlay) server/image/unpack.c \
	$(addprefix server/engine/bundle/,bundle.c digest.c reader.c writer.c) \
	$(addprefix server/engine/process/,files/attributes.c migration/entries.c migration/unpack.c))
$(BUILD)/fuzz/agent: $(call instrumented,$(AGENT))
$(BUILD)/fuzz/agent: private FUZZ_LDFLAGS := -Wl,--wrap=_exit,--wrap=pthread_create,--wrap=__sanitizer_cov_8bit_counters_init
$(call instrumented,server/programs/agent/main.c): private FUZZ_CFLAGS := -Dmain=agent_main -Wno-missing-prototypes

$(FUZZ_TARGETS:%=$(BUILD)/fuzz/%): $(BUILD)/fuzz/%: $(call instrumented,tests/fuzz/targets/%.c) $(BUILD)/fuzz/fuzzed.a
	@echo "LD $@"
	@clang $(SANITIZE) -fsanitize=fuzzer $(FUZZ_LDFLAGS) -o $@ $(filter %.o,$^) $(filter %.a,$^) -Wl,--as-needed $(LIBRARIES)

$(BUILD)/fuzz/fuzzed.a: $(call instrumented,$(sort $(FUZZED)))
	@mkdir -p $(@D) && rm -f $@
	@$(AR) qcs --thin $@ $^

$(BUILD)/instrumented/%.o: %.c | $(SETUP)/build $(SETUP)/fuzz
	@mkdir -p $(@D)
	@echo "CC $< (instrumented)"
	@clang $(LANGUAGE) -O1 -gline-tables-only $(FUZZ_SANITIZE) $(FUZZ_CFLAGS) -I$(BUILD) -MMD -MP -c -o $@ $<
