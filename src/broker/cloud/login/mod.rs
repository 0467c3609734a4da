//! The clouds' own logins, whose credentials run out. They are got and renewed on the host.
//!
//! It trusts the host's variables, and the files and programs that they name. No metadata service
//! is asked unless the user has said so, since a machine's own identity is seldom meant for an agent.
//! Start reading at `renewal.rs`.

pub mod aws;
mod aws_http;
mod entra;
pub mod google;
mod renewal;

use std::sync::Arc;

use crate::broker::endpoint::Signer;
use crate::error::Result;
use renewal::{Issuer, Renewed};

pub enum Login {
    Aws {
        region: String,
        service: &'static str,
    },
    Google,
    Entra,
}

/// A provider's endpoints share one login, so that the user is asked for nothing twice.
pub struct Logins {
    machine_identity: bool,
    aws: Option<Arc<Renewed<aws::Aws>>>,
    google: Option<Arc<Renewed<google::Google>>>,
    entra: Option<Arc<Renewed<entra::Entra>>>,
}

impl Logins {
    pub fn new(machine_identity: bool) -> Self {
        Self {
            machine_identity,
            aws: None,
            google: None,
            entra: None,
        }
    }

    /// Also says, for the user, where its credentials come from. It sends nothing yet.
    pub fn signer(&mut self, login: &Login) -> Result<(Box<dyn Signer>, String)> {
        let machine = self.machine_identity;
        Ok(match login {
            Login::Aws { region, service } => {
                let login = shared(&mut self.aws, || aws::Aws::find(region, machine))?;
                let words = login.issuer.source();
                (Box::new(aws::SigV4 { login, service }), words)
            }
            Login::Google => {
                let login = shared(&mut self.google, || google::Google::find(machine))?;
                let words = login.issuer.source();
                (Box::new(login), words)
            }
            Login::Entra => {
                let login = shared(&mut self.entra, || entra::Entra::find(machine))?;
                let words = login.issuer.source();
                (Box::new(login), words)
            }
        })
    }
}

fn shared<I: Issuer>(
    known: &mut Option<Arc<Renewed<I>>>,
    find: impl FnOnce() -> Result<I>,
) -> Result<Arc<Renewed<I>>> {
    match known {
        Some(login) => Ok(Arc::clone(login)),
        None => Ok(Arc::clone(known.insert(Arc::new(Renewed::new(find()?))))),
    }
}
