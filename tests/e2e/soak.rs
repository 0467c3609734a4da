//! `make soak`: many mixed turns at once, while runners are killed, the engine crashes, the disk fills and the
//! provider fails. It needs a mount namespace of its own.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::Value;

use crate::harness::engines::OwnEngine;
use crate::harness::{Node, Ran, eventually, finish};

const AT_ONCE: usize = 20;
/// Each marks a turn that met the fault before its command ran.
const KILLED: &str = "#killed ";
const NO_SPACE: &str = "#no space ";
const HAS_RUN: &str = "the-command-runs";
const FILES: usize = 150;
/// A call costs one cent, and may cost five.
const PRICE: &str = r#"{"input":0,"output":1000}"#;
const CALL: &str = r#"curl -s -m 3 $ANTHROPIC_BASE_URL/v1/messages -d '{"model": "soak", "max_tokens": 50, "messages": []}'"#;

#[derive(Default)]
struct Counts(Mutex<BTreeMap<String, usize>>);

impl Counts {
    fn add(&self, what: impl Into<String>) {
        *self.0.lock().unwrap().entry(what.into()).or_default() += 1;
    }

    fn of(&self, what: &str) -> usize {
        self.0.lock().unwrap().get(what).copied().unwrap_or(0)
    }
}

/// The same on every run.
fn dice(what: impl Hash, sides: usize) -> usize {
    let mut hasher = DefaultHasher::new();
    what.hash(&mut hasher);
    hasher.finish() as usize % sides
}

/// It bills every request that it reads, also one that it then fails.
fn answer(client: TcpStream, number: usize, counts: &Counts) -> std::io::Result<()> {
    let mut client = BufReader::new(client);
    let head: Vec<_> = (&mut client)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let Some(length) = head
        .iter()
        .find_map(|line| line.strip_prefix("content-length: ")?.parse().ok())
    else {
        return Ok(());
    };
    client.read_exact(&mut vec![0; length])?;
    counts.add("provider: cents billed");
    let body =
        r#"{"type": "message", "content": [], "usage": {"input_tokens": 1, "output_tokens": 10}}"#;
    let reply = format!(
        "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    match dice(("reply", number), 8) {
        0 => {
            counts.add("fault: the provider stalled");
            client.read(&mut [0]).map(drop)
        }
        1 => {
            counts.add("fault: the provider cut its reply");
            client
                .get_mut()
                .write_all(&reply.as_bytes()[..reply.len() - 20])
        }
        _ => client.get_mut().write_all(reply.as_bytes()),
    }
}

/// Returns the turn's result, unless it was killed.
fn run_turn(
    node: &Node,
    options: &str,
    script: &str,
    number: usize,
    usual: Duration,
    counts: &Counts,
) -> Option<Ran> {
    let mut turn = node.turn(options, script);
    turn.env("AGENTNODE_WARM", dice(("warm", number), 2).to_string())
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    let (mut runner, started) = (turn.spawn().unwrap(), Instant::now());
    let kill_at = (dice(("kill", number), 8) == 0)
        .then(|| usual * dice(("when", number), 1000) as u32 / 1000);
    // Left to chance, a kill would hardly ever come in the middle of an apply.
    let staging = options
        .strip_prefix("--apply --workspace ")
        .filter(|_| dice(("mid", number), 4) == 0);
    let journal = staging
        .and_then(|rest| rest.split(' ').next())
        .map(|dir| node.path(&format!("project/{dir}/.agentnode-apply-t{number}/old-0")));
    while runner.try_wait().unwrap().is_none() {
        assert!(
            started.elapsed() < Duration::from_secs(400),
            "turn {number} hangs"
        );
        let is_applying = journal.as_ref().is_some_and(|file| file.exists());
        if is_applying || kill_at.is_some_and(|time| started.elapsed() > time) {
            counts.add(if is_applying {
                "fault: a runner was killed as it applied"
            } else {
                "fault: a runner was killed"
            });
            runner.kill().unwrap();
            if !finish(runner).stderr.contains(HAS_RUN) {
                counts.add(format!("{KILLED}{number}"));
            }
            return None;
        }
        thread::sleep(Duration::from_millis(if journal.is_some() {
            2
        } else {
            20
        }));
    }
    let ran = finish(runner);
    if ran.stderr.contains("No space left") && !ran.stderr.contains(HAS_RUN) {
        counts.add(format!("{NO_SPACE}{number}"));
    }
    // Turns that are refused at once would otherwise all be used up by one fault.
    thread::sleep(Duration::from_secs(if ran.status == 125 { 3 } else { 0 }));
    assert!(
        [0, 1, 7, 18, 28, 52, 56, 124, 125].contains(&ran.status)
            && !ran.stderr.contains("panicked"),
        "turn {number}: {ran:?}"
    );
    Some(ran)
}

