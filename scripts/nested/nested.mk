# Tests in an emulated machine that has KVM and cgroup v2, for hosts that lack them. The targets need root.
CACHE := $(or $(COPPICE_CACHE),$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/coppice)
NESTED = scripts/nested/run.sh $(BUILD)/nested $(CURDIR) $(abspath $(BUILD)) $(CACHE)
NESTED_PYTEST = COPPICE_BINARY=$(COPPICE_BINARY) COPPICE_CACHE=$(CACHE) $(PYTHON) -m pytest -v

.PHONY: test-kernels e2e-nested e2e-firecracker fill-cache

# The machine has no network, so a server here first fetches whatever one there will need.
fill-cache: $(BUILD)/coppice $(VENV)/.dev | $(SETUP)/images $(SETUP)/microvm
	PYTHONPATH=scripts $(PYTHON) scripts/nested/fill_cache.py

e2e-nested: fill-cache
	$(NESTED) -- env $(NESTED_PYTEST) $(or $(ARGS),tests/e2e/isolation/test_limits.py)

test-kernels: fill-cache
	@mkdir -p $(BUILD)/nested
	$(NESTED) -- env COPPICE_CACHE=$(CACHE) PYTHONPATH=scripts $(PYTHON) tests/e2e/two_kernels.py save >$(BUILD)/nested/console
	PYTHONPATH=scripts $(PYTHON) tests/e2e/two_kernels.py resume <$(BUILD)/nested/console

ifneq ($(filter e2e-firecracker,$(MAKECMDGOALS)),)
ifeq ($(wildcard $(FIRECRACKER)),)
$(error name a Firecracker binary: make e2e-firecracker FIRECRACKER=FILE)
endif
endif

e2e-firecracker: fill-cache
	install -D $(FIRECRACKER) $(BUILD)/nested/bin/firecracker
	$(NESTED) -- env PATH=$(abspath $(BUILD))/nested/bin:/usr/sbin:/usr/bin $(NESTED_PYTEST) \
		--engine microvm --firecracker --core $(or $(ARGS),tests/e2e)
