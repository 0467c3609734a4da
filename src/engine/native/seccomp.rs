//! The system calls that a container may make. All others fail.
//!
//! Each is one that Docker's default filter allows too. Left out besides are those for the clock, for
//! file handles, for newer kinds of memory, and all of 32-bit programs.

use serde_json::{Value, json};

/// A name that this processor lacks is passed over.
const ALLOWED: [&str; 11] = [
    // Reading and writing.
    "read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek ioctl sendfile splice tee vmsplice \
    copy_file_range readahead fadvise64 fallocate fsync fdatasync sync syncfs sync_file_range \
    io_setup io_destroy io_submit io_cancel io_getevents io_pgetevents",
    // Descriptors.
    "open openat openat2 creat close close_range dup dup2 dup3 fcntl flock pipe pipe2 eventfd eventfd2 memfd_create",
    // Names and attributes of files.
    "stat fstat lstat newfstatat fstatat statx statfs fstatfs access faccessat faccessat2 getdents getdents64 getcwd chdir \
    fchdir mkdir mkdirat rmdir rename renameat renameat2 link linkat symlink symlinkat readlink readlinkat unlink unlinkat \
    mknod mknodat truncate ftruncate chmod fchmod fchmodat umask utime utimes utimensat futimesat \
    getxattr lgetxattr fgetxattr setxattr lsetxattr fsetxattr listxattr llistxattr flistxattr \
    removexattr lremovexattr fremovexattr",
    // Waiting for events.
    "poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2 \
    inotify_init inotify_init1 inotify_add_watch inotify_rm_watch futex futex_waitv set_robust_list get_robust_list",
    // Memory.
    "brk mmap munmap mremap mprotect madvise msync mincore mlock mlock2 munlock mlockall munlockall membarrier",
    // Processes, and debugging them.
    "fork vfork execve execveat exit exit_group wait4 waitid getpid getppid gettid getpgid getpgrp setpgid getsid setsid \
    set_tid_address arch_prctl prctl rseq pidfd_open ptrace",
    // Users, and giving rights up.
    "getuid geteuid getresuid getgid getegid getresgid getgroups capget capset setfsuid setfsgid seccomp \
    landlock_create_ruleset landlock_add_rule landlock_restrict_self",
    // Signals and time.
    "kill tkill tgkill pidfd_send_signal pause alarm sigaltstack signalfd signalfd4 restart_syscall rt_sigaction \
    rt_sigprocmask rt_sigreturn rt_sigpending rt_sigsuspend rt_sigtimedwait rt_sigqueueinfo rt_tgsigqueueinfo \
    time gettimeofday clock_gettime clock_getres nanosleep clock_nanosleep getitimer setitimer \
    timer_create timer_delete timer_gettime timer_settime timer_getoverrun timerfd_create timerfd_gettime timerfd_settime",
    // Scheduling, resources and the machine.
    "sched_yield sched_getaffinity sched_setaffinity sched_getattr sched_setattr sched_getparam sched_setparam \
    sched_getscheduler sched_setscheduler sched_get_priority_min sched_get_priority_max sched_rr_get_interval \
    getpriority setpriority ioprio_get ioprio_set getrlimit setrlimit prlimit64 getrusage times getcpu uname sysinfo getrandom",
    // Sockets, once they are made.
    "socketpair bind listen accept accept4 connect shutdown getsockname getpeername getsockopt setsockopt \
    sendto recvfrom sendmsg recvmsg sendmmsg recvmmsg",
    // Messages and memory between processes, which have a namespace.
    "shmget shmat shmdt shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl \
    mq_open mq_unlink mq_timedsend mq_timedreceive mq_notify mq_getsetattr",
];
/// A container has one user, so these can name no other. A build is told that they worked.
const OF_OTHER_USERS: &str =
    "chown fchown lchown fchownat setuid setreuid setresuid setgid setregid setresgid setgroups";
const SOCKET_FAMILIES: [libc::c_int; 4] = [
    libc::AF_UNIX,
    libc::AF_INET,
    libc::AF_INET6,
    libc::AF_NETLINK,
];
/// Plain Linux, with and without random addresses and a 32-bit machine's name; and the question of which it is.
const PERSONALITIES: [u32; 4] = [0, 8, 0x2_0000, u32::MAX];
const NEW_NAMESPACES: libc::c_int = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWCGROUP;

/// As the `seccomp` of an OCI runtime specification.
pub fn profile(is_build: bool) -> Value {
    let allow_if_first = |name: &str, value: Value| json!({"names": [name], "action": "SCMP_ACT_ALLOW", "args": [{"index": 0, "op": "SCMP_CMP_EQ", "value": value}]});
    let allowed: Vec<_> = ALLOWED.iter().flat_map(|group| group.split(' ')).collect();
    let of_other_users: Vec<_> = OF_OTHER_USERS.split(' ').collect();
    let no_namespace =
        json!({"index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": NEW_NAMESPACES, "valueTwo": 0});
    let mut rules = vec![
        json!({"names": allowed, "action": "SCMP_ACT_ALLOW"}),
        json!({"names": ["clone"], "action": "SCMP_ACT_ALLOW", "args": [no_namespace]}),
    ];
    rules.extend(SOCKET_FAMILIES.map(|family| allow_if_first("socket", family.into())));
    rules.extend(PERSONALITIES.map(|kind| allow_if_first("personality", kind.into())));
    if is_build {
        rules.push(json!({"names": of_other_users, "action": "SCMP_ACT_ERRNO", "errnoRet": 0}));
        // So the guest gives a step its `USER`. Its own filter denies this to the step.
        rules.push(allow_if_first("unshare", libc::CLONE_NEWUSER.into()));
    } else {
        rules.push(json!({"names": of_other_users, "action": "SCMP_ACT_ALLOW"}));
    }
    json!({"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": libc::EPERM, "syscalls": rules})
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    #[test]
    fn no_name_is_misspelt() {
        let names = super::ALLOWED
            .iter()
            .chain([&super::OF_OTHER_USERS])
            .flat_map(|group| group.split(' '));
        let unknown: Vec<_> = names
            .filter(|name| name.parse::<syscalls::Sysno>().is_err())
            .collect();
        // That is AArch64's name for `newfstatat`.
        assert_eq!(unknown, ["fstatat"]);
    }
}
