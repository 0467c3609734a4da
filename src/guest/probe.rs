//! Run as the command of a turn by `sandbox doctor`: prints what it finds, one `name=value` a line.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::{fs, io};

use crate::surroundings;
use crate::wire::message::WRITABLE;

pub fn report() -> io::Result<()> {
    println!("uid={}", surroundings::status("Uid").unwrap_or_default());
    println!("faults={}", surroundings::lacking().join(", "));

    let write_in = |dir: &str| fs::write(format!("{dir}/.probe"), "probe");
    let mounts = fs::read_to_string("/proc/self/mounts")?;
    let is_read_only = |line: &str| {
        matches!(
            line.split([' ', ',']).collect::<Vec<_>>()[..],
            [_, "/", _, "ro", ..]
        )
    };
    println!(
        "root_read_only={}",
        write_in("").is_err() && mounts.lines().any(is_read_only)
    );
    println!(
        "scratch_writable={}",
        WRITABLE.iter().all(|dir| write_in(dir).is_ok())
    );

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    println!(
        "loopback={}",
        TcpStream::connect(listener.local_addr()?).is_ok()
    );
    println!("interfaces={}", surroundings::interfaces_up()?.join(","));
    // gVisor lets a process of the same user in, which the host is ready for.
    println!(
        "wire_reachable={}",
        fs::read_link("/proc/1/fd/0").is_ok() && !surroundings::is_gvisor()
    );

    let limit = |names| surroundings::control_group(names).unwrap_or_default();
    println!(
        "memory={}",
        limit(["memory.max", "memory/memory.limit_in_bytes"]).trim()
    );
    println!("processes={}", limit(["pids.max", "pids/pids.max"]).trim());
    Ok(())
}
