//! The system calls that the standard library lacks. Constants are those of x86-64 and AArch64.

use std::ffi::{CString, c_char, c_int, c_long, c_short, c_uint, c_ulong, c_void};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::ptr::null;

/// Each is the same bit as a flag of `mount` and as an attribute of `mount_setattr`.
pub const READ_ONLY: u64 = 1;
pub const NO_SETUID: u64 = 2;
pub const NO_DEVICES: u64 = 4;
pub const NO_PROGRAMS: u64 = 8;

const MS_BIND: u64 = 0x1000;
const MS_REC: u64 = 0x4000;
const MS_PRIVATE: u64 = 0x4_0000;
const MNT_DETACH: c_int = 2;
const AT_FDCWD: c_long = -100;
const O_PATH: c_int = 0o10_000_000;
const CLONE_PIDFD: u64 = 0x1000;
const CLONE_NEWCGROUP: u64 = 0x200_0000;
const CLONE_NEWNET: u64 = 0x4000_0000;
const MADE_BY_CHILD: u64 = CLONE_NEWCGROUP | CLONE_NEWNET;
const CLONE_INTO_CGROUP: u64 = 0x2_0000_0000;
const SYS_CLONE3: c_long = 435;
const SYS_CLOSE_RANGE: c_long = 436;
const SYS_MOUNT_SETATTR: c_long = 442;
const SYS_PIVOT_ROOT: c_long = if cfg!(target_arch = "x86_64") {
    155
} else {
    41
};
const SYS_RT_SIGACTION: c_long = if cfg!(target_arch = "x86_64") {
    13
} else {
    134
};
const SIGKILL: c_int = 9;
const SIGPIPE: c_int = 13;
const SIGCHLD: u64 = 17;
const LAST_SIGNAL: c_int = 64;
const P_PID: c_int = 1;
const WNOHANG: c_int = 1;
const WEXITED: c_int = 4;
const WNOWAIT: c_int = 0x100_0000;
const CLD_KILLED: c_int = 2;
const PR_SET_PDEATHSIG: c_int = 1;
const PR_SET_SECCOMP: c_int = 22;
const PR_CAPBSET_DROP: c_int = 24;
const PR_SET_NO_NEW_PRIVS: c_int = 38;
const SECCOMP_MODE_FILTER: c_ulong = 2;
const POLLIN: c_short = 1;
const AF_INET: c_int = 2;
const SOCK_DGRAM: c_int = 2;
const SIOCSIFFLAGS: c_ulong = 0x8914;
const IFF_UP: u8 = 1;

/// A descriptor, the events that are asked for, and those that came.
#[repr(C)]
struct PollFd(c_int, c_short, c_short);

unsafe extern "C" {
    safe fn setsid() -> c_int;
    safe fn umask(mask: u32) -> u32;
    safe fn kill(pid: c_int, signal: c_int) -> c_int;
    safe fn unshare(flags: c_int) -> c_int;
    safe fn setresuid(real: u32, effective: u32, saved: u32) -> c_int;
    safe fn setresgid(real: u32, effective: u32, saved: u32) -> c_int;
    safe fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int;
    safe fn _exit(status: c_int) -> !;
    fn close(fd: c_int) -> c_int;
    fn setgroups(count: usize, groups: *const u32) -> c_int;
    fn sethostname(name: *const u8, length: usize) -> c_int;
    fn poll(fds: *mut PollFd, count: c_ulong, timeout: c_int) -> c_int;
    fn waitid(kind: c_int, id: c_int, info: *mut [c_int; 32], options: c_int) -> c_int;
    #[link_name = "mount"]
    fn mount_call(
        source: *const c_char,
        target: *const c_char,
        kind: *const c_char,
        flags: u64,
        data: *const c_void,
    ) -> c_int;
    fn umount2(target: *const c_char, flags: c_int) -> c_int;
    fn prctl(option: c_int, ...) -> c_int;
    fn ioctl(fd: c_int, request: c_ulong, ...) -> c_int;
    fn syscall(number: c_long, ...) -> c_long;
}

