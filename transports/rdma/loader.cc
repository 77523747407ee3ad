#include "transports/rdma/loader.h"

#include <dlfcn.h>
#include <unistd.h>

#include <csignal>

namespace bps::rdma {
namespace {

struct Packages {
  const char* van;
  const char* library;
  const char* headers;
};

constexpr std::array<Packages, 2> kPackages{{
    {"verbs",
     "rdma-core 35 or later (Debian and Ubuntu: libibverbs1 and ibverbs-providers; RHEL: "
     "libibverbs)",
     "the headers of rdma-core 35 or later (Debian and Ubuntu: libibverbs-dev; RHEL: "
     "rdma-core-devel)"},
    {"fabric", "libfabric (on AWS: the EFA installer; Debian and Ubuntu: libfabric1)",
     "the headers of libfabric 1.11 or later (on AWS: the EFA installer; Debian and Ubuntu: "
     "libfabric-dev; RHEL: libfabric-devel)"},
}};

// The driver of _core.abc.so is _van_verbs.abc.so, in the same folder.
std::string path_of(const std::string& name) {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&path_of), &self);
  const std::string own = self.dli_fname != nullptr ? self.dli_fname : "";
  const size_t file = own.rfind('/') + 1;
  const size_t suffix = own.find('.', file);
  return own.substr(0, file) + "_van_" + name +
         (suffix == std::string::npos ? ".so" : own.substr(suffix));
}

// Restores the signal handlers. Distributions link libfabric to PSM, which takes over Ctrl-C and
// the crash signals when it is loaded.
class SignalsKept {
 public:
  SignalsKept() {
    for (auto& [signal, action] : saved_) sigaction(signal, nullptr, &action);
  }
  ~SignalsKept() {
    for (const auto& [signal, action] : saved_) sigaction(signal, &action, nullptr);
  }

 private:
  std::array<std::pair<int, struct sigaction>, 6> saved_{
      {{SIGINT, {}}, {SIGTERM, {}}, {SIGSEGV, {}}, {SIGBUS, {}}, {SIGILL, {}}, {SIGABRT, {}}}};
};

}  // namespace

Driver load_driver(const std::string& name) {
  for (const Packages& packages : kPackages) {
    if (name != packages.van) continue;
    const std::string path = path_of(name);
    if (access(path.c_str(), F_OK) != 0) {
      throw std::runtime_error(
          std::string("byteps_like was built without it. Install ") + packages.headers +
          ", then install byteps_like again, with pip's --force-reinstall --no-cache-dir.");
    }
    const SignalsKept kept;
    void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    void* const driver = library != nullptr ? dlsym(library, "bps_offer_rails") : nullptr;
    if (driver != nullptr) return reinterpret_cast<Driver>(driver);
    const std::string cause = dlerror();  // NOLINT(concurrency-mt-unsafe): it is per thread.
    throw std::runtime_error("its library cannot be loaded: " + cause + ". Install " +
                             packages.library + ".");
  }
  throw std::runtime_error("there is no such van.");
}

}  // namespace bps::rdma
