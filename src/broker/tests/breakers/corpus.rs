//! Runs of an agent, as lists of commands and what they printed.

#[derive(Clone)]
pub struct Step {
    pub command: String,
    pub output: String,
    pub failed: bool,
}

pub fn passes(command: impl Into<String>, output: impl Into<String>) -> Step {
    Step {
        command: command.into(),
        output: output.into(),
        failed: false,
    }
}

pub fn fails(command: impl Into<String>, output: impl Into<String>) -> Step {
    Step {
        failed: true,
        ..passes(command, output)
    }
}

fn times(count: usize, steps: impl Fn(usize) -> Vec<Step>) -> Vec<Step> {
    (0..count).flat_map(steps).collect()
}

const REFUSED: &str = "curl: (7) Failed to connect to localhost port 8000: Connection refused";

/// Each is slow, dull or repetitive, and none is stuck.
pub fn healthy_runs() -> Vec<(&'static str, Vec<Step>)> {
    let scaffold = |n| {
        let commands = [
            "mkdir -p m#",
            "touch m#/a",
            "chmod +x m#/a",
            "cp m#/a m#/b",
            "git add m#",
            "ln -s a m#/c",
            "cd .",
        ];
        commands
            .map(|command| passes(command.replace('#', &format!("{n}")), ""))
            .into()
    };
    let rename = |n| {
        vec![
            passes(format!("sed -i s/old/new/ src/{n}.rs"), ""),
            passes("cargo check", "Finished"),
            passes("git diff --check", ""),
        ]
    };
    let fix_a_test = |n| {
        vec![
            passes(format!("sed -i {n}d a.py"), ""),
            fails("pytest -q", "1 failed"),
        ]
    };
    let restart = |n| {
        let polls = vec![fails("curl localhost:8000", REFUSED); 6];
        [
            vec![passes(format!("./serve --workers {n} &"), "")],
            polls,
            vec![passes("curl localhost:8000", "ok")],
        ]
        .concat()
    };
    let read = |n| {
        vec![passes(
            format!("cat src/{n}.rs"),
            format!("// Part {n}\nfn main() {{}}"),
        )]
    };
    vec![
        ("silent commands", times(10, scaffold)),
        (
            "one edit in 400 files, each checked in the same way",
            times(400, rename),
        ),
        (
            "a test that fails the same way through 40 edits",
            times(40, fix_a_test),
        ),
        (
            "a server that is polled as it boots, five times over",
            times(5, restart),
        ),
        (
            "a slow server, polled with pauses",
            vec![fails("sleep 2; curl localhost:8000", REFUSED); 60],
        ),
        (
            "pauses between the polls",
            times(40, |_| {
                vec![passes("sleep 5", ""), fails("curl localhost:8000", REFUSED)]
            }),
        ),
        (
            "a long build whose log stands still",
            vec![passes("sleep 30; tail -n 1 build.log", "Linking"); 120],
        ),
        (
            "a job that reports its progress",
            times(50, |n| {
                vec![fails("./status", format!("not ready: {n} of 50"))]
            }),
        ),
        (
            "searches that find nothing",
            times(60, |n| vec![fails(format!("grep -r name_{n} ."), "")]),
        ),
        (
            "every file read again after a compaction",
            [times(80, read), times(80, read)].concat(),
        ),
        (
            "a flaky test, run 20 times to be sure",
            vec![passes("pytest -q test_race.py", "1 passed"); 20],
        ),
    ]
}