fn checked(result: impl Into<c_long>) -> io::Result<()> {
    if result.into() < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// Nothing of the runner's may reach a container: no terminal, no open file and no ignored signal.
pub fn drop_what_was_inherited() {
    setsid();
    umask(0);
    // SAFETY: this program has opened nothing yet, and has no handler that it needs.
    unsafe {
        if syscall(SYS_CLOSE_RANGE, 3 as c_uint, c_uint::MAX, 0 as c_uint) < 0 {
            exit_at_once(1);
        }
        // The standard library resets that one when it starts the guest.
        for number in (1..=LAST_SIGNAL).filter(|number| *number != SIGPIPE) {
            // The C library's own function passes over two of them.
            let default = [0u64; 4];
            syscall(
                SYS_RT_SIGACTION,
                number,
                &raw const default,
                null::<c_void>(),
                size_of::<u64>(),
            );
        }
    }
}

pub fn use_usual_umask() {
    umask(0o022);
}

pub fn exit_at_once(status: c_int) -> ! {
    _exit(status)
}

pub fn close_stdout() {
    // SAFETY: nothing here writes to it.
    unsafe { close(1) };
}

pub fn leave_other_groups() {
    // SAFETY: an empty list is not read.
    unsafe { setgroups(0, null()) };
}

pub struct Child {
    pub pid: c_int,
    handle: OwnedFd,
}

/// As `fork`, into new namespaces and a control group. It gives `None` in the child.
pub fn clone(namespaces: u64, group: Option<&File>) -> io::Result<Option<Child>> {
    let mut handle: c_int = -1;
    // As `struct clone_args`.
    let mut arguments = [0; 11];
    arguments[0] = namespaces & !MADE_BY_CHILD | CLONE_PIDFD;
    arguments[1] = &raw mut handle as u64;
    arguments[4] = SIGCHLD;
    if let Some(group) = group {
        arguments[0] |= CLONE_INTO_CGROUP;
        arguments[10] = group.as_raw_fd() as u64;
    }
    // SAFETY: this process has one thread, and the child shares no memory. The descriptor has no other owner.
    unsafe {
        let pid = syscall(SYS_CLONE3, &raw mut arguments, size_of_val(&arguments));
        checked(pid)?;
        Ok((pid > 0).then(|| Child {
            pid: pid as c_int,
            handle: OwnedFd::from_raw_fd(handle),
        }))
    }
}

impl Child {
    pub fn wait_for_end_or_hang_up_of_stdin(&self) {
        // A hang-up is reported without being asked for.
        let mut fds = [PollFd(self.handle.as_raw_fd(), POLLIN, 0), PollFd(0, 0, 0)];
        // SAFETY: the pointer and the count describe one live array.
        while checked(unsafe { poll(fds.as_mut_ptr(), 2, -1) })
            .is_err_and(|error| error.kind() == io::ErrorKind::Interrupted)
        {}
    }

    pub fn has_ended_by_signal(&self) -> bool {
        let mut info = [0; 32];
        // SAFETY: `info` has the size of `siginfo_t`, whose third field is its code.
        unsafe { waitid(P_PID, self.pid, &mut info, WEXITED | WNOHANG | WNOWAIT) };
        info[2] == CLD_KILLED
    }

    /// The first process of a namespace is reaped only once all the others are gone.
    pub fn kill_and_wait(self) {
        kill(self.pid, SIGKILL);
        // SAFETY: the array has the size of `siginfo_t`.
        unsafe { waitid(P_PID, self.pid, &mut [0; 32], WEXITED) };
    }
}

/// Those of `namespaces` that `clone` left out.
pub fn unshare_the_rest(namespaces: u64) -> io::Result<()> {
    checked(unshare((namespaces & MADE_BY_CHILD) as c_int))
}

pub fn become_user(id: u32) -> io::Result<()> {
    checked(setresgid(id, id, id))?;
    checked(setresuid(id, id, id))
}

fn set_option(option: c_int, value: c_ulong) -> io::Result<()> {
    // SAFETY: each option that is used here takes integers only.
    checked(unsafe { prctl(option, value, 0 as c_ulong, 0 as c_ulong, 0 as c_ulong) })
}

/// A change of user would undo it.
pub fn die_with_parent() -> io::Result<()> {
    set_option(PR_SET_PDEATHSIG, SIGKILL as c_ulong)
}

pub fn forbid_new_privileges() -> io::Result<()> {
    set_option(PR_SET_NO_NEW_PRIVS, 1)
}

/// Narrows the bounding set. The others follow it when the guest is started.
pub fn keep_only_capabilities(kept: u64) -> io::Result<()> {
    for capability in (0..64).filter(|bit| kept & 1 << bit == 0) {
        match set_option(PR_CAPBSET_DROP, capability) {
            // It is past the kernel's last.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => break,
            dropped => dropped?,
        }
    }
    Ok(())
}

pub fn install_filter(instructions: &[u64]) -> io::Result<()> {
    #[repr(C)]
    struct Program(u16, *const u64);

    let program = Program(instructions.len() as u16, instructions.as_ptr());
    // SAFETY: `program` has the layout of `struct sock_fprog`, and describes one live slice.
    checked(unsafe { prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &raw const program) })
}

