//! The two ends of the proof that a NetworkPolicy holds.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

const CANARY_PORT: u16 = 8000;
const ATTEMPT: Duration = Duration::from_secs(1);
const SETTLES_WITHIN: Duration = Duration::from_secs(15);
/// One packet may be lost on a network that is open.
const FAILURES_IN_A_ROW: u32 = 2;

pub fn listen(lives_for: Duration) -> io::Result<()> {
    let any = [SocketAddr::from((Ipv6Addr::UNSPECIFIED, CANARY_PORT)), (Ipv4Addr::UNSPECIFIED, CANARY_PORT).into()];
    let listener = TcpListener::bind(any.as_slice())?;
    thread::Builder::new().spawn(move || listener.incoming().for_each(drop))?;
    thread::sleep(lives_for);
    Ok(())
}

/// Waits for the canary to be `open` or `closed` to this pod, and prints which it was last.
pub fn reach(address: &str, wanted: &str) -> io::Result<()> {
    let address = SocketAddr::new(address.parse().map_err(io::Error::other)?, CANARY_PORT);
    let (started, mut failures) = (Instant::now(), 0);
    loop {
        failures = if TcpStream::connect_timeout(&address, ATTEMPT).is_ok() { 0 } else { failures + 1 };
        let found = match failures {
            0 => "open",
            FAILURES_IN_A_ROW.. => "closed",
            _ => "unsure",
        };
        if found == wanted || started.elapsed() > SETTLES_WITHIN {
            println!("{found}");
            return Ok(());
        }
        thread::sleep(ATTEMPT / 10);
    }
}
