// Reads the kernel's figures about this process. Any thread may call it.
#pragma once

#include "ps_core/telemetry/sample.h"

namespace bps {

// Fills in the sample's threads, CPUs and counters. Each counter file holds one number, such as the
// bytes that an interface has sent. What cannot be read is left out, or counts as zero.
void add_kernel_figures(Sample& sample, const std::vector<std::string>& counter_files);

// The times of the calling thread. Its `queued_ns` stays 0 under a kernel that does not count it.
ThreadUse own_thread_use();

}  // namespace bps