fn versions_in(dir: &Path) -> Vec<String> {
    let mut versions: Vec<_> = dir
        .read_dir()
        .unwrap()
        .map(|entry| fs::read_to_string(entry.unwrap().path()).unwrap_or("not a file".into()))
        .collect();
    versions.extend((versions.len() != FILES).then(|| format!("{} files", versions.len())));
    versions.sort();
    versions.dedup();
    versions
}

/// Returns the turns that were told that their changes are pending.
fn work(
    node: &Node,
    worker: usize,
    next: &AtomicUsize,
    turns: usize,
    port: u16,
    counts: &Counts,
) -> Vec<usize> {
    let (tree, mut pending, mut usual) =
        (format!("tree{worker}"), Vec::new(), Duration::from_secs(5));
    for file in 0..FILES {
        node.write(&format!("{tree}/{file}"), "first\n");
    }
    while let Some(number) =
        Some(next.fetch_add(1, Ordering::Relaxed)).filter(|number| *number < turns)
    {
        let (kind, options, script) = match dice(("kind", number), 7) {
            0 => ("a command", String::new(), "seq 100000".into()),
            1 => (
                "pending changes",
                "--workspace small".into(),
                format!("echo {number} > made"),
            ),
            2 => (
                "an apply",
                format!("--apply --workspace {tree}"),
                format!("for file in *; do echo {number} > $file || exit; done"),
            ),
            3 => (
                "a session",
                format!("--session s{worker} --workspace small"),
                format!("touch turn-{number}"),
            ),
            4 => (
                "a time limit",
                format!("--timeout 300ms --allow localhost:{port}"),
                format!("curl localhost:{port}; sleep 60"),
            ),
            _ => (
                "model calls",
                "--provider anthropic".into(),
                format!("{CALL}; {CALL}"),
            ),
        };
        let (started, script) = (Instant::now(), format!("echo {HAS_RUN} >&2; {script}"));
        let ran = run_turn(
            node,
            &format!("{options} --id t{number}"),
            &script,
            number,
            usual,
            counts,
        );
        counts.add(format!("turn: {kind}"));
        counts.add(format!(
            "exit: {}",
            ran.as_ref()
                .map_or("killed".into(), |ran| ran.status.to_string())
        ));
        usual = ran
            .as_ref()
            .map_or(usual, |_| started.elapsed().min(Duration::from_secs(15)));
        let is_done = ran.as_ref().is_some_and(|ran| ran.status == 0);
        pending.extend(
            (is_done && ["pending changes", "a session"].contains(&kind)).then_some(number),
        );
        if kind == "an apply" {
            let dir = node.path(&format!("project/{tree}"));
            eventually("the tree is whole", Duration::from_secs(120), || {
                versions_in(&dir).len() == 1 || (node.agentnode("ps"), false).1
            });
            assert!(!is_done || versions_in(&dir) == [format!("{number}\n")]);
        }
    }
    pending
}

