//! Run as the command of a turn by `sandbox doctor`: prints what it finds, one `name=value` a line.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::{fs, io};

use crate::surroundings;
use crate::wire::message::WRITABLE;

const READ_ONLY_FILE_SYSTEM: i32 = 30;

pub fn report() -> io::Result<()> {
    println!("uid={}", surroundings::status("Uid").unwrap_or_default());
    println!("faults={}", surroundings::lacking().join(", "));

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
