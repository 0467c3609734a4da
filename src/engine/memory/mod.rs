//! An engine for unit tests. Its guest is a thread at the far end of a pipe, its files are a map,
//! and its command is a closure.
//!
//! It speaks the real wire, and isolates nothing. Start reading at [`InMemory::running`].

mod files;
mod guest;
mod streams;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use futures::StreamExt;

use super::info::{Product, Seccomp};
use super::{Confinement, Container, Image, Info, Launch, Pipe};
use crate::error::Result;
use crate::policy::{Name, Pin};
use files::Files;
pub use guest::{Findings, Process};

type Program = dyn Fn(&Process) -> u8 + Send + Sync;

#[derive(Clone)]
pub struct InMemory {
    program: Arc<Program>,
    findings: Findings,
    /// The files of each container, by its lease. They outlive its guest, as a volume does.
    containers: Arc<Mutex<BTreeMap<Name, Files>>>,
    sessions: Arc<Mutex<BTreeMap<Name, Files>>>,
}

impl InMemory {
    /// Every command is `program`, which returns its exit status.
    pub fn running(program: impl Fn(&Process) -> u8 + Send + Sync + 'static) -> Self {
        Self {
            program: Arc::new(program),
            findings: Findings::default(),
            containers: Arc::default(),
            sessions: Arc::default(),
        }
    }

    /// Has each guest report these, as on an engine that drops a setting.
    pub fn finding(self, findings: Findings) -> Self {
        Self { findings, ..self }
    }

    pub fn container_count(&self) -> usize {
        self.containers.lock().unwrap().len()
    }

    fn start_guest(&self, lease: &Name, files: Files) -> Container {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let program = Arc::clone(&self.program);
        let findings = self.findings.clone();
        std::thread::spawn(move || guest::serve(theirs, files, findings, program));

        ours.set_nonblocking(true).unwrap();
        let (incoming, outgoing) = tokio::net::UnixStream::from_std(ours).unwrap().into_split();
        let incoming = tokio_util::io::ReaderStream::new(incoming).boxed();
        Container {
            id: lease.to_string(),
            pipe: Pipe {
                incoming,
                outgoing: Box::pin(outgoing),
            },
            confinement: Confinement::default(),
        }
    }

    pub(super) async fn info(&self) -> Result<Info> {
        Ok(Info {
            product: Product::Docker,
            version: "in memory".into(),
            architecture: std::env::consts::ARCH.into(),
            cpus: Some(1),
            os: "linux".into(),
            is_rootless: false,
            missing_limits: BTreeSet::new(),
            fix_for_limits: None,
            runtimes: Some(BTreeSet::new()),
            seccomp: Seccomp::ByDefault,
        })
    }

    pub(super) async fn image(&self, pin: &Pin) -> Result<Option<Image>> {
        Ok(Some(Image::undescribed(pin.to_string(), pin)))
    }

    pub(super) async fn launch(&self, launch: &Launch<'_>) -> Result<Container> {
        let files = match launch.session {
            Some(session) => self
                .sessions
                .lock()
                .unwrap()
                .entry(session.clone())
                .or_default()
                .clone(),
            None => Files::default(),
        };
        self.containers
            .lock()
            .unwrap()
            .insert(launch.lease.turn.clone(), files.clone());
        Ok(self.start_guest(&launch.lease.turn, files))
    }

    pub(super) async fn reopen(&self, launch: &Launch<'_>) -> Result<Option<Container>> {
        let files = self
            .containers
            .lock()
            .unwrap()
            .get(&launch.lease.turn)
            .cloned();
        Ok(files.map(|files| self.start_guest(&launch.lease.turn, files)))
    }

    pub(super) async fn cause_of_loss(&self, _: &str) -> Option<String> {
        None
    }

    pub(super) async fn remove_container(&self, id: &str) -> Result<()> {
        self.clean_up(&Name::parse(id)?).await
    }

    pub(super) async fn clean_up(&self, turn: &Name) -> Result<()> {
        self.containers.lock().unwrap().remove(turn);
        Ok(())
    }

    pub(super) async fn turns_present(&self) -> Result<BTreeSet<Name>> {
        Ok(self.containers.lock().unwrap().keys().cloned().collect())
    }

    pub(super) async fn has_session(&self, session: &Name) -> Result<bool> {
        Ok(self.sessions.lock().unwrap().contains_key(session))
    }

    pub(super) async fn remove_session(&self, session: &Name) -> Result<()> {
        self.sessions.lock().unwrap().remove(session);
        Ok(())
    }

    /// A session's volume is named by its id.
    pub(super) async fn lasting_volumes(&self) -> Result<Vec<(String, String)>> {
        Ok(self
            .sessions
            .lock()
            .unwrap()
            .keys()
            .map(|id| (id.to_string(), id.to_string()))
            .collect())
    }

    pub(super) async fn remove_volume_if_unused(&self, name: &str) -> bool {
        self.sessions
            .lock()
            .unwrap()
            .retain(|id, _| id.as_str() != name);
        true
    }

    /// Its guest needs no volume.
    pub(super) async fn remove_support(&self, _: bool) -> Result<()> {
        Ok(())
    }
}

impl fmt::Debug for InMemory {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("InMemory")
    }
}
