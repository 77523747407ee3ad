#include "transports/tcp/tls.h"

#include <openssl/err.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>
#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <mutex>

#include "transports/reasons.h"
#include "transports/wire.h"

namespace bps::tcp {
namespace {

constexpr std::string_view kEncrypting = "BPSE";
constexpr std::string_view kPlain = "BPSP";
constexpr size_t kMagicBytes = 4;
constexpr size_t kHeadBytes = kMagicBytes + sizeof(Security::job_tag);
constexpr size_t kX25519Bytes = 32;
constexpr const char* kCipher = "TLS_AES_128_GCM_SHA256";
constexpr std::array<unsigned char, 2> kCipherNumber{0x13, 0x01};
constexpr std::array<unsigned char, 3> kIdentity{'j', 'o', 'b'};

// A handshake uses OpenSSL's global tables, which records do not. So handshakes hold this lock. A
// fork waits for it, or the child might inherit one of OpenSSL's locks for good. So does exit(),
// which goes on to free those tables while our threads still run.
std::mutex& global_tables() {
  static auto* const mutex = [] {
    OPENSSL_init_ssl(0, nullptr);  // Its exit handler is registered first, and so runs after ours.
    const auto lock = [] { global_tables().lock(); };
    const auto unlock = [] { global_tables().unlock(); };
    pthread_atfork(lock, unlock, unlock);
    std::atexit(lock);
    return new std::mutex;
  }();
  return *mutex;
}

void require(bool has_succeeded, const char* action) {
  if (has_succeeded) return;
  const char* reason = ERR_reason_error_string(ERR_get_error());
  throw VanError(std::string("OpenSSL cannot ") + action + ": " +
                 (reason != nullptr ? reason : "it gives no reason") +
                 ". The TCP van needs TLS 1.3 with X25519 and AES-GCM.");
}

const unsigned char* bytes_of(const std::string& text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

}  // namespace

void OpenSslFree::operator()(SSL_CTX* context) const {
  const std::lock_guard lock(global_tables());
  SSL_CTX_free(context);
}
void OpenSslFree::operator()(SSL* ssl) const {
  const std::lock_guard lock(global_tables());
  SSL_free(ssl);
}
void OpenSslFree::operator()(EVP_PKEY* key) const {
  const std::lock_guard lock(global_tables());
  EVP_PKEY_free(key);
}

TlsContext::TlsContext(Security own) : security(std::move(own)) {
  const std::lock_guard lock(global_tables());
  ssl_context.reset(SSL_CTX_new(TLS_method()));
  SSL_CTX* const context = ssl_context.get();
  require(context != nullptr && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
              SSL_CTX_set_ciphersuites(context, kCipher) == 1 &&
              SSL_CTX_set1_groups_list(context, "X25519") == 1,
          "set TLS up");
  const auto newest = SSL_CTX_get_max_proto_version(context);  // 0 stands for any.
  if (newest != 0 && newest < TLS1_3_VERSION) {
    throw VanError(
        "This system's OpenSSL configuration forbids TLS 1.3, which the TCP van needs. Check its "
        "MaxProtocol.");
  }
  SSL_CTX_set_num_tickets(context, 0);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
  SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);  // A process may have thousands of links.
  SSL_CTX_set_read_ahead(context, 0);  // What follows the handshake may be plain text.
}

Tls::Tls(const TlsContext& context, bool connects, std::string& output)
    : context_(context), connects_(connects) {
  if (connects) greet(output);
}

void Tls::greet(std::string& output) {
  const std::lock_guard lock(global_tables());
  std::array<unsigned char, kX25519Bytes> key{};
  size_t size = key.size();
  require(RAND_priv_bytes(key.data(), kX25519Bytes) == 1, "draw a random number");
  own_key_.reset(EVP_PKEY_new_raw_private_key(EVP_PKEY_X25519, nullptr, key.data(), size));
  require(
      own_key_ != nullptr && EVP_PKEY_get_raw_public_key(own_key_.get(), key.data(), &size) == 1,
      "make a key");
  own_greeting_ = context_.security.encrypts ? kEncrypting : kPlain;
  own_greeting_ += Writer(context_.security.job_tag).bytes();
  own_greeting_.append(key.begin(), key.end());
  output += own_greeting_;
}

// Returns false while some of it is missing. A stranger gets no answer.
bool Tls::take_greeting(std::string_view& input, std::string& output) {
  const std::string_view part = input.substr(0, kHeadBytes + kX25519Bytes - other_greeting_.size());
  other_greeting_ += part;
  input.remove_prefix(part.size());
  if (other_greeting_.size() < kMagicBytes) return false;
  const std::string magic = other_greeting_.substr(0, kMagicBytes);
  if (magic != kEncrypting && magic != kPlain) throw TlsError(kOtherProtocol);
  if (other_greeting_.size() < kHeadBytes + kX25519Bytes) return false;
  const Writer tag(context_.security.job_tag);
  if (other_greeting_.compare(kMagicBytes, tag.size(), tag.bytes()) != 0) {
    throw TlsError(kOtherProtocol);
  }
  if (!connects_) greet(output);
  if (magic != own_greeting_.substr(0, kMagicBytes)) throw TlsError(kOtherEncryption);
  derive_key();
  own_key_.reset();
  start_ssl();
  return true;
}

void Tls::derive_key() {
  const std::lock_guard lock(global_tables());
  const std::unique_ptr<EVP_PKEY, void (*)(EVP_PKEY*)> other_key(
      EVP_PKEY_new_raw_public_key(EVP_PKEY_X25519, nullptr, bytes_of(other_greeting_) + kHeadBytes,
                                  kX25519Bytes),
      EVP_PKEY_free);
  const std::unique_ptr<EVP_PKEY_CTX, void (*)(EVP_PKEY_CTX*)> exchange(
      EVP_PKEY_CTX_new(own_key_.get(), nullptr), EVP_PKEY_CTX_free);
  require(other_key != nullptr && exchange != nullptr && EVP_PKEY_derive_init(exchange.get()) == 1,
          "exchange keys");
  std::array<unsigned char, kX25519Bytes> secret{};
  size_t size = secret.size();
  if (EVP_PKEY_derive_set_peer(exchange.get(), other_key.get()) != 1 ||
      EVP_PKEY_derive(exchange.get(), secret.data(), &size) != 1) {
    throw TlsError(kOtherProtocol);  // Its key is one of the few that give no secret.
  }
  std::string text = connects_ ? own_greeting_ + other_greeting_ : other_greeting_ + own_greeting_;
  text.append(secret.begin(), secret.end());
  const std::string& key = context_.security.key;
  require(HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()), bytes_of(text), text.size(),
               pre_shared_key_.data(), nullptr) != nullptr,
          "derive a key");
}

