# The fuzz targets. They replay saved inputs, unless `run` builds them with LIBFUZZER set.
ifdef LIBFUZZER
CHECKED += -O1 -fsanitize=fuzzer-no-link
FUZZ_MAIN := -fsanitize=fuzzer
else
FUZZ_MAIN := $(call objects,tests/fuzz/replay.cc)
# These are quick to run, and slow to optimise.
$(OUT)/tests/fuzz/%.o: CHECKED += -O0
endif

# heap.cc and wire/network.cc stand in for these.
REPLACED := $(call objects,transports/pool.cc ps_core/coding/result_memory.cc transports/van.cc)
FUZZ_CODING := $(filter-out $(REPLACED),$(CODING)) \
	$(call objects,transports/system.cc tests/fuzz/heap.cc)

$(OUT)/fuzz-sparse: $(FUZZ_CODING) $(call objects,tests/fuzz/sparse.cc)
$(OUT)/fuzz-compressed: $(FUZZ_CODING) $(call objects,tests/fuzz/compressed.cc)
$(OUT)/fuzz-wire: $(filter-out $(REPLACED),$(CORE)) \
	$(call objects,tests/fuzz/heap.cc) $(call units,tests/fuzz/wire)
$(OUT)/fuzz-sparse $(OUT)/fuzz-compressed $(OUT)/fuzz-wire: $(filter %.o,$(FUZZ_MAIN))
	$(CXX) $(FLAGS) $(CHECKED) $^ $(filter -%,$(FUZZ_MAIN)) -ldl -o $@
