//! The system calls that the standard library lacks. Constants are those of x86-64 and AArch64.

use std::ffi::{CString, c_char, c_int, c_long, c_short, c_ulong, c_void};
use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

pub const READABLE: c_short = 0x1;
pub const WRITABLE: c_short = 0x4;
pub const SIGHUP: c_int = 1;
pub const SIGKILL: c_int = 9;
pub const SIGUSR1: c_int = 10;
pub const SIGUSR2: c_int = 12;
pub const SIGTERM: c_int = 15;
pub const SIGCONT: c_int = 18;
pub const SIGSTOP: c_int = 19;

const SIGCHLD: c_int = 17;
const SIG_SETMASK: c_int = 2;
const WNOHANG: c_int = 1;
const PR_SET_DUMPABLE: c_int = 4;
const PR_SET_SECCOMP: c_int = 22;
const SECCOMP_MODE_FILTER: c_ulong = 2;
const PR_SET_CHILD_SUBREAPER: c_int = 36;
const PR_GET_NO_NEW_PRIVS: c_int = 39;
const F_SETFL: c_int = 4;
const F_SETPIPE_SZ: c_int = 1031;
const O_WRONLY: c_int = 0o1;
const O_NOCTTY: c_int = 0o400;
const O_NONBLOCK: c_int = 0o4000;
const O_CLOEXEC: c_int = 0o2_000_000;
const TIOCSCTTY: c_ulong = 0x540e;
const TIOCSWINSZ: c_ulong = 0x5414;
const TIOCGPTN: c_ulong = 0x8004_5430;
const TIOCSPTLCK: c_ulong = 0x4004_5431;
const CLOCK_REALTIME_COARSE: c_int = 5;
const SOL_SOCKET: c_int = 1;
const SO_LINGER: c_int = 13;
const SHUT_WR: c_int = 1;
const SIOCGIFFLAGS: c_ulong = 0x8913;
const SIOCSIFFLAGS: c_ulong = 0x8914;
const CLONE_NEWUSER: c_int = 0x1000_0000;
const RLIMIT_CORE: c_int = 4;
const RLIMIT_NOFILE: c_int = 7;

/// More than the guest can have open.
pub const MAX_DESCRIPTORS: c_int = 2 * crate::wire::frame::MAX_OF_HOST as c_int;

type SignalSet = [u64; 16];

#[repr(C)]
pub struct PollFd {
    fd: RawFd,
    events: c_short,
    revents: c_short,
}

unsafe extern "C" {
    safe fn kill(pid: c_int, signal: c_int) -> c_int;
    safe fn setsid() -> c_int;
    safe fn listen(fd: c_int, backlog: c_int) -> c_int;
    safe fn shutdown(fd: c_int, how: c_int) -> c_int;
    safe fn _exit(status: c_int) -> !;
    safe fn unshare(flags: c_int) -> c_int;
    safe fn inotify_init1(flags: c_int) -> c_int;
    fn inotify_add_watch(fd: c_int, path: *const c_char, mask: u32) -> c_int;
    fn fork() -> c_int;
    fn llistxattr(path: *const c_char, names: *mut u8, size: usize) -> isize;
    fn lremovexattr(path: *const c_char, name: *const c_char) -> c_int;
    fn close(fd: c_int) -> c_int;
    #[link_name = "poll"]
    fn poll_fds(fds: *mut PollFd, count: c_ulong, timeout: c_int) -> c_int;
    fn prctl(option: c_int, ...) -> c_int;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    fn ioctl(fd: c_int, request: c_ulong, ...) -> c_int;
    fn open(path: *const c_char, flags: c_int, ...) -> c_int;
    fn write(fd: c_int, data: *const c_void, length: usize) -> isize;
    fn waitpid(pid: c_int, status: *mut c_int, options: c_int) -> c_int;
    fn sigprocmask(how: c_int, set: *const SignalSet, old: *mut SignalSet) -> c_int;
    fn signalfd(fd: c_int, set: *const SignalSet, flags: c_int) -> c_int;
    fn clock_gettime(clock: c_int, time: *mut [c_long; 2]) -> c_int;
    fn statvfs(path: *const c_char, stats: *mut [u64; 16]) -> c_int;
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, size: u32) -> c_int;
    fn getrlimit(resource: c_int, limit: *mut [u64; 2]) -> c_int;
    fn setrlimit(resource: c_int, limit: *const [u64; 2]) -> c_int;
}

