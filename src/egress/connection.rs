//! One connection from the guest: whether it may go on, and how it is then carried.

use std::net::SocketAddrV4;
use std::sync::Arc;

use tokio::net::TcpStream;

use super::http::Protocol;
use super::opening::{self, Opening, Replayed};
use super::{Egress, Stop, http, lock, pump};
use crate::net::tls::HTTP2;
use crate::policy::network::{Denial, HTTP, HTTPS, Host, Permit};
use crate::wire::link::Stream;

/// How a connection began.
struct Start {
    /// `None` if the client has yet to speak.
    opening: Option<Opening>,
    first_bytes: Vec<u8>,
    /// Set if the server has been dialled already.
    server: Option<TcpStream>,
}

impl Egress {
    /// Stops a connection that the policy, or the user, doesn't allow. Nothing is dialled without
    /// the permit that this returns.
    async fn check_connection(&self, host: &Host, port: u16) -> Result<Permit, Denial> {
        let permit = self.network().connect(host, port)?;
        let needs_approval = lock(&self.reach).unasked.needs_approval(host, port);
        if needs_approval && !self.asker.allows(&format!("reach {host}:{port}")).await {
            return Err(Denial::NotApproved);
        }
        Ok(permit)
    }

    /// `address` is the one inside the container to which the program connected.
    pub async fn serve(self: Arc<Self>, address: SocketAddrV4, client: Stream) {
        let Some(host) = lock(&self.names).host_at(*address.ip()) else {
            return;
        };
        let carried = match self.check_connection(&host, address.port()).await {
            Ok(permit) => self.carry(permit, client).await,
            Err(denial) => Err(Stop::Denied(denial)),
        };
        if let Err(stop) = carried {
            self.note(&host, address.port(), &stop);
        }
    }

    async fn carry(self: &Arc<Self>, permit: Permit, mut client: Stream) -> Result<(), Stop> {
        let has_rules = self.network().has_rules(&permit);
        let has_secrets = self.secrets.any_for(&permit);
        let start = self.read_start(&permit, has_rules, &mut client).await?;
        if let Some(opening) = &start.opening {
            opening.check_name(permit.host())?;
        }

        let client = Replayed::new(start.first_bytes, client);
        match start.opening {
            Some(Opening::Tls { .. }) if has_rules || has_secrets => {
                let Some(authority) = &self.authority else {
                    return Err(Denial::NotHttp.into());
                };
                let client = authority
                    .accept(permit.host(), client)
                    .await
                    .map_err(Stop::Unreachable)?;
                let protocol = match client.get_ref().1.alpn_protocol() {
                    Some(HTTP2) => Protocol::Http2,
                    _ => Protocol::Https,
                };
                http::serve(self, permit, protocol, client, start.server).await
            }
            Some(Opening::Plain) if has_rules || permit.port() == HTTP => {
                http::serve(self, permit, Protocol::Http, client, start.server).await
            }
            None if has_rules => Err(Denial::NotHttp.into()),
            _ => {
                let server = match start.server {
                    Some(server) => server,
                    None => self.dial(&permit).await?,
                };
                // If the client has yet to speak, its first bytes are checked on their way.
                let unchecked_for = match start.opening {
                    Some(_) => None,
                    None => Some(permit.host()),
                };
                pump::tunnel(client, server, unchecked_for, &self.large_buffers).await
            }
        }
    }

    async fn read_start(
        &self,
        permit: &Permit,
        has_rules: bool,
        client: &mut Stream,
    ) -> Result<Start, Stop> {
        let mut first_bytes = Vec::new();
        let mut server = None;
        let reading = opening::read(client, &mut first_bytes);
        let opening = if has_rules || [HTTP, HTTPS].contains(&permit.port()) {
            match tokio::time::timeout(opening::PATIENCE, reading).await {
                Ok(opening) => Some(opening?),
                Err(_) => None,
            }
        } else {
            // In SSH and its like the server speaks first, so waiting for the client would stall
            // them.
            let server = server.insert(self.dial(permit).await?);
            tokio::select! {
                opening = reading => Some(opening?),
                _ = server.readable() => None,
            }
        };
        Ok(Start {
            opening,
            first_bytes,
            server,
        })
    }
}
