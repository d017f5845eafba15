#include "server/security/tls.h"

#include <openssl/pem.h>
#include <openssl/x509.h>

#include <memory>

#include "base/secrets.h"
#include "base/status.h"

namespace fanfold::server {
namespace {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// Reads the file into `pem`, and parses the first certificate or key in it.
template <typename T>
absl::StatusOr<Owned<T>> ReadPem(const char* flag, const std::string& path, std::string& pem,
                                 const char* kind, T* (*parse)(BIO*, T**, pem_password_cb*, void*),
                                 void (*release)(T*)) {
  absl::StatusOr<std::string> text = base::ReadSecretFile(path);
  FANFOLD_RETURN_IF_ERROR(base::Annotate(text.status(), flag));
  pem = *std::move(text);
  const Owned<BIO> input(BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free_all);
  // Without a callback, OpenSSL would ask the terminal for a password.
  Owned<T> parsed(parse(
                      input.get(), nullptr, [](char*, int, int, void*) { return -1; }, nullptr),
                  release);
  if (parsed == nullptr)
    return base::Invalid(flag, ": ", base::Quote(path), " holds no ", kind, " in PEM form");
  return parsed;
}

}  // namespace

absl::StatusOr<Tls> LoadTls(const std::string& cert_path, const std::string& key_path,
                            const std::string& client_ca_path) {
  Tls tls;
  FANFOLD_ASSIGN_OR_RETURN(const Owned<X509> certificate,
                           ReadPem("--tls-cert", cert_path, tls.certificates, "certificate",
                                   PEM_read_bio_X509, X509_free));
  FANFOLD_ASSIGN_OR_RETURN(const Owned<EVP_PKEY> key,
                           ReadPem("--tls-key", key_path, tls.key, "unencrypted private key",
                                   PEM_read_bio_PrivateKey, EVP_PKEY_free));
  if (X509_check_private_key(certificate.get(), key.get()) != 1)
    return base::Invalid("--tls-key: ", base::Quote(key_path),
                         " is not the key of the certificate in --tls-cert");
  if (X509_cmp_current_time(X509_get0_notAfter(certificate.get())) < 0)
    return base::Invalid("--tls-cert: the certificate in ", base::Quote(cert_path), " has expired");
  if (!client_ca_path.empty()) {
    FANFOLD_RETURN_IF_ERROR(ReadPem("--tls-client-ca", client_ca_path, tls.client_authorities,
                                    "certificate", PEM_read_bio_X509, X509_free)
                                .status());
  }
  return tls;
}

}  // namespace fanfold::server
