# The native test programs. pytest builds and runs them: see conftest.py.
ROOT := ..
OUT := $(ROOT)/build/native
FLAGS := -std=c++17 -I$(ROOT) -pthread -ffp-contract=off \
	-Wall -Wextra -Wconversion -Wshadow -Werror
CHECKED := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS

objects = $(patsubst $(ROOT)/%.cc,$(OUT)/%.o,$(wildcard $(addprefix $(ROOT)/,$(1))))
KERNELS := $(wildcard $(ROOT)/ps_core/kernels/sum*.cc) ps_core/run_kernels.cc
KERNEL_HEADERS := $(wildcard $(ROOT)/ps_core/kernels/*.h)
CONFORMANCE := $(call objects,transports/*.cc transports/*/*.cc tests/transports/*.cc)
POLICIES := $(call objects,ps_core/member.cc ps_core/text.cc tests/ps_core/policies.cc \
	$(addprefix ps_core/data/,balancer.cc layout.cc pacer.cc signature.cc topology.cc))

$(OUT)/conformance: $(CONFORMANCE)
$(OUT)/policies: $(POLICIES)
$(OUT)/conformance $(OUT)/policies:
	$(CXX) $(FLAGS) $(CHECKED) $^ -lgtest -lgtest_main -o $@

$(OUT)/%.o: $(ROOT)/%.cc
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) $(CHECKED) -MMD -MP -c $< -o $@

# Optimised as in the package, since that is the code whose bits matter.
$(OUT)/kernels-x86_64 $(OUT)/kernels-aarch64: $(OUT)/kernels-%: $(KERNELS) $(KERNEL_HEADERS)
	@mkdir -p $(@D)
	$*-linux-gnu-g++ $(FLAGS) -O2 -static $(KERNELS) -o $@

-include $(CONFORMANCE:.o=.d) $(POLICIES:.o=.d)
