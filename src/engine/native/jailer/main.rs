//! The jailer: the program that makes a native container, and is its parent.
//!
//! It needs no privilege, and runs on one thread, which namespaces require and a runner can't offer. It
//! trusts its plan, and decides nothing. A step that fails ends it. Start reading at [`run`]. The system
//! calls that need `unsafe` are in `sys.rs`.
#![cfg(target_os = "linux")]

mod groups;
mod mounts;
#[path = "../plan.rs"]
mod plan;
mod removal;
mod sys;

#[path = "../../../wire"]
mod wire {
    #[expect(dead_code, unused_imports, unused_macros)]
    pub mod codec;
}

use std::convert::Infallible;
use std::fmt::Display;
use std::fs::{self, DirBuilder, File};
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use groups::Groups;
use plan::Plan;
use wire::codec::Codec;

fn main() -> ExitCode {
    sys::drop_what_was_inherited();
    let words: Vec<_> = std::env::args().skip(1).collect();
    let result = match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["run", dir] => run(Path::new(dir)),
        ["remove-container", dir] => removal::remove(Path::new(dir), true),
        ["remove", dir] => removal::remove(Path::new(dir), false),
        _ => Err(io::Error::other("this program is agentnode's own")),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "{error}");
            ExitCode::FAILURE
        }
    }
}

trait Step<T> {
    /// Names the step in its error.
    fn step(self, what: impl Display) -> io::Result<T>;
}

impl<T> Step<T> for io::Result<T> {
    fn step(self, what: impl Display) -> io::Result<T> {
        self.map_err(|cause| io::Error::new(cause.kind(), format!("cannot {what}: {cause}")))
    }
}

fn read_plan(dir: &Path) -> io::Result<Plan> {
    Plan::decode(&mut fs::read(dir.join(plan::FILE))?.as_slice())
}

/// Returns once no process of the container is left. Our stdin and stdout are its wire.
fn run(dir: &Path) -> io::Result<()> {
    let own = File::open(dir)?;
    own.lock()?;
    let plan = read_plan(dir).step("read the container's plan")?;
    let result = Groups::make(&plan.groups).and_then(|groups| start_and_watch(&plan, &groups));
    groups::remove(&plan.groups);
    // A runner that throws the directory away while it is locked leaves the deleting to us.
    own.unlock()?;
    let place = fs::read_link(format!("/proc/self/fd/{}", own.as_raw_fd()))?;
    if place
        .parent()
        .is_some_and(|above| above.ends_with(plan::TRASH))
    {
        removal::remove(&place, false)?;
    }
    result
}

/// Returns their locks.
fn prepare_directories(plan: &Plan) -> io::Result<Vec<File>> {
    for (dir, mode) in &plan.directories {
        make_directory(dir, *mode, plan.host_ids).step(format_args!("make {dir}"))?;
    }
    let mut held = Vec::new();
    for dir in &plan.held {
        let dir = File::open(dir).step(format_args!("open {dir}"))?;
        dir.lock_shared()?;
        held.push(dir);
    }
    Ok(held)
}

fn make_directory(dir: &str, mode: u32, (user, group): (u32, u32)) -> io::Result<()> {
    match DirBuilder::new().mode(mode).create(dir) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made.and_then(|()| std::os::unix::fs::lchown(dir, Some(user), Some(group))),
    }
}

fn start_and_watch(plan: &Plan, groups: &Groups) -> io::Result<()> {
    let (may_go_on, mut tell) = io::pipe()?;
    // Only root can, and only root's groups would open anything in a container.
    sys::leave_other_groups();
    let child = sys::clone(plan.namespaces, groups.of_version_2()).step("make the namespaces")?;
    let Some(child) = child else {
        drop(tell);
        let Err(error) = become_container(plan, groups, may_go_on);
        let _ = writeln!(io::stderr(), "{error}");
        sys::exit_at_once(1);
    };

    // The child makes its network meanwhile.
    let held = prepare_directories(plan).and_then(|held| {
        map_ids(child.pid, plan).step("give the container its user")?;
        tell.write_all(&[0]).map(|()| held)
    });
    if held.is_ok() {
        sys::close_stdout();
        // So the container ends with its runner, whatever its guest does.
        child.wait_for_end_or_hang_up_of_stdin();
    }
    let was_killed = child.has_ended_by_signal();
    child.kill_and_wait();
    if was_killed && groups::ran_out_of_memory(&plan.groups) {
        return Err(io::Error::other("it ran out of memory"));
    }
    held.map(drop)
}

fn map_ids(pid: i32, plan: &Plan) -> io::Result<()> {
    let (user, group) = plan.host_ids;
    fs::write(format!("/proc/{pid}/setgroups"), "deny")?;
    fs::write(
        format!("/proc/{pid}/uid_map"),
        format!("{} {user} 1", plan.id),
    )?;
    fs::write(
        format!("/proc/{pid}/gid_map"),
        format!("{} {group} 1", plan.id),
    )
}

/// In the new namespaces, where it has every capability until the last steps.
fn become_container(
    plan: &Plan,
    groups: &Groups,
    mut may_go_on: PipeReader,
) -> io::Result<Infallible> {
    groups.join().step("join the control groups")?;
    // After the join, so that its own group is the top of what it sees.
    sys::unshare_the_rest(plan.namespaces).step("make the namespaces")?;
    may_go_on.read_exact(&mut [0])?;
    // A container that root starts has another user, who can't reach the state directory.
    let sources = mounts::Sources::open(&plan.mounts)?;
    sys::become_user(plan.id).step("become the container's user")?;
    sys::die_with_parent()?;
    sys::set_hostname(&plan.hostname).step("set the host name")?;
    sys::bring_up_loopback().step("bring loopback up")?;

    mounts::mount_all(&plan.mounts, &sources)?;
    for (name, value) in &plan.sysctls {
        fs::write(format!("proc/sys/{}", name.replace('.', "/")), value)
            .step(format_args!("set {name}"))?;
    }
    for path in &plan.read_only_paths {
        mounts::make_read_only(path)?;
    }
    for path in &plan.masked_paths {
        mounts::mask(path)?;
    }
    sys::enter_root().step("enter the container's root")?;

    sys::keep_only_capabilities(plan.capabilities).step("drop the capabilities")?;
    sys::forbid_new_privileges().step("set no-new-privileges")?;
    sys::install_filter(&plan.filter).step("install the seccomp filter")?;
    let (program, arguments) = plan.argv.split_first().ok_or(io::ErrorKind::NotFound)?;
    let mut guest = Command::new(program);
    guest.args(arguments).env_clear();
    guest.envs(plan.env.iter().filter_map(|pair| pair.split_once('=')));
    sys::use_usual_umask();
    Err(guest.exec()).step("start the guest")
}
