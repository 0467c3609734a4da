//! Published ports: each a listener on the host's loopback, whose connections go over the wire.

use std::collections::BTreeMap;
use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;

use crate::error::{Code, Error, Result};
use crate::policy::network::Publish;
use crate::receipt::Published;
use crate::sandbox::{Handle, relay};
use crate::turn::plan::Plan;

const MAX_PORTS: usize = 64;
/// To one port. Further ones wait in its backlog.
const MAX_CONNECTIONS: usize = 512;
const BACKLOG: u32 = 1024;
const AFTER_A_FAILED_ACCEPT: Duration = Duration::from_millis(50);

struct Port {
    port: u16,
    host_port: u16,
    /// Until the turn runs.
    listener: Option<TcpListener>,
    connections: Arc<AtomicU64>,
}

#[derive(Default)]
pub struct Ports {
    ports: Vec<Port>,
    /// How many connections came through another's listener, by the turn's port and the host's.
    relayed: BTreeMap<(u16, u16), u64>,
    accepting: JoinSet<()>,
}

impl Ports {
    /// Those that the policy publishes.
    pub fn of(plan: &Plan) -> Result<Self> {
        let mut ports = Self::default();
        let mut asked = Vec::from_iter(&plan.policy.network.publish);
        // One that may take any number must not take another's.
        asked.sort_by_key(|asked| asked.host_port.is_none());
        for asked in asked {
            if ports.find(*asked).is_none() {
                ports.bind(*asked, plan)?;
            }
        }
        Ok(ports)
    }

    /// The host's port that leads there, if one does.
    pub fn find(&self, asked: Publish) -> Option<u16> {
        let mut same = self.ports.iter().filter(|known| known.port == asked.port);
        let found = same.find(|known| {
            asked
                .host_port
                .is_none_or(|host_port| host_port == known.host_port)
        });
        found.map(|known| known.host_port)
    }

    pub fn is_empty(&self) -> bool {
        self.ports.is_empty()
    }

    /// On either side.
    pub fn uses(&self, port: u16) -> bool {
        self.ports
            .iter()
            .any(|known| [known.port, known.host_port].contains(&port))
    }

    /// Returns the host's port.
    pub fn bind(&mut self, asked: Publish, plan: &Plan) -> Result<u16> {
        let port = asked.port;
        check_is_the_turns(port, plan)?;
        self.check_room()?;
        // There the turn would pass for a provider, or for a server of the user's that it may reach.
        let is_spoken_for = |host_port| {
            plan.policy.network.is_reserved(host_port) || plan.services.has_local_port(host_port)
        };
        let bound = match asked.host_port {
            Some(host_port) if is_spoken_for(host_port) => Err(io::Error::other(
                "it is that of a provider, the engine or an allowed server",
            )),
            Some(host_port) if self.ports.iter().any(|known| known.host_port == host_port) => Err(
                io::Error::other("this turn already publishes another port there"),
            ),
            Some(host_port) => listen(host_port),
            None if is_spoken_for(port) => listen(0),
            None => listen(port).or_else(|_| listen(0)),
        };
        let (listener, host_port) = bound.map_err(|cause| {
            let host_port = asked.host_port.unwrap_or(port);
            Error::new(
                Code::PortUnavailable,
                format!("cannot publish on 127.0.0.1:{host_port}: {cause}"),
            )
            .fix(format!(
                "free that port, choose another, or give just `{port}` to get any that is free"
            ))
        })?;
        self.ports.push(Port {
            port,
            host_port,
            listener: Some(listener),
            connections: Arc::default(),
        });
        Ok(host_port)
    }

    fn check_room(&self) -> Result<()> {
        if self.ports.len() + self.relayed.len() < MAX_PORTS {
            return Ok(());
        }
        Err(Error::usage(
            format!("a turn can publish {MAX_PORTS} ports at most"),
            "publish fewer",
        ))
    }

    /// For one that came through another's listener.
    pub fn count_connection(&mut self, port: u16, host_port: u16) -> Result<()> {
        if !self.relayed.contains_key(&(port, host_port)) {
            self.check_room()?;
        }
        *self.relayed.entry((port, host_port)).or_default() += 1;
        Ok(())
    }

    /// Starts to take connections on those that don't yet.
    pub fn lead_to(&mut self, sandbox: &Handle) {
        for port in &mut self.ports {
            if let Some(listener) = port.listener.take() {
                self.accepting.spawn(accept(
                    listener,
                    sandbox.clone(),
                    port.port,
                    Arc::clone(&port.connections),
                ));
            }
        }
    }

    pub fn close(&mut self) {
        self.accepting.abort_all();
    }

    pub fn record(&self) -> Vec<Published> {
        let as_published = |port: &Port| Published {
            port: port.port,
            host_port: port.host_port,
            connections: port.connections.load(Ordering::Relaxed),
        };
        let mut published: Vec<_> = self.ports.iter().map(as_published).collect();
        for (&(port, host_port), &connections) in &self.relayed {
            published.push(Published {
                port,
                host_port,
                connections,
            });
        }
        published
    }
}

pub fn check_is_the_turns(port: u16, plan: &Plan) -> Result<()> {
    if !plan.services.has_local_port(port) {
        return Ok(());
    }
    Err(Error::usage(
        format!(
            "port {port} can't be published: in the turn, it leads to the broker or to your own machine"
        ),
        "have the server listen on another port",
    ))
}

/// Never on another address: the server is the agent's, and has no login that the network could be trusted with.
fn listen(host_port: u16) -> io::Result<(TcpListener, u16)> {
    let socket = TcpSocket::new_v4()?;
    // Elsewhere this would also take the port from a server that listens on every address.
    socket.set_reuseaddr(cfg!(target_os = "linux"))?;
    socket.bind((Ipv4Addr::LOCALHOST, host_port).into())?;
    let host_port = socket.local_addr()?.port();
    Ok((socket.listen(BACKLOG)?, host_port))
}

async fn accept(listener: TcpListener, sandbox: Handle, port: u16, count: Arc<AtomicU64>) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => {
                let Ok((mut client, _)) = accepted else {
                    tokio::time::sleep(AFTER_A_FAILED_ACCEPT).await;
                    continue;
                };
                count.fetch_add(1, Ordering::Relaxed);
                let sandbox = sandbox.clone();
                connections.spawn(async move {
                    let _ = client.set_nodelay(true);
                    relay::carry(&mut client, &sandbox, port).await;
                });
            }
            Some(_) = connections.join_next() => {}
        }
    }
}
