//! The turn's own certificate authority. Its key is made for the turn, and never leaves this
//! process.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose,
    GeneralSubtree, IsCa, KeyPair, KeyUsagePurpose, NameConstraints,
};
use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::lock;
use crate::error::{Code, Context, Result};
use crate::net::tls::HTTP2;
use crate::policy::Name;
use crate::policy::network::{Host, Names, Pattern};

const DAY: Duration = Duration::from_secs(86_400);

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    servers: Mutex<HashMap<Host, Arc<ServerConfig>>>,
}

impl Authority {
    /// It can vouch for these hosts alone.
    pub fn new(hosts: &[&Pattern]) -> Result<Self> {
        let names = hosts.iter().filter_map(|pattern| match &pattern.names {
            Names::Exact(host) | Names::Under(host) => Some(host.to_string()),
            Names::Public => None,
        });
        let permitted_subtrees = names
            .collect::<BTreeSet<_>>()
            .into_iter()
            .map(GeneralSubtree::DnsName)
            .collect();
        let mut params = params(&format!("agentnode turn {}", Name::random()));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        params.name_constraints = Some(NameConstraints {
            permitted_subtrees,
            excluded_subtrees: Vec::new(),
        });
        let issuer = KeyPair::generate().and_then(|key| CertifiedIssuer::self_signed(params, key));
        Ok(Self {
            issuer: issuer.context(Code::StateFailed, || "cannot make the turn's CA")?,
            servers: Mutex::default(),
        })
    }

    pub fn certificate(&self) -> &CertificateDer<'static> {
        self.issuer.der()
    }

    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &Host,
        client: S,
    ) -> io::Result<TlsStream<S>> {
        let config = self.server_for(host).map_err(io::Error::other)?;
        let accepted = TlsAcceptor::from(config).accept(client).await;
        accepted.map_err(|error| {
            io::Error::other(format!(
                "the program gave up on TLS with the turn's CA ({error})"
            ))
        })
    }

    fn server_for(
        &self,
        host: &Host,
    ) -> Result<Arc<ServerConfig>, Box<dyn std::error::Error + Send + Sync>> {
        let mut servers = lock(&self.servers);
        if let Some(config) = servers.get(host) {
            return Ok(Arc::clone(config));
        }
        // A key for each host, since the serial number is made from the key.
        let key = KeyPair::generate()?;
        // Not a host name, which checks of name constraints would hold to the CA's list.
        let mut params = params("agentnode egress");
        params.subject_alt_names = vec![rcgen::SanType::DnsName(host.as_str().try_into()?)];
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python 3.13 refuses a certificate without it.
        params.use_authority_key_identifier_extension = true;
        let chain = vec![params.signed_by(&key, &self.issuer)?.der().clone()];

        let builder = ServerConfig::builder_with_provider(crate::net::tls::provider().into())
            .with_safe_default_protocol_versions()?;
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let mut config = builder.with_no_client_auth().with_single_cert(chain, key)?;
        config.alpn_protocols = [HTTP2, b"http/1.1", b"http/1.0"].map(Vec::from).into();
        Ok(Arc::clone(
            servers.entry(host.clone()).or_insert(Arc::new(config)),
        ))
    }
}

fn params(common_name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params
        .distinguished_name
        .push(DnType::CommonName, common_name);
    // A day early, for an engine whose clock is behind.
    params.not_before = (SystemTime::now() - DAY).into();
    params.not_after = (SystemTime::now() + 90 * DAY).into();
    params
}
