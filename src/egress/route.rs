//! From a permit to a connection: resolve once, check every address, and dial what was checked.

use std::net::IpAddr;
use std::time::Duration;

use tokio::net::TcpStream;

use super::{Egress, Stop, lock};
use crate::net::dial::{self, Proxy};
use crate::policy::network::{Denial, Names, Permit};

/// Behind a proxy, public names often don't resolve here at all, and may take long to fail.
const LOOK_UP_BEHIND_PROXY: Duration = Duration::from_secs(2);

pub enum Route {
    Direct(Vec<IpAddr>),
    Proxied(Proxy),
}

impl Egress {
    pub(super) async fn route(&self, permit: &Permit) -> Result<Route, Stop> {
        let declared = self.network().declared_addresses(permit);
        if !declared.is_empty() {
            return Ok(Route::Direct(declared));
        }

        let Some(proxy) = self.proxies.for_host(permit.host(), permit.port()) else {
            let addresses = dial::look_up(permit.host())
                .await
                .map_err(Stop::Unreachable)?;
            self.check_addresses(permit, &addresses)?;
            return Ok(Route::Direct(addresses));
        };
        match tokio::time::timeout(LOOK_UP_BEHIND_PROXY, dial::look_up(permit.host())).await {
            Ok(Ok(addresses)) => self.check_addresses(permit, &addresses)?,
            // The proxy would resolve an intranet name that we can't check.
            _ if permit.granted_by().names == Names::Public && !permit.host().looks_public() => {
                return Err(Denial::PrivateAddress.into());
            }
            _ => {}
        }
        Ok(Route::Proxied(proxy))
    }

    /// One address that may not be reached refuses them all.
    fn check_addresses(&self, permit: &Permit, addresses: &[IpAddr]) -> Result<(), Denial> {
        for address in addresses {
            self.network().check_answer(permit, *address)?;
        }
        Ok(())
    }

    pub(super) async fn dial(&self, permit: &Permit) -> Result<TcpStream, Stop> {
        let route = self.route(permit).await?;
        self.follow(permit, &route, false).await
    }

    /// With `to_proxy_itself`, the caller speaks to a proxy in absolute URLs, and no tunnel is
    /// opened.
    pub(super) async fn follow(
        &self,
        permit: &Permit,
        route: &Route,
        to_proxy_itself: bool,
    ) -> Result<TcpStream, Stop> {
        let server = match route {
            Route::Direct(addresses) => dial::connect(addresses, permit.port()).await,
            Route::Proxied(proxy) if to_proxy_itself => proxy.connect().await,
            Route::Proxied(proxy) => proxy.tunnel(permit.host(), permit.port()).await,
        };
        let server = server.map_err(Stop::Unreachable)?;
        lock(&self.log).allowed(permit);
        Ok(server)
    }
}