fn cause_faults(
    node: &Node,
    engine: Option<&OwnEngine>,
    next: &AtomicUsize,
    turns: usize,
    counts: &Counts,
) {
    for step in 1..12 {
        eventually("more turns", Duration::from_secs(1800), || {
            next.load(Ordering::Relaxed) >= turns * step / 12
        });
        if step % 4 == 2 {
            match engine {
                Some(engine) => engine.restart(),
                None => node.kill_jailers(),
            }
            counts.add("fault: the engine was killed, with all its containers");
        } else {
            let ballast = node.path("state/ballast");
            let mut file = fs::File::create(&ballast).unwrap();
            for _ in 0..60 {
                while file.write_all(&[0; 4096]).is_ok() {}
                thread::sleep(Duration::from_millis(10));
            }
            fs::remove_file(ballast).unwrap();
            counts.add("fault: the disk was full");
        }
    }
}

/// Docker makes a volume before it stores the labels. Killed in between, it keeps an empty one that names no owner.
fn left_on_engine(node: &Node, counts: &Counts) -> String {
    let mut left = node.docker("ps --all --quiet");
    for name in node.docker("volume ls --quiet").lines() {
        let described = node.docker(&format!("volume inspect {name}"));
        let volume = &serde_json::from_str::<Value>(&described).unwrap()[0];
        let has_files = fs::read_dir(volume["Mountpoint"].as_str().unwrap())
            .is_ok_and(|mut it| it.next().is_some());
        if has_files
            || volume["Labels"]
                .as_object()
                .is_some_and(|labels| !labels.is_empty())
        {
            left += &described;
        } else {
            counts.add("left by the engine's crash: an empty volume without labels");
        }
    }
    left
}

/// Returns how many were read.
fn assert_whole(dir: &Path) -> usize {
    let check = |entry: fs::DirEntry| {
        let (path, name) = (entry.path(), entry.file_name().into_string().unwrap());
        let parses = |text: &str| {
            assert!(
                serde_json::from_str::<Value>(text).is_ok(),
                "{} is torn",
                path.display()
            )
        };
        match name.as_str() {
            _ if path.is_symlink() => return 0,
            _ if path.is_dir() => return assert_whole(&path),
            name if name.contains(".jsonl") => {
                for line in fs::read_to_string(&path).unwrap().lines() {
                    parses(line);
                }
            }
            name if name.ends_with(".json") || name == "audit.head" => {
                parses(&fs::read_to_string(&path).unwrap())
            }
            _ => return 0,
        }
        1
    };
    dir.read_dir().unwrap().map(Result::unwrap).map(check).sum()
}

#[test]
#[ignore = "`make soak` runs it"]
fn nothing_is_leaked_lost_torn_or_overspent_on_docker() {
    soak(Some(OwnEngine::start("docker")));
}

/// There a full disk is the containers' own too.
#[test]
#[ignore = "`make soak` runs it"]
fn nothing_is_leaked_lost_torn_or_overspent_on_native() {
    let groups = || {
        Ran::of(Command::new("find").args([
            "/sys/fs/cgroup",
            "-type",
            "d",
            "-path",
            "*/agentnode-*/*",
        ]))
        .stdout
    };
    let before = groups();
    soak(None);
    assert_eq!(groups(), before);
}

