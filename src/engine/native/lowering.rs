//! Turns a container's specification into the jailer's plan.

use std::io;
use std::path::Path;

use oci_spec::runtime::{LinuxIdMapping, LinuxNamespaceType, Spec};

use super::control_groups::ControlGroups;
use super::filter;
use super::plan::{Mount, Plan};
use crate::engine::BUILD_CAPABILITIES;

pub struct Lowered {
    pub plan: Plan,
    /// The words before the jailer's own, if another program makes its control group.
    pub scope: Vec<String>,
}

/// The jailer has no default for any part, so one that is missing is an error.
fn required<T>(part: &Option<T>) -> io::Result<&T> {
    part.as_ref()
        .ok_or_else(|| io::Error::other("the container's specification is not whole"))
}

fn text(path: &Path) -> String {
    path.to_string_lossy().into()
}

pub fn lower(spec: &Spec, groups: &ControlGroups) -> io::Result<Lowered> {
    let (process, linux) = (required(spec.process())?, required(spec.linux())?);
    let resources = required(linux.resources())?;
    let mut mounts = Vec::new();
    for mount in required(spec.mounts())? {
        mounts.push(Mount {
            kind: required(mount.typ())?.clone(),
            source: text(required(mount.source())?),
            destination: text(mount.destination()),
            options: required(mount.options())?.clone(),
        });
    }
    let mut namespaces = 0;
    for namespace in required(linux.namespaces())? {
        namespaces |= flag_of(namespace.typ()) as u64;
    }
    let kept = required(required(process.capabilities())?.bounding())?;
    let mut capabilities = 0;
    for (name, number) in BUILD_CAPABILITIES {
        if kept.iter().any(|capability| capability.to_string() == name) {
            capabilities |= 1 << number;
        }
    }
    let plan = Plan {
        image: String::new(),
        groups: groups.to_make(&text(required(linux.cgroups_path())?), resources),
        directories: Vec::new(),
        held: Vec::new(),
        namespaces,
        id: process.user().uid(),
        host_ids: (
            host_id(linux.uid_mappings())?,
            host_id(linux.gid_mappings())?,
        ),
        hostname: required(spec.hostname())?.clone(),
        sysctls: Vec::from_iter(required(linux.sysctl())?.clone()),
        mounts,
        masked_paths: required(linux.masked_paths())?.clone(),
        read_only_paths: required(linux.readonly_paths())?.clone(),
        capabilities,
        filter: filter::compile(required(linux.seccomp())?)?,
        argv: required(process.args())?.clone(),
        env: required(process.env())?.clone(),
    };
    Ok(Lowered {
        plan,
        scope: groups.scope(resources),
    })
}

fn host_id(mappings: &Option<Vec<LinuxIdMapping>>) -> io::Result<u32> {
    Ok(required(&required(mappings)?.first())?.host_id())
}

fn flag_of(namespace: LinuxNamespaceType) -> libc::c_int {
    match namespace {
        LinuxNamespaceType::User => libc::CLONE_NEWUSER,
        LinuxNamespaceType::Mount => libc::CLONE_NEWNS,
        LinuxNamespaceType::Pid => libc::CLONE_NEWPID,
        LinuxNamespaceType::Network => libc::CLONE_NEWNET,
        LinuxNamespaceType::Ipc => libc::CLONE_NEWIPC,
        LinuxNamespaceType::Uts => libc::CLONE_NEWUTS,
        LinuxNamespaceType::Cgroup => libc::CLONE_NEWCGROUP,
        LinuxNamespaceType::Time => libc::CLONE_NEWTIME,
    }
}