fn checked(result: c_int) -> io::Result<c_int> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

pub fn open_inotify() -> io::Result<File> {
    let fd = checked(inotify_init1(O_CLOEXEC))?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { File::from_raw_fd(fd) })
}

pub fn add_watch(inotify: &File, dir: &std::path::Path, mask: u32) -> io::Result<u32> {
    let dir = CString::new(dir.as_os_str().as_encoded_bytes())?;
    // SAFETY: the path outlives the call.
    let watch = unsafe { inotify_add_watch(inotify.as_raw_fd(), dir.as_ptr(), mask) };
    Ok(checked(watch)? as u32)
}

impl PollFd {
    pub fn new(file: &impl AsRawFd, events: c_short) -> Self {
        // A negative descriptor is skipped; otherwise a hang-up is reported without being asked for.
        Self {
            fd: if events == 0 { -1 } else { file.as_raw_fd() },
            events,
            revents: 0,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.revents != 0
    }
}

pub fn poll(fds: &mut [PollFd], timeout: Duration) -> io::Result<()> {
    // SAFETY: the pointer and the count describe one live slice.
    let result = unsafe { poll_fds(fds.as_mut_ptr(), fds.len() as _, timeout.as_millis() as _) };
    match checked(result) {
        Err(error) if error.kind() != io::ErrorKind::Interrupted => Err(error),
        _ => Ok(()),
    }
}

/// Closes `/proc/1/fd`, `/proc/1/mem` and `ptrace` to processes of the same uid.
pub fn become_non_dumpable() -> io::Result<()> {
    // SAFETY: this option takes integers only.
    checked(unsafe { prctl(PR_SET_DUMPABLE, 0 as c_ulong) }).map(drop)
}

pub fn has_no_new_privileges() -> bool {
    // SAFETY: this option takes integers only.
    unsafe {
        prctl(
            PR_GET_NO_NEW_PRIVS,
            0 as c_ulong,
            0 as c_ulong,
            0 as c_ulong,
            0 as c_ulong,
        ) == 1
    }
}

pub fn set_nonblocking(file: &impl AsRawFd) -> io::Result<()> {
    // SAFETY: this command takes an integer only.
    checked(unsafe { fcntl(file.as_raw_fd(), F_SETFL, O_NONBLOCK) }).map(drop)
}

/// For speed alone, so a refusal is ignored.
pub fn enlarge_pipe(pipe: &impl AsRawFd) {
    // SAFETY: this command takes an integer only.
    unsafe { fcntl(pipe.as_raw_fd(), F_SETPIPE_SZ, 256 * 1024 as c_int) };
}

/// Some engines start containers with 1,024 descriptors, fewer than the connections allowed.
pub fn raise_descriptor_limit(at_least: u64) {
    let mut limit = [0; 2];
    // SAFETY: `limit` has the layout of `struct rlimit`.
    unsafe {
        if getrlimit(RLIMIT_NOFILE, &mut limit) == 0 && limit[0] < at_least {
            setrlimit(RLIMIT_NOFILE, &[at_least.min(limit[1]), limit[1]]);
        }
    }
}

/// A core dump would land in the workspace, or with the host's crash handler. A pod's spec can't forbid one.
pub fn forbid_core_dumps() {
    // SAFETY: the array has the layout of `struct rlimit`.
    unsafe { setrlimit(RLIMIT_CORE, &[0, 0]) };
}

/// Clears an interface's "up" flag, which also drops its routes.
pub fn take_down(interface: &str) -> io::Result<()> {
    let socket = std::net::UdpSocket::bind("127.0.0.1:0")?;
    let mut request = [0u64; 5];
    let mut name = [0; 16];
    for (slot, byte) in name.iter_mut().zip(interface.bytes().take(15)) {
        *slot = byte;
    }
    for (word, bytes) in request.iter_mut().zip(name.as_chunks().0) {
        *word = u64::from_ne_bytes(*bytes);
    }
    // SAFETY: `request` has the size of `struct ifreq`: a name of 16 bytes, and then the flags.
    unsafe {
        checked(ioctl(socket.as_raw_fd(), SIOCGIFFLAGS, &raw mut request))?;
        request[2] &= !1;
        checked(ioctl(socket.as_raw_fd(), SIOCSIFFLAGS, &raw const request)).map(drop)
    }
}

/// A descriptor that is readable when a child has ended. Call it before any thread is started.
pub fn child_exits() -> io::Result<File> {
    let mut set: SignalSet = [0; 16];
    set[0] = 1 << (SIGCHLD - 1);
    // SAFETY: `set` is as large as `sigset_t`, and the new descriptor has no other owner.
    unsafe {
        checked(sigprocmask(SIG_SETMASK, &set, std::ptr::null_mut()))?;
        checked(signalfd(-1, &set, O_NONBLOCK | O_CLOEXEC)).map(|fd| File::from_raw_fd(fd))
    }
}

pub enum Reaped {
    Child { pid: c_int, raw_status: c_int },
    NoneEnded,
    NoneLeft,
}

pub fn reap() -> Reaped {
    let mut raw_status = 0;
    // SAFETY: `raw_status` outlives the call.
    match unsafe { waitpid(-1, &mut raw_status, WNOHANG) } {
        0 => Reaped::NoneEnded,
        pid if pid > 0 => Reaped::Child { pid, raw_status },
        _ => Reaped::NoneLeft,
    }
}

/// A target that has already ended is no error.
pub fn signal(pid: c_int, number: c_int) {
    kill(pid, number);
}

/// For a build that has one user. The command gets a namespace in which that user has these ids.
pub fn rename_user_on_exec(command: &mut Command, (user, group): (u32, u32)) {
    let maps = [
        (c"/proc/self/uid_map", format!("{user} 0 1")),
        (c"/proc/self/gid_map", format!("{group} 0 1")),
    ];
    let prepare = move || {
        checked(unshare(CLONE_NEWUSER))?;
        for (path, map) in &maps {
            // SAFETY: the path is a constant, and the pointer and the length describe one live string.
            unsafe {
                let file = checked(open(path.as_ptr(), O_WRONLY | O_CLOEXEC))?;
                checked(write(file, map.as_ptr().cast(), map.len()) as c_int)?;
            }
        }
        Ok(())
    };
    // SAFETY: the closure makes only async-signal-safe calls, and allocates nothing.
    unsafe { command.pre_exec(prepare) };
}

/// Removes the extended attributes that a command can set, access lists among them.
pub fn remove_attributes(path: &std::path::Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_encoded_bytes())?;
    // SAFETY: with no buffer it only gives the length. Then the pointer and the length describe one live buffer,
    // and each name in that ends with its zero.
    unsafe {
        let Ok(length @ 1..) = usize::try_from(llistxattr(path.as_ptr(), std::ptr::null_mut(), 0))
        else {
            return Ok(());
        };
        let mut names = vec![0; length + 1];
        checked(llistxattr(path.as_ptr(), names.as_mut_ptr(), length) as c_int)?;
        for name in names.split_inclusive(|byte| *byte == 0) {
            if name.starts_with(b"user.") || name.starts_with(b"system.posix_acl") {
                checked(lremovexattr(path.as_ptr(), name.as_ptr().cast()))?;
            }
        }
    }
    Ok(())
}