fn soak(engine: Option<OwnEngine>) {
    let turns: usize = std::env::var("SOAK_TURNS")
        .expect("run `make soak`")
        .parse()
        .unwrap();
    let (counts, started) = (Arc::new(Counts::default()), Instant::now());
    let [provider, server] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let node =
        Node::on_docker().with_provider(&format!("http://{}", provider.local_addr().unwrap()));
    let (port, billing, cap_in_cents) = (
        server.local_addr().unwrap().port(),
        Arc::clone(&counts),
        turns * 6 / 10,
    );
    thread::spawn(move || {
        for (number, client) in provider.incoming().flatten().enumerate() {
            let counts = Arc::clone(&billing);
            thread::spawn(move || answer(client, number, &counts));
        }
    });
    thread::spawn(move || {
        for client in server.incoming() {
            drop(client);
        }
    });
    node.host(&format!(
        "cd ..; mv state/images.json .; mount -t tmpfs -o size=96m,mode=700 none state; mv images.json state
        echo 'model.daily_budget_usd = {}' > state/policy.toml; $AGENTNODE config set llm.prices.soak '{PRICE}'",
        cap_in_cents as f64 / 100.0
    ));
    let node = match &engine {
        Some(engine) => node.at(&engine.url()),
        None => node
            .with_native_images()
            .with_env("AGENTNODE_ENGINE", "native"),
    };
    node.write("small/file", "");

    let next = AtomicUsize::new(0);
    let pending: Vec<_> = thread::scope(|scope| {
        let (node, next, counts) = (&node, &next, &counts);
        scope.spawn(|| cause_faults(node, engine.as_ref(), next, turns, counts));
        let workers: Vec<_> = (0..AT_ONCE)
            .map(|worker| scope.spawn(move || work(node, worker, next, turns, port, counts)))
            .collect();
        workers
            .into_iter()
            .flat_map(|worker| worker.join().unwrap())
            .collect()
    });
    node.settle();
    for worker in 0..AT_ONCE {
        node.agentnode(&format!("collect s{worker}"));
    }
    let made = node.host(
        "cd small; for turn in $(ls $AGENTNODE_CONFIG/pending); do $AGENTNODE diff $turn; done",
    );
    let lost: Vec<_> = pending
        .iter()
        .filter(|it| {
            !made.contains(&format!("+{it}\n")) && !made.contains(&format!("b/turn-{it}\n"))
        })
        .collect();
    node.agentnode("gc --all").ok();
    let (left, audit) = (
        match engine {
            Some(_) => left_on_engine(&node, &counts),
            None => ["containers", "volumes", "copies", "trash"]
                .map(|dir| node.native(dir))
                .concat()
                .join(" "),
        },
        node.agentnode("audit verify"),
    );
    let unfiled: Vec<_> = (0..turns)
        .filter(|it| !node.path(&format!("state/receipts/t{it}.json")).exists())
        .collect();
    for number in &unfiled {
        let met = |fault| counts.of(&format!("{fault}{number}")) > 0;
        assert!(met(KILLED) || met(NO_SPACE), "turn {number} has no receipt");
        counts.add(if met(KILLED) {
            "no receipt: it was killed first"
        } else {
            "no receipt: the disk was full"
        });
    }
    let receipts = turns - unfiled.len();
    let totals = counts
        .0
        .lock()
        .unwrap()
        .clone()
        .into_iter()
        .filter(|(what, _)| !what.starts_with('#'));
    for (what, count) in totals {
        println!("{count:6}  {what}");
    }
    println!(
        "{receipts} receipts; {} sets of pending changes; a cap of {cap_in_cents} cents; {:.0?}",
        pending.len(),
        started.elapsed()
    );
    println!(
        "{} state files are whole; {}{}",
        assert_whole(&node.path("state")),
        audit.stdout,
        node.agentnode("spend").stdout
    );

    assert_eq!((left.as_str(), lost, audit.status), ("", Vec::new(), 0));
    let mut lines_of: BTreeMap<_, usize> = node
        .host("ls ../state/receipts")
        .lines()
        .map(|name| (name.replace(".json", ""), 0))
        .collect();
    for line in node.audit().iter().filter(|line| line["event"] == "turn") {
        *lines_of
            .get_mut(line["request_id"].as_str().unwrap())
            .expect("a logged turn has no receipt") += 1;
    }
    println!("{} receipts, with those of `collect`", lines_of.len());
    lines_of.retain(|_, lines| *lines != 1);
    assert_eq!(lines_of, BTreeMap::new());
    assert!(
        (1..=cap_in_cents).contains(&counts.of("provider: cents billed"))
            && counts.of("exit: 0") > turns / 4
    );
    node.assert_nothing_left();
}