// The pre-shared key, in the form in which OpenSSL takes it. Null if memory has run out.
SSL_SESSION* Tls::session_of(SSL* ssl) {
  const auto& key = static_cast<const Tls*>(SSL_get_app_data(ssl))->pre_shared_key_;
  SSL_SESSION* session = SSL_SESSION_new();
  if (session == nullptr) return nullptr;
  SSL_SESSION_set1_master_key(session, key.data(), key.size());
  SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, kCipherNumber.data()));
  SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION);
  return session;
}

// Lets OpenSSL read from `input_` and write to `output_`.
BIO_METHOD* Tls::bio_method() {
  static BIO_METHOD* const method = [] {
    BIO_METHOD* made = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "byteps_like");
    require(made != nullptr, "set TLS up");
    BIO_meth_set_read_ex(made, [](BIO* bio, char* into, size_t room, size_t* size) {
      std::string_view& input = *static_cast<Tls*>(BIO_get_data(bio))->input_;
      *size = input.copy(into, room);
      input.remove_prefix(*size);
      BIO_clear_retry_flags(bio);
      if (*size == 0) BIO_set_retry_read(bio);
      return *size != 0 ? 1 : 0;
    });
    BIO_meth_set_write_ex(made, [](BIO* bio, const char* data, size_t size, size_t* written) {
      std::string* output = static_cast<Tls*>(BIO_get_data(bio))->output_;
      if (output != nullptr) output->append(data, size);
      *written = size;
      return 1;
    });
    BIO_meth_set_ctrl(made, [](BIO* /*bio*/, int command, auto /*number*/, void* /*pointer*/) {
      return command == BIO_CTRL_FLUSH ? 1L : 0L;
    });
    return made;
  }();
  return method;
}

