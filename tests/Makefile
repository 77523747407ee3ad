# Builds the native test programs into build/native. The fixture `native` in conftest.py calls it.
# By hand: make -C tests -j2 ../build/native/unit
ROOT := ..
PYTHON ?= python3
OUT := $(ROOT)/build/native
FLAGS := -std=c++17 -I$(ROOT) -pthread -ffp-contract=off -fopenmp-simd -fno-math-errno \
	-Wall -Wextra -Wconversion -Wshadow -Werror
LIBRARIES := -ldl -lssl -lcrypto
# Everything is built with CHECKED, except that the objects in $(OUT)/thread use RACE_CHECKED, and
# those in $(OUT)/fast use FAST.
CHECKED := -Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
# Under ThreadSanitizer, GCC takes a std::optional that is moved in a sort for uninitialized.
RACE_CHECKED := -O1 -g1 -fsanitize=thread -Wno-maybe-uninitialized
FAST := -O2 -g1

# $(call objects,PATTERNS) is one object for each source file that matches.
objects = $(patsubst $(ROOT)/%.cc,$(OUT)/%.o,$(wildcard $(addprefix $(ROOT)/,$(1))))
# $(call units,FOLDERS) is one object for each folder. Compiling a folder's files together takes
# a third of the time, but the private names in those files must differ.
units = $(patsubst %,$(OUT)/%/unit.o,$(1))

# The libraries.

VANS := $(call objects,transports/*.cc) $(call units,$(addprefix transports/,tcp shm rdma))
# Each kernel file is compiled for its own instruction set, and the fuzzers replace
# result_memory.cc. So these files are in no unit.
CODING := $(call objects,ps_core/kernels/*.cc ps_core/coding/result_memory.cc) \
	$(call units,ps_core/coding)
CORE_FOLDERS := $(filter-out ps_core/binding ps_core/coding ps_core/kernels, \
	$(sort $(shell cd $(ROOT) && find ps_core -name '*.cc' -printf '%h\n')))
CORE := $(call units,$(CORE_FOLDERS)) $(CODING) $(VANS)
RACE_CORE := $(patsubst $(OUT)/%,$(OUT)/thread/%,$(CORE))
# The core on an in-process network, and with a clock that only the test moves.
SIMULATED_CORE := $(filter-out $(call objects,transports/van.cc),$(CORE)) \
	$(call units,tests/support/native)

# The programs.

# See support/simulation/hosts.h.
$(OUT)/unit: LIBRARIES += -Wl,--wrap=_ZN3bps11awake_sinceEd
$(OUT)/unit: $(SIMULATED_CORE) $(call units,tests/support/simulation) \
	$(call objects,tests/unit/native/*.cc transports/verbs/ports.cc transports/fabric/providers.cc)
$(OUT)/conformance: $(VANS) $(call objects,tests/integration/transports/conformance.cc) \
	| $(OUT)/_van_verbs.so $(OUT)/_van_fabric.so
$(OUT)/healing: $(VANS) $(call objects,tests/integration/transports/healing.cc) \
	| $(OUT)/_van_fabric.so
$(OUT)/unit $(OUT)/conformance $(OUT)/healing:
	$(CXX) $(FLAGS) $(CHECKED) $^ -lgtest -lgtest_main $(LIBRARIES) -o $@

$(OUT)/_van_verbs.so: $(call objects,transports/verbs/*.cc)
	$(CXX) $(FLAGS) $(CHECKED) -shared -Wl,-z,defs $^ -libverbs -o $@
$(OUT)/_van_fabric.so: $(call objects,transports/fabric/*.cc)
	$(CXX) $(FLAGS) $(CHECKED) -shared -Wl,-z,defs $^ -lfabric -o $@

# The Python module, for system/test_sanitizers.py.
$(OUT)/_core_address.so: $(CORE) $(call units,ps_core/binding)
	$(CXX) $(FLAGS) $(CHECKED) -shared $^ $(LIBRARIES) -o $@
$(OUT)/_core_thread.so: $(RACE_CORE) $(call units,thread/ps_core/binding)
	$(CXX) $(FLAGS) $(RACE_CHECKED) -shared $^ $(LIBRARIES) -o $@

# These libraries are also preloaded into Python, so they are built without the sanitizers.
$(OUT)/strict_fabric.so: integration/transports/strict_fabric.cc
$(OUT)/call_counter.so: FLAGS += -fno-builtin
$(OUT)/call_counter.so: support/call_counter.cc
$(OUT)/strict_fabric.so $(OUT)/call_counter.so:
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -O1 -fPIC -shared $< -ldl -o $@

# The kernels are optimised as in the package, since that is the code whose bits matter.
PLANE_KERNELS := $(wildcard $(ROOT)/ps_core/kernels/planes*.cc)
SUM_KERNELS := $(filter-out $(PLANE_KERNELS),$(wildcard $(ROOT)/ps_core/kernels/*.cc))
KERNEL_HEADERS := $(wildcard $(ROOT)/ps_core/kernels/*.h)
define build_optimised
	@mkdir -p $(@D)
	$*-linux-gnu-g++ $(FLAGS) -O2 -static $(filter %.cc,$^) -o $@
endef
$(OUT)/kernels-%: $(SUM_KERNELS) $(KERNEL_HEADERS) system/run_kernels.cc
	$(build_optimised)
$(OUT)/planes-%: $(PLANE_KERNELS) $(KERNEL_HEADERS) system/check_planes.cc
	$(build_optimised)
# For the benchmarks.
$(OUT)/coder-%: $(PLANE_KERNELS) $(KERNEL_HEADERS) benchmarks/coder.cc \
	$(addprefix $(ROOT)/,ps_core/packing/plane_code.cc ps_core/packing/code_tables.cc) \
	$(addprefix $(ROOT)/,transports/pool.cc transports/system.cc)
	$(build_optimised)

# The core as the package has it, for the benchmarks' programs. They use no kernel.
FAST_FOLDERS := $(CORE_FOLDERS) ps_core/coding transports/shm
FAST_CORE := $(call units,$(addprefix fast/,$(FAST_FOLDERS))) \
	$(patsubst $(OUT)/%,$(OUT)/fast/%,$(call objects,transports/*.cc ps_core/kernels/*.cc \
		ps_core/coding/result_memory.cc) $(filter-out %/loader.o,$(call objects,transports/rdma/*.cc)))
$(OUT)/fast/ps_core/kernels/%.o: FAST := -O0
# See benchmarks/fabric/payloads.h and process.cc.
REPLACED := memcpy memmove mmap madvise _ZN3bps11sum_kernelsEv _ZNK3bps8Balancer6speedsEv
$(OUT)/fabric: LIBRARIES += $(foreach name,$(REPLACED),-Wl,--wrap=$(name))
$(OUT)/fabric: $(FAST_CORE) $(call units,fast/tests/benchmarks/fabric)
$(OUT)/roster: $(FAST_CORE) $(call units,fast/transports/tcp) $(OUT)/fast/transports/rdma/loader.o \
	$(OUT)/fast/tests/benchmarks/roster.o
$(OUT)/fabric $(OUT)/roster:
	$(CXX) $(FLAGS) $^ $(LIBRARIES) -o $@

# What `./dev test` builds while pip is still installing. None of it needs a Python package.
.PHONY: early
early: $(OUT)/unit $(OUT)/conformance $(OUT)/healing $(RACE_CORE)

# The objects.

compile = $(CXX) $(FLAGS) $(1) -fPIC -MMD -MP -c $(2) -o $@
define compile_unit
	@mkdir -p $(@D)
	printf '#include "%s"\n' $(filter-out %/result_memory.cc,$(wildcard $(ROOT)/$*/*.cc)) | \
		sed 's|"$(ROOT)/|"|' >$(@:.o=.cc)
	$(call compile,$(1),$(@:.o=.cc))
