# The native test programs. pytest builds and runs them: see conftest.py.
ROOT := ..
PYTHON ?= python3
OUT := $(ROOT)/build/native
FLAGS := -std=c++17 -I$(ROOT) -pthread -ffp-contract=off \
	-Wall -Wextra -Wconversion -Wshadow -Werror
CHECKED := -Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
RACE_CHECKED := -O1 -g1 -fsanitize=thread

objects = $(patsubst $(ROOT)/%.cc,$(OUT)/%.o,$(wildcard $(addprefix $(ROOT)/,$(1))))
# Compiled as one, a folder's files take a third of the time. So their private names must differ.
units = $(patsubst %,$(OUT)/%/unit.o,$(1))
VANS := $(call objects,transports/*.cc) $(call units,$(addprefix transports/,tcp shm rdma))
CODING := $(call objects,ps_core/kernels/*.cc ps_core/coding/result_memory.cc) \
	$(call units,ps_core/coding)
CORE := $(call objects,ps_core/*.cc) $(call units,$(addprefix ps_core/,control data watch)) \
	$(CODING) $(VANS)
MODULE := $(CORE) $(call units,ps_core/binding)
RACE_MODULE := $(patsubst $(OUT)/%,$(OUT)/thread/%,$(MODULE))
KERNELS := $(wildcard $(ROOT)/ps_core/kernels/*.cc) ps_core/run_kernels.cc
KERNEL_HEADERS := $(wildcard $(ROOT)/ps_core/kernels/*.h)
CONFORMANCE := $(VANS) $(call objects,tests/transports/conformance.cc)
VERBS := $(call objects,transports/verbs/*.cc)
FABRIC := $(call objects,transports/fabric/*.cc)
CHOICES := $(VANS) $(call objects,transports/verbs/ports.cc transports/fabric/domains.cc \
	$(addprefix tests/transports/,choices.cc striping.cc hmac.cc))
POLICIES := $(CORE) $(call objects,tests/ps_core/policies.cc tests/ps_core/custody.cc)
DECODERS := $(CODING) $(call objects,transports/pool.cc transports/system.cc \
	tests/ps_core/decoders.cc)

$(OUT)/conformance: $(CONFORMANCE) | $(OUT)/_van_verbs.so $(OUT)/_van_fabric.so
$(OUT)/choices: $(CHOICES)
$(OUT)/policies: $(POLICIES)
$(OUT)/decoders: $(DECODERS)
$(OUT)/conformance $(OUT)/choices $(OUT)/policies $(OUT)/decoders:
	$(CXX) $(FLAGS) $(CHECKED) $^ -lgtest -lgtest_main -ldl -o $@

$(OUT)/_van_verbs.so: $(VERBS)
	$(CXX) $(FLAGS) $(CHECKED) -shared -Wl,-z,defs $^ -libverbs -o $@
$(OUT)/_van_fabric.so: $(FABRIC)
	$(CXX) $(FLAGS) $(CHECKED) -shared -Wl,-z,defs $^ -lfabric -o $@

# The Python module, for tests/sanitized.py.
$(OUT)/_core_address.so: $(MODULE)
	$(CXX) $(FLAGS) $(CHECKED) -shared $^ -ldl -o $@
$(OUT)/_core_thread.so: $(RACE_MODULE)
	$(CXX) $(FLAGS) $(RACE_CHECKED) -shared $^ -ldl -o $@

# Preloaded into Python too, so without the sanitizers.
$(OUT)/strict_fabric.so: transports/strict_fabric.cc
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -O1 -fPIC -shared $< -ldl -o $@

$(OUT)/%.o: $(ROOT)/%.cc
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(CHECKED) -fPIC -MMD -MP -c $< -o $@

$(OUT)/thread/%.o: $(ROOT)/%.cc
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(RACE_CHECKED) -fPIC -MMD -MP -c $< -o $@

# The fuzzers replace result_memory.cc.
define unit
	@mkdir -p $(@D)
	printf '#include "%s"\n' $(filter-out %/result_memory.cc,$(wildcard $(ROOT)/$*/*.cc)) | \
		$(CXX) $(FLAGS) $(1) -fPIC -MMD -MP -MF $(@:.o=.d) -x c++ -c - -o $@
endef
.SECONDEXPANSION:
$(OUT)/thread/%/unit.o: $$(wildcard $(ROOT)/$$*/*.cc)
	$(call unit,$(RACE_CHECKED))
$(OUT)/%/unit.o: $$(wildcard $(ROOT)/$$*/*.cc)
	$(call unit,$(CHECKED))

# The sanitizers would take minutes over the sum kernels, which have tests of their own.
$(OUT)/ps_core/kernels/sum_%.o: CHECKED := -O0
$(OUT)/thread/ps_core/kernels/sum_%.o: RACE_CHECKED := -O0
# Most of the binding is pybind11's templates, which are slow to optimise.
PYBIND = -fvisibility=hidden -O0 $(subst -I,-isystem,$(shell $(PYTHON) -m pybind11 --includes))
$(OUT)/ps_core/binding/%.o: CHECKED += $(PYBIND)
$(OUT)/thread/ps_core/binding/%.o: RACE_CHECKED += $(PYBIND)

# Optimised as in the package, since that is the code whose bits matter.
$(OUT)/kernels-x86_64 $(OUT)/kernels-aarch64: $(OUT)/kernels-%: $(KERNELS) $(KERNEL_HEADERS)
	@mkdir -p $(@D)
	$*-linux-gnu-g++ $(FLAGS) -O2 -static $(KERNELS) -o $@

include fuzz/fuzz.mk
-include $(shell find $(OUT) -name '*.d' 2>/dev/null)