void Tls::start_ssl() {
  const std::lock_guard lock(global_tables());
  ssl_.reset(SSL_new(context_.ssl_context.get()));
  SSL* const ssl = ssl_.get();
  BIO* const bio = ssl != nullptr ? BIO_new(bio_method()) : nullptr;
  require(bio != nullptr, "set a connection up");
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  SSL_set_bio(ssl, bio, bio);
  SSL_set_app_data(ssl, this);
  if (connects_) {
    SSL_set_connect_state(ssl);
    SSL_set_verify(ssl, SSL_VERIFY_PEER, nullptr);  // It trusts no certificate, so all fail.
    SSL_set_psk_use_session_callback(
        ssl, [](SSL* own, const EVP_MD* /*digest*/, const unsigned char** identity, size_t* size,
                SSL_SESSION** session) {
          *identity = kIdentity.data();
          *size = kIdentity.size();
          *session = session_of(own);
          return *session != nullptr ? 1 : 0;
        });
  } else {
    SSL_set_accept_state(ssl);
    SSL_set_psk_find_session_callback(ssl, [](SSL* own, const unsigned char* /*identity*/,
                                              size_t /*size*/, SSL_SESSION** session) {
      *session = session_of(own);
      return *session != nullptr ? 1 : 0;
    });
  }
}

bool Tls::shake_hands(std::string_view& input, std::string& output) {
  if (!is_greeted() && !take_greeting(input, output)) return false;
  const std::lock_guard lock(global_tables());
  input_ = &input;
  output_ = &output;
  ERR_clear_error();
  const int result = SSL_do_handshake(ssl_.get());
  if (result == 1 && SSL_session_reused(ssl_.get()) == 1) return true;
  if (SSL_get_error(ssl_.get(), result) == SSL_ERROR_WANT_READ) return false;
  throw TlsError(kOtherKey);
}

bool Tls::is_inside_record() const {
  return is_greeted() && std::string_view(SSL_rstate_string(ssl_.get())) == "RB";
}

void Tls::write_record(const void* data, size_t size) {
  if (++records_ % context_.records_per_key == 0) {
    require(SSL_key_update(ssl_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) == 1, "renew a key");
  }
  size_t written = 0;
  require(SSL_write_ex(ssl_.get(), data, size, &written) == 1, "encrypt");
}

// Small pieces are gathered, since a record costs as much as 2 KiB of its text.
size_t Tls::encrypt(const iovec* pieces, size_t count, size_t limit, std::string& output) {
  output_ = &output;
  std::array<char, kRecordBytes> gathered;
  size_t filled = 0;
  size_t taken = 0;
  for (const iovec* piece = pieces; piece != pieces + count && taken < limit; ++piece) {
    std::string_view text(static_cast<const char*>(piece->iov_base), piece->iov_len);
    while (!text.empty() && taken < limit) {
      const size_t size = std::min(text.size(), kRecordBytes - filled);
      if (size == kRecordBytes) {
        write_record(text.data(), size);
      } else {
        filled += text.copy(gathered.data() + filled, size);
        if (filled == kRecordBytes) write_record(gathered.data(), std::exchange(filled, 0));
      }
      text.remove_prefix(size);
      taken += size;
    }
  }
  if (filled != 0) write_record(gathered.data(), filled);
  return taken;
}

size_t Tls::decrypt(std::string_view& input, std::byte* into, size_t room) {
  input_ = &input;
  output_ = nullptr;  // All that OpenSSL could write is an alert, as the connection ends anyway.
  size_t size = 0;
  ERR_clear_error();
  if (SSL_read_ex(ssl_.get(), into, room, &size) == 1) return size;
  if (SSL_get_error(ssl_.get(), 0) == SSL_ERROR_WANT_READ) return 0;
  throw TlsError(kDamaged);
}

}  // namespace bps::tcp
