// Runs every kernel that this processor has on the cases in a file, for test_kernels.py.
// A case is six 32-bit numbers (type, inputs, elements, divisor, weights, fold), the weights and
// the inputs. Each kernel's results go to a file of its name.
#include <array>
#include <fstream>
#include <iostream>

#include "ps_core/kernels/sum.h"

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  for (const bps::SumKernel& kernel : bps::sum_kernels()) {
    std::ifstream cases(argv[1], std::ios::binary);
    std::ofstream results(kernel.name, std::ios::binary);
    const auto read = [&](void* target, size_t size) {
      return !cases.read(static_cast<char*>(target), static_cast<std::streamsize>(size)).fail();
    };
    for (std::array<uint32_t, 6> head{}; read(head.data(), sizeof head);) {
      const auto [type, count, elements, divisor, weight_count, fold] = head;
      const auto dtype = static_cast<bps::DType>(type);
      const size_t bytes = elements * bps::size_of(dtype);
      std::vector<float> weights(weight_count);
      read(weights.data(), weights.size() * sizeof(float));
      // Misaligned, and back to back, so that a store past the end would spoil the guard byte.
      std::vector<std::byte> memory(1 + count * bytes + 1, std::byte{0x5a});
      read(&memory[1], count * bytes);
      std::vector<const std::byte*> inputs(count);
      for (size_t i = 0; i < count; ++i) inputs[i] = &memory[1 + i * bytes];
      std::byte* output = &memory[1 + (count - 1) * bytes];
      kernel.run({dtype, inputs.data(), count, output, elements,
                  weights.empty() ? nullptr : weights.data(), divisor,
                  static_cast<bps::Fold>(fold)});
      if (memory.back() != std::byte{0x5a}) return 1;
      results.write(reinterpret_cast<const char*>(output), static_cast<std::streamsize>(bytes));
    }
    std::cout << kernel.name << '\n';
  }
}
