// Times the lossless code on one core: coder DTYPE CHUNK_BYTES FILE. DTYPE is a number of DType,
// and the file holds floats. For each kernel and each pass over the file, it prints a line with the
// kernel's name, the code's share of the size, and the bytes coded and decoded in a second.
// As in a job, the floats come from memory and go to memory, and the code stays in the cache.
#include <chrono>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "ps_core/packing/plane_code.h"

namespace {

constexpr int kPasses = 9;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) return 2;
  const auto dtype = static_cast<bps::DType>(std::stoi(argv[1]));
  const size_t chunk_bytes = std::stoul(argv[2]);
  const size_t chunks = std::filesystem::file_size(argv[3]) / chunk_bytes;
  std::vector<std::byte> floats(chunks * chunk_bytes);
  std::ifstream(argv[3], std::ios::binary)
      .read(reinterpret_cast<char*>(floats.data()), static_cast<std::streamsize>(floats.size()));
  std::vector<std::byte> decoded(floats.size());
  bps::Pool pool;
  std::vector<std::byte> memory(2 * chunk_bytes);
  const bps::Buffer room(memory.data(), memory.size(), nullptr);
  for (const bps::PlaneKernel& kernel : bps::plane_kernels()) {
    const bps::PlaneCode code(dtype, pool, kernel);
    for (int pass = 0; pass < kPasses; ++pass) {
      size_t total = 0;
      double coding = 0;
      double decoding = 0;
      for (size_t at = 0; at < floats.size(); at += chunk_bytes) {
        const double began = now();
        const size_t size = code.encode({&floats[at], chunk_bytes, nullptr}, room).value_or(0);
        const double coded = now();
        code.decode(room.slice(0, size), {&decoded[at], chunk_bytes, nullptr});
        decoding += now() - coded;
        coding += coded - began;
        total += size;
      }
      if (decoded != floats) return 1;
      const auto bytes = static_cast<double>(floats.size());
      std::cout << kernel.name << ' ' << static_cast<double>(total) / bytes << ' ' << bytes / coding
                << ' ' << bytes / decoding << '\n';
    }
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