endef

$(OUT)/%.o: $(ROOT)/%.cc
	@mkdir -p $(@D)
	$(call compile,$(CHECKED),$<)
$(OUT)/thread/%.o: $(ROOT)/%.cc
	@mkdir -p $(@D)
	$(call compile,$(RACE_CHECKED),$<)
$(OUT)/fast/%.o: $(ROOT)/%.cc
	@mkdir -p $(@D)
	$(call compile,$(FAST),$<)
.SECONDEXPANSION:
$(OUT)/%/unit.o: $$(wildcard $(ROOT)/$$*/*.cc)
	$(call compile_unit,$(CHECKED))
$(OUT)/thread/%/unit.o: $$(wildcard $(ROOT)/$$*/*.cc)
	$(call compile_unit,$(RACE_CHECKED))
$(OUT)/fast/%/unit.o: $$(wildcard $(ROOT)/$$*/*.cc)
	$(call compile_unit,$(FAST))

# The unit tests' own code is quick to run, and slow to optimise.
$(OUT)/tests/unit/%.o $(OUT)/tests/integration/transports/healing.o: CHECKED += -O0
# The sanitizers would take minutes to compile the sum kernels, which have tests of their own.
$(OUT)/ps_core/kernels/sum_%.o: CHECKED := -O0
$(OUT)/thread/ps_core/kernels/sum_%.o: RACE_CHECKED := -O0
$(OUT)/thread/ps_core/kernels/planes_%.o: RACE_CHECKED := -O1
# Most of the binding is pybind11's templates, which are slow to optimise.
PYBIND = -fvisibility=hidden -O0 $(subst -I,-isystem,$(shell $(PYTHON) -m pybind11 --includes))
$(OUT)/ps_core/binding/%.o: CHECKED += $(PYBIND)
$(OUT)/thread/ps_core/binding/%.o: RACE_CHECKED += $(PYBIND)

include fuzz/fuzz.mk
-include $(shell find $(OUT) -name '*.d' 2>/dev/null)
