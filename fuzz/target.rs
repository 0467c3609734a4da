//! Every fuzz target. Its name chooses what it checks.
#![no_main]

use agentnode::fuzzing::{self, Target};

fn target() -> Target {
    match env!("CARGO_BIN_NAME") {
        "frames" => fuzzing::FRAMES,
        "dns" => fuzzing::DNS,
        "tls_hello" => fuzzing::TLS_HELLO,
        "host_patterns" => fuzzing::HOST_PATTERNS,
        "stream_metering" => fuzzing::STREAM_METERING,
        "change_sets" => fuzzing::CHANGE_SETS,
        "canonical_json" => fuzzing::CANONICAL_JSON,
        "git_push" => fuzzing::GIT_PUSH,
        other => panic!("there is no target {other}"),
    }
}

fn plant_seeds() {
    let Some(corpus) = std::env::var_os("CORPUS") else {
        return;
    };
    for (number, seed) in (target().seeds)().iter().enumerate() {
        std::fs::write(
            std::path::Path::new(&corpus).join(format!("seed-{number}")),
            seed,
        )
        .unwrap();
    }
}

libfuzzer_sys::fuzz_target!(init: plant_seeds(), |input: &[u8]| (target().check)(input));
