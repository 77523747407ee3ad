// Runs a fuzz target on the files that are named, for a compiler without libFuzzer.
#include <cstdint>
#include <fstream>
#include <iostream>
#include <iterator>
#include <vector>

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

int main(int count, char** paths) {
  for (int i = 1; i < count; ++i) {
    std::cout << paths[i] << '\n' << std::flush;
    std::ifstream file(paths[i], std::ios::binary);
    if (!file) return 1;
    const std::vector<uint8_t> input(std::istreambuf_iterator<char>(file), {});
    LLVMFuzzerTestOneInput(input.data(), input.size());
  }
  std::cout << "Replayed " << count - 1 << " inputs.\n";
}
