//! What the host trusts.

use std::sync::{Arc, LazyLock};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, RootCertStore};

/// HTTP/2's name in a TLS handshake.
pub const HTTP2: &[u8] = b"h2";

/// The system's CAs, or those of `SSL_CERT_FILE` and `SSL_CERT_DIR`.
pub static ROOTS: LazyLock<Vec<CertificateDer<'static>>> =
    LazyLock::new(|| rustls_native_certs::load_native_certs().certs);

#[expect(
    deprecated,
    reason = "the other provider needs CMake and a far longer build"
)]
pub fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// As `client_config`, and with HTTP/2 if the server has it.
pub fn http2_client_config() -> Arc<ClientConfig> {
    static CONFIG: LazyLock<Arc<ClientConfig>> = LazyLock::new(|| {
        let mut config = ClientConfig::clone(&client_config());
        config.alpn_protocols.insert(0, HTTP2.to_vec());
        Arc::new(config)
    });
    Arc::clone(&CONFIG)
}

/// For HTTP/1.1 to servers that the host trusts.
pub fn client_config() -> Arc<ClientConfig> {
    static CONFIG: LazyLock<Arc<ClientConfig>> = LazyLock::new(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(ROOTS.iter().cloned());
        let builder = ClientConfig::builder_with_provider(provider().into())
            .with_safe_default_protocol_versions();
        let mut config = builder
            .expect("ring supports them")
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Arc::new(config)
    });
    Arc::clone(&CONFIG)
}
