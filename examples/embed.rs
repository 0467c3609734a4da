//! Runs a command in a sealed turn, prints its events, and decides which hosts it may reach.
//!
//!     cargo run --example embed -- curl -sI https://example.com https://example.org

use agentnode::{Answer, Event, Turn};

fn main() -> Result<(), agentnode::Error> {
    let mut turn = Turn::command(std::env::args_os().skip(1))
        .policy("network.ask = ['@public']\nlimits.timeout = '1m'")
        .output(std::io::stdout(), std::io::stderr())
        .start()?;
    let handle = turn.handle();
    for event in turn.by_ref() {
        eprintln!("{event:?}");
        if let Event::Question { id, subject, .. } = event {
            let answer = match subject.as_str() {
                "reach example.com:443" => Answer::Turn,
                _ => Answer::Deny,
            };
            handle.answer(&id, answer)?;
        }
    }
    eprintln!("turn {} exited {}", handle.id(), turn.wait()?);
    Ok(())
}