pub fn set_hostname(name: &str) -> io::Result<()> {
    // SAFETY: the pointer and the length describe one live string.
    checked(unsafe { sethostname(name.as_ptr(), name.len()) })
}

pub fn bring_up_loopback() -> io::Result<()> {
    // As `struct ifreq`: a name of 16 bytes, and then the flags.
    let mut request = [0u8; 40];
    request[..2].copy_from_slice(b"lo");
    request[16] = IFF_UP;
    let socket = socket(AF_INET, SOCK_DGRAM, 0);
    checked(socket)?;
    // SAFETY: `request` outlives the call, and the descriptor has no other owner.
    unsafe {
        let socket = OwnedFd::from_raw_fd(socket);
        checked(ioctl(socket.as_raw_fd(), SIOCSIFFLAGS, &raw const request))
    }
}

/// It can be named, and not read.
pub fn open_path(path: &str) -> io::Result<File> {
    File::options().read(true).custom_flags(O_PATH).open(path)
}

fn mount_any(source: &str, target: &str, kind: &str, flags: u64, data: &str) -> io::Result<()> {
    let [source, target, kind, data] = [source, target, kind, data].map(CString::new);
    let (source, target, kind, data) = (source?, target?, kind?, data?);
    // SAFETY: each pointer is to a string that outlives the call.
    checked(unsafe {
        mount_call(
            source.as_ptr(),
            target.as_ptr(),
            kind.as_ptr(),
            flags,
            data.as_ptr().cast(),
        )
    })
}

pub fn keep_mounts_private() -> io::Result<()> {
    mount_any("", "/", "", MS_REC | MS_PRIVATE, "")
}

pub fn mount(kind: &str, target: &str, flags: u64, settings: &str) -> io::Result<()> {
    mount_any(kind, target, kind, flags, settings)
}

pub fn bind(source: &str, target: &str) -> io::Result<()> {
    mount_any(source, target, "", MS_BIND, "")
}

/// Adds to a mount's restrictions. A remount would have to repeat those that the host has locked.
pub fn restrict(target: &str, restrictions: u64) -> io::Result<()> {
    let target = CString::new(target)?;
    // As `struct mount_attr`.
    let attributes = [restrictions, 0, 0, 0];
    let size = size_of_val(&attributes);
    // SAFETY: both pointers outlive the call, and the size is that of the array.
    checked(unsafe {
        syscall(
            SYS_MOUNT_SETATTR,
            AT_FDCWD,
            target.as_ptr(),
            0 as c_uint,
            &raw const attributes,
            size,
        )
    })
}

/// Makes the working directory the root, and lets go of every mount of the host's.
pub fn enter_root() -> io::Result<()> {
    let here = c".".as_ptr();
    // SAFETY: the path is a constant. The old root ends up over the new one, and is taken off.
    unsafe {
        checked(syscall(SYS_PIVOT_ROOT, here, here))?;
        checked(umount2(here, MNT_DETACH))?;
    }
    std::env::set_current_dir("/")
}