/// Gives the command a session of its own and our filter, and makes it the kernel's choice when memory runs out.
/// With `keeps_orphans`, a keeper stays between the guest and the command.
pub fn detach_on_exec(
    command: &mut Command,
    stdin_is_terminal: bool,
    wire: [RawFd; 2],
    keeps_orphans: bool,
) {
    #[repr(C)]
    struct Program(u16, *const crate::filter::Instruction);

    let filter = crate::filter::without_user_namespaces();
    let prepare = move || {
        checked(setsid())?;
        // SAFETY: every pointer is to a constant or a local that outlives its call, and this copy of the
        // guest never uses the descriptors that it closes.
        unsafe {
            if stdin_is_terminal {
                checked(ioctl(0, TIOCSCTTY, 0 as c_ulong))?;
            }
            checked(prctl(
                PR_SET_SECCOMP,
                SECCOMP_MODE_FILTER,
                &Program(filter.len() as u16, filter.as_ptr()),
            ))?;
            // The score belongs to root while the process is non-dumpable. Once it is dumpable, commands
            // that already run can open its descriptors, so the wire goes first.
            for fd in wire {
                close(fd);
            }
            prctl(PR_SET_DUMPABLE, 1 as c_ulong);
            let score = open(c"/proc/self/oom_score_adj".as_ptr(), O_WRONLY | O_CLOEXEC);
            write(score, b"1000".as_ptr().cast(), 4);
            if keeps_orphans {
                leave_a_keeper()?;
            }
            checked(sigprocmask(SIG_SETMASK, &[0; 16], std::ptr::null_mut()))?;
        }
        Ok(())
    };
    // SAFETY: the closure makes only async-signal-safe calls, and allocates nothing.
    unsafe { command.pre_exec(prepare) };
}

