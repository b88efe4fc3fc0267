# Set-up on demand. Each target is a stamp that stands for something installed.
SETUP := $(BUILD)/setup
VENV := $(BUILD)/venv
PYTHON := $(VENV)/bin/python
PIP_INSTALL := $(PYTHON) -m pip install --quiet --disable-pip-version-check
WEB_MODULES := web/node_modules/.installed
E2E_MODULES := tests/e2e/node_modules/.installed

$(addprefix $(SETUP)/,build python released unit fuzz images microvm browser package package-tests lint): scripts/setup.sh
	@scripts/setup.sh $(@F)
	@mkdir -p $(@D) && touch $@

$(VENV)/.sdk: scripts/requirements.txt | $(SETUP)/python
	/usr/bin/python3 -m venv $(VENV)
	$(PIP_INSTALL) -r $<
	@touch $@

# Older releases of E2B's Python SDK, and other clients, each in an environment of its own.
CLIENTS := $(patsubst tests/e2e/%.txt,$(BUILD)/%/.installed,$(wildcard tests/e2e/clients/*.txt))
$(BUILD)/clients/%/.installed: tests/e2e/clients/%.txt $(VENV)/.sdk
	/usr/bin/python3 -m venv --clear --without-pip $(@D)
	$(PYTHON) -m pip --python $(@D)/bin/python install --quiet --disable-pip-version-check -r $<
	@touch $@

$(VENV)/.dev: scripts/requirements-dev.txt $(VENV)/.sdk
	$(PIP_INSTALL) -r $<
	@touch $@

%/node_modules/.installed: %/package-lock.json | $(SETUP)/build
	cd $* && npm ci --ignore-scripts --no-audit --no-fund --loglevel=error
	@touch $@
