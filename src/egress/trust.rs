//! Makes programs in the container trust what the host trusts, and the turn's own CA.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use rustls::pki_types::CertificateDer;

use super::Surroundings;
use super::authority::Authority;
use crate::net::tls::ROOTS;
use crate::wire::message::HOME;

const BUNDLE: &str = ".agentnode/ca.pem";
const JAVA_STORE: &str = ".agentnode/ca.jks";
/// Java's usual one. The store holds no secret.
const JAVA_PASSWORD: &str = "changeit";

const BUNDLE_VARIABLES: [&str; 10] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "DENO_CERT",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];

pub fn surroundings(authority: Option<&Authority>) -> Surroundings {
    // Encoding the host's certificates takes a fifth as long as a whole start.
    static WITHOUT_AUTHORITY: LazyLock<Surroundings> = LazyLock::new(|| encode(None));
    match authority {
        Some(_) => encode(authority),
        None => WITHOUT_AUTHORITY.clone(),
    }
}

fn encode(authority: Option<&Authority>) -> Surroundings {
    let certificates: Vec<_> = authority
        .map(Authority::certificate)
        .into_iter()
        .chain(ROOTS.iter())
        .collect();
    if certificates.is_empty() {
        return Surroundings::default();
    }
    let mut env = BUNDLE_VARIABLES
        .map(|name| (name.to_owned(), format!("{HOME}/{BUNDLE}")))
        .to_vec();
    let java = format!(
        "-Djavax.net.ssl.trustStore={HOME}/{JAVA_STORE} -Djavax.net.ssl.trustStorePassword={JAVA_PASSWORD}"
    );
    env.push(("JAVA_TOOL_OPTIONS".into(), java));
    Surroundings {
        env,
        home_files: vec![
            (BUNDLE.into(), pem(&certificates)),
            (JAVA_STORE.into(), java_store(&certificates)),
        ],
    }
}

fn pem(certificates: &[&CertificateDer<'_>]) -> Vec<u8> {
    let blocks = certificates.iter().map(|certificate| {
        let lines: String = certificate
            .chunks(48)
            .map(|line| STANDARD.encode(line) + "\n")
            .collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    });
    blocks.collect::<String>().into_bytes()
}

/// Java reads no PEM bundle. This is its JKS format, version 2, with trusted certificates alone.
fn java_store(certificates: &[&CertificateDer<'_>]) -> Vec<u8> {
    const MAGIC: u32 = 0xfeed_feed;
    const TRUSTED_CERTIFICATE: u32 = 2;
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [MAGIC, 2, certificates.len() as u32]
        .map(u32::to_be_bytes)
        .concat();
    for (number, certificate) in certificates.iter().enumerate() {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend(text(&format!("ca-{number}")));
        store.extend(0u64.to_be_bytes());
        store.extend(text("X.509"));
        store.extend((certificate.len() as u32).to_be_bytes());
        store.extend(certificate.as_ref());
    }
    // The format's checksum starts with the password and this fixed phrase.
    let password: Vec<_> = JAVA_PASSWORD
        .encode_utf16()
        .flat_map(u16::to_be_bytes)
        .collect();
    let checksum = digest(
        &SHA1_FOR_LEGACY_USE_ONLY,
        &[&password, b"Mighty Aphrodite".as_slice(), &store].concat(),
    );
    [&store, checksum.as_ref()].concat()
}