/// Forks, and returns in the child. The parent adopts the child's orphans, so that even a daemon stays in its
/// tree, and exits with the child's status.
///
/// # Safety
///
/// Only for a process that was just forked, and has one thread.
unsafe fn leave_a_keeper() -> io::Result<()> {
    // SAFETY: every pointer is to a local that outlives its call, and the parent never returns.
    unsafe {
        checked(prctl(PR_SET_CHILD_SUBREAPER, 1 as c_ulong))?;
        checked(sigprocmask(
            SIG_SETMASK,
            &[u64::MAX; 16],
            std::ptr::null_mut(),
        ))?;
        let child = checked(fork())?;
        if child == 0 {
            return Ok(());
        }
        for fd in 0..MAX_DESCRIPTORS {
            close(fd);
        }
        let mut raw_status = 0;
        while ![child, -1].contains(&waitpid(-1, &mut raw_status, 0)) {}
        _exit(crate::commands::as_in_a_shell(raw_status).into())
    }
}

/// Opens a pseudo-terminal: our end, then the command's.
pub fn open_terminal(size: (u16, u16)) -> io::Result<(File, File)> {
    let mut options = OpenOptions::new();
    options.read(true).write(true).custom_flags(O_NOCTTY);
    let ours = options.open("/dev/ptmx")?;
    let mut number: c_int = 0;
    // SAFETY: both requests take a pointer to one `int`.
    unsafe {
        checked(ioctl(ours.as_raw_fd(), TIOCSPTLCK, &raw const number))?;
        checked(ioctl(ours.as_raw_fd(), TIOCGPTN, &raw mut number))?;
    }
    resize_terminal(&ours, size);
    Ok((ours, options.open(format!("/dev/pts/{number}"))?))
}

pub fn resize_terminal(terminal: &File, (rows, columns): (u16, u16)) {
    let size = [rows, columns, 0, 0];
    // SAFETY: `size` has the layout of `struct winsize`.
    unsafe { ioctl(terminal.as_raw_fd(), TIOCSWINSZ, size.as_ptr()) };
}

/// The clock that stamps files, in seconds and nanoseconds.
pub fn file_clock() -> (i64, i64) {
    let mut time = [0; 2];
    // SAFETY: `time` has the layout of `struct timespec`.
    unsafe { clock_gettime(CLOCK_REALTIME_COARSE, &mut time) };
    (time[0], time[1])
}

/// Bytes in use on the whole file system that holds `path`.
pub fn file_system_used(path: &str) -> io::Result<u64> {
    let path = CString::new(path)?;
    let mut stats = [0; 16];
    // SAFETY: `stats` is larger than `struct statvfs`, which starts with four 64-bit fields.
    checked(unsafe { statvfs(path.as_ptr(), &mut stats) })?;
    let [_, block_size, blocks, free, ..] = stats;
    Ok(blocks.saturating_sub(free).saturating_mul(block_size))
}

/// The standard library's backlog of 128 would make a burst of connections retry after a second.
pub fn deepen_backlog(listener: &impl AsRawFd) {
    listen(listener.as_raw_fd(), 4096);
}

pub fn shut_down_writing(socket: &impl AsRawFd) {
    shutdown(socket.as_raw_fd(), SHUT_WR);
}

/// Makes the close a reset, so that the program can tell a cut from an ending.
pub fn reset_on_close(socket: &impl AsRawFd) {
    let linger: [c_int; 2] = [1, 0];
    // SAFETY: `linger` has the layout and the size of `struct linger`.
    unsafe {
        setsockopt(
            socket.as_raw_fd(),
            SOL_SOCKET,
            SO_LINGER,
            linger.as_ptr().cast(),
            8,
        )
    };
}
