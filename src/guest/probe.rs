//! Run as the command of a turn by `sandbox doctor`: prints what it finds, one `name=value` a line.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::{fs, io};

use crate::surroundings;
use crate::wire::message::WRITABLE;

const READ_ONLY_FILE_SYSTEM: i32 = 30;

pub fn report() -> io::Result<()> {
    let status = fs::read_to_string("/proc/self/status")?;
    let field = |name: &str| {
        let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        line.and_then(|line| line.split_whitespace().next()).unwrap_or("unknown")
    };
    println!("uid={}", field("Uid"));
    println!("capabilities={}", field("CapBnd"));
    println!("no_new_privileges={}", field("NoNewPrivs"));
    println!("seccomp={}", field("Seccomp"));

    let write_in = |dir: &str| fs::write(format!("{dir}/.probe"), "probe");
    let refusal = write_in("").err().and_then(|error| error.raw_os_error());
    println!("root_read_only={}", refusal == Some(READ_ONLY_FILE_SYSTEM));
    println!("scratch_writable={}", WRITABLE.iter().all(|dir| write_in(dir).is_ok()));

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    println!("loopback={}", TcpStream::connect(listener.local_addr()?).is_ok());
    println!("interfaces={}", surroundings::interfaces_up()?.join(","));
    println!("wire_reachable={}", fs::read_link("/proc/1/fd/0").is_ok());

    let limit = |names| surroundings::control_group(names).unwrap_or_default();
    println!("memory={}", limit(["memory.max", "memory/memory.limit_in_bytes"]).trim());
    println!("processes={}", limit(["pids.max", "pids/pids.max"]).trim());
    Ok(())
}
