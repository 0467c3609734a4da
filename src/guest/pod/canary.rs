//! The two ends of the proof that a NetworkPolicy holds.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

const CANARY_PORT: u16 = 8000;
const ATTEMPT: Duration = Duration::from_secs(1);
const SETTLES_WITHIN: Duration = Duration::from_secs(15);
/// A packet may be lost, or a route be missing for a moment, on a network that is open.
const CLOSED_FOR: Duration = Duration::from_secs(2);

pub fn listen(lives_for: Duration) -> io::Result<()> {
    let any = [
        SocketAddr::from((Ipv6Addr::UNSPECIFIED, CANARY_PORT)),
        (Ipv4Addr::UNSPECIFIED, CANARY_PORT).into(),
    ];
    let listener = TcpListener::bind(any.as_slice())?;
    thread::Builder::new().spawn(move || {
        for connection in listener.incoming() {
            drop(connection);
        }
    })?;
    thread::sleep(lives_for);
    Ok(())
}

/// Waits for the canary to be `open` or `closed` to this pod, and prints what it found.
/// For `still-closed`, one connection settles that it is not.
pub fn reach(address: &str, wanted: &str) -> io::Result<()> {
    let address = SocketAddr::new(address.parse().map_err(io::Error::other)?, CANARY_PORT);
    let started = Instant::now();
    let mut last_open = Instant::now();
    let found = loop {
        let is_open = TcpStream::connect_timeout(&address, ATTEMPT).is_ok();
        if is_open {
            last_open = Instant::now();
        }
        match wanted {
            "open" | "still-closed" if is_open => break "open",
            "closed" if last_open.elapsed() >= CLOSED_FOR => break wanted,
            "still-closed" if started.elapsed() >= ATTEMPT => break wanted,
            _ if started.elapsed() > SETTLES_WITHIN => {
                break if is_open { "open" } else { "unsure" };
            }
            _ => thread::sleep(ATTEMPT / 10),
        }
    };
    println!("{found}");
    Ok(())
}
