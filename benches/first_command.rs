//! For `make bench`: times a `Sandbox` from its start to its first command's end, and then a baseline's command.
//! Its arguments are the number of rounds, and that command. It prints both times of each round, in milliseconds.

use std::error::Error;
use std::process::Command;
use std::time::{Duration, Instant};

use agentnode::{Exec, Sandbox, Turn};

/// So that the next spare is ready, and neither side pays for the other.
const PAUSE: Duration = Duration::from_millis(250);

fn main() -> Result<(), Box<dyn Error>> {
    let words: Vec<_> = std::env::args().skip(1).collect();
    let (rounds, program) = (words[0].parse()?, &words[1]);
    for _ in 0..rounds {
        let started = Instant::now();
        let sandbox = Sandbox::start(Turn::idle())?;
        let finished = sandbox.exec(Exec::new(["true"]))?;
        let ours = started.elapsed();
        assert_eq!(finished.status, 0);
        sandbox.stop()?;
        std::thread::sleep(PAUSE);

        let started = Instant::now();
        let status = Command::new(program).args(&words[2..]).status()?;
        let theirs = started.elapsed();
        assert!(status.success());
        std::thread::sleep(PAUSE);
        println!(
            "{} {}",
            ours.as_secs_f64() * 1e3,
            theirs.as_secs_f64() * 1e3
        );
    }
    Ok(())
}
