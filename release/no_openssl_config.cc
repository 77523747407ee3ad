// Keeps a wheel's own copy of OpenSSL from reading a configuration file, which can load code.
// It would look in a folder of the machine that built it, and on another host anyone may own that.

#include <openssl/crypto.h>

namespace {

[[gnu::constructor]] void skip_configuration() {
  OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG, nullptr);
}

}  // namespace
