// What the kernel knows of this process.
#pragma once

#include "ps_core/watch/sample.h"

namespace bps {

// What cannot be read is left out, or counts as zero.
void add_kernel_figures(Sample& sample, const std::vector<std::string>& counter_files);

}  // namespace bps
