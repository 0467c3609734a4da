//! Compiles a seccomp profile into the kernel's instructions.
//!
//! The kernel runs a new filter once for every system call, so its length is part of each start. Calls with
//! neighbouring numbers and one verdict therefore share an instruction.

use std::io;

use oci_spec::runtime::{LinuxSeccomp, LinuxSeccompAction, LinuxSeccompArg, LinuxSeccompOperator};
use syscalls::Sysno;

const LOAD: u32 = libc::BPF_LD | libc::BPF_W | libc::BPF_ABS;
const AND: u32 = libc::BPF_ALU | libc::BPF_AND | libc::BPF_K;
const IF_EQUAL: u32 = libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K;
const IF_ABOVE: u32 = libc::BPF_JMP | libc::BPF_JGT | libc::BPF_K;
const RETURN: u32 = libc::BPF_RET | libc::BPF_K;
/// Places in `struct seccomp_data`.
const NUMBER: u32 = 0;
const CONVENTION: u32 = 4;
const ARGUMENTS: u32 = 16;
const OWN_CONVENTION: u32 = if cfg!(target_arch = "x86_64") {
    0xc000_003e
} else {
    0xc000_00b7
};
const NO_SUCH_CALL: u32 = libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32;
/// From here on, a call that is denied seems not to exist, so that a C library tries its older form.
const FIRST_RECENT: usize = 424;
const CALLS: usize = 512;

/// As `struct sock_filter`, on a little-endian processor.
fn instruction(operation: u32, if_true: u8, if_false: u8, operand: u32) -> u64 {
    u64::from(operation)
        | u64::from(if_true) << 16
        | u64::from(if_false) << 24
        | u64::from(operand) << 32
}

fn plain(operation: u32, operand: u32) -> u64 {
    instruction(operation, 0, 0, operand)
}

fn unsupported() -> io::Error {
    io::Error::other("the seccomp profile has a rule that can't be compiled")
}

fn verdict(action: LinuxSeccompAction, errno: Option<u32>) -> io::Result<u32> {
    match (action, errno) {
        (LinuxSeccompAction::ScmpActAllow, None) => Ok(libc::SECCOMP_RET_ALLOW),
        (LinuxSeccompAction::ScmpActErrno, Some(errno)) => Ok(libc::SECCOMP_RET_ERRNO | errno),
        _ => Err(unsupported()),
    }
}

/// Only an argument's lower half is compared, which is all that the kernel reads of these.
fn verdict_if(condition: &LinuxSeccompArg, verdict: u32) -> io::Result<[u64; 4]> {
    let (mask, value) = match condition.op() {
        LinuxSeccompOperator::ScmpCmpEq => (u64::MAX, condition.value()),
        LinuxSeccompOperator::ScmpCmpMaskedEq => {
            (condition.value(), condition.value_two().unwrap_or(0))
        }
        _ => return Err(unsupported()),
    };
    Ok([
        plain(LOAD, ARGUMENTS + 8 * condition.index() as u32),
        plain(AND, mask as u32),
        instruction(IF_EQUAL, 0, 1, value as u32),
        plain(RETURN, verdict),
    ])
}

/// What is done for one call.
#[derive(Clone, PartialEq)]
struct Handling {
    /// Each returns if its condition holds.
    checks: Vec<u64>,
    otherwise: u32,
}

pub fn compile(profile: &LinuxSeccomp) -> io::Result<Vec<u64>> {
    let denied = verdict(profile.default_action(), profile.default_errno_ret())?;
    let by_default = |number| Handling {
        checks: Vec::new(),
        otherwise: if number < FIRST_RECENT {
            denied
        } else {
            NO_SUCH_CALL
        },
    };
    let mut calls: Vec<_> = (0..CALLS).map(by_default).collect();
    for rule in profile.syscalls().iter().flatten() {
        let verdict = verdict(rule.action(), rule.errno_ret())?;
        for call in rule
            .names()
            .iter()
            .filter_map(|name| name.parse::<Sysno>().ok())
        {
            let handling = calls.get_mut(call.id() as usize).ok_or_else(unsupported)?;
            match rule.args().as_deref() {
                None => handling.otherwise = verdict,
                Some([condition]) => handling.checks.extend(verdict_if(condition, verdict)?),
                Some(_) => return Err(unsupported()),
            }
        }
    }

    let mut program = vec![
        plain(LOAD, CONVENTION),
        instruction(IF_EQUAL, 1, 0, OWN_CONVENTION),
        plain(RETURN, NO_SUCH_CALL),
        plain(LOAD, NUMBER),
    ];
    let mut end = 0;
    for alike in calls.chunk_by(PartialEq::eq) {
        end += alike.len() as u32;
        let Handling { checks, otherwise } = &alike[0];
        let length = u8::try_from(checks.len() + 1).map_err(|_| unsupported())?;
        program.push(instruction(IF_ABOVE, length, 0, end - 1));
        program.extend(checks);
        program.push(plain(RETURN, *otherwise));
    }
    // The calls of x32 programs are among those with higher numbers.
    program.push(plain(RETURN, NO_SUCH_CALL));
    Ok(program)
}
