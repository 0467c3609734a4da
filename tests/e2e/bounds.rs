//! Input far past a limit of `docs/reference/limits.md` is refused with that limit, and is
//! never read into memory.

use crate::harness::{Node, Ran};

#[test]
fn an_endless_or_oversized_input_is_refused_under_a_memory_cap() {
    let deep = "python3 -c \"print('[' * 200000)\"";
    let cases = [
        (
            "ln -s /dev/zero p.toml",
            "run --policy p.toml -- true",
            "1 MiB",
        ),
        (
            &format!("(printf 'env = '; {deep}) > p.toml"),
            "policy check p.toml",
            "p.toml",
        ),
        (
            "for n in $(seq 40); do echo \"extends = './$((n + 1)).toml'\" > $n.toml; done",
            "policy check 1.toml",
            "16",
        ),
        ("truncate -s 8G ../state/config.json", "config", "1 MiB"),
        (&format!("{deep} > ../state/config.json"), "config", "128"),
        (
            "truncate -s 8G ../state/credentials.json",
            "run --provider anthropic -- true",
            "1 MiB",
        ),
        (
            "truncate -s 8G ../state/images.json",
            "run -- true",
            "1 MiB",
        ),
        ("truncate -s 8G agentnode.lock", "lock verify", "32 MiB"),
        (&format!("{deep} > agentnode.lock"), "lock verify", "128"),
        (
            "python3 -c 'print([0] * 9000000)' > agentnode.lock",
            "lock verify",
            "500,000",
        ),
        (
            "python3 -c 'print([0] * 5000000)' > in.json",
            "run otter --file in.json",
            "500,000",
        ),
        (
            "truncate -s 8G .gitignore",
            "run --workspace . -- true",
            "1 MiB",
        ),
        (
            "git init -q; yes '*.log' | head -c 2M > .gitignore",
            "run --workspace . -- true",
            "1 MiB",
        ),
        (
            "echo '{\"command\": [\"true\"]}' > b.jsonl; mkdir b.results; truncate -s 8G b.results/journal.jsonl",
            "batch b.jsonl --resume",
            "1 MiB",
        ),
        (
            "mkdir p; truncate -s 8G p/agentnode.yaml",
            "install ./p --yes",
            "1 MiB",
        ),
        (
            &format!("mkdir p; (printf 'a: '; {deep}) > p/agentnode.yaml"),
            "install ./p --yes",
            "agentnode.yaml",
        ),
        (
            "mkdir p; (echo 'a0: &a0 [x, x]'; for n in $(seq 40); do echo \"a$n: &a$n [*a$((n - 1)), *a$((n - 1))]\"; done) > p/agentnode.yaml",
            "install ./p --yes",
            "agentnode.yaml",
        ),
        (
            "truncate -s 8G p.tar.gz",
            "install ./p.tar.gz --yes",
            "500 MiB",
        ),
        (
            "truncate -s 30M big; tar czf p.tar.gz big",
            "install ./p.tar.gz --yes",
            "10 MiB",
        ),
        (
            "touch $(seq 600); tar czf p.tar.gz [0-9]*",
            "install ./p.tar.gz --yes",
            "500",
        ),
        ("true", "run otter --file /dev/zero", "16 MiB"),
        ("true", "receipt verify /dev/zero", "16 MiB"),
        ("truncate -s 8G big.patch", "apply ./big.patch", "1 GiB"),
        ("truncate -s 80G big", "run --workspace . -- true", "10 GiB"),
        (
            "truncate -s 80G big",
            "run --file big:/tmp/big -- true",
            "10 GiB",
        ),
        ("ln -s /dev/zero b.jsonl", "batch b.jsonl", "64 MiB"),
        (
            "yes '{\"command\": [\"true\"]}' | head -n 100001 > b.jsonl",
            "batch b.jsonl",
            "100,000",
        ),
        (
            "head -c 2M /dev/zero | tr '\\0' 1 > b.jsonl",
            "batch b.jsonl",
            "1 MiB",
        ),
        ("touch b.jsonl", "batch b.jsonl --parallel 257", "256"),
        ("true", "auth set anthropic", "16 KiB"),
        ("true", "run --memory 5t -- true", "4t"),
    ];
    let table = std::fs::read_to_string(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/docs/reference/limits.md"
    ))
    .unwrap();
    let wrong = cases.into_iter().filter_map(|(setup, words, limit)| {
        let node = Node::new();
        node.host(setup);
        let ran = Ran::of(
            node.in_memory_cap(words)
                .stdin(std::fs::File::open("/dev/zero").unwrap()),
        );
        let is_named = (ran.stderr.clone() + &ran.stdout).contains(limit)
            && (limit.contains('.') || table.contains(limit));
        (![1, 2, 125].contains(&ran.status) || !is_named || ran.stderr.len() > 2000)
            .then(|| format!("{words} after {setup}: {:.400}", format!("{ran:?}")))
    });
    assert_eq!(wrong.collect::<Vec<_>>().join("\n"), "");
}

#[test]
fn a_packages_answer_is_taken_up_to_its_limits_under_a_memory_cap() {
    let node = Node::new();
    node.install(
        "otter",
        "",
        "def run(values, length): return ['x' * length] * values",
    );
    let call = |values: u32, length: u32| {
        Ran::of(&mut node.in_memory_cap(&format!(
            r#"run otter --raw --input {{"values":{values},"length":{length}}}"#
        )))
    };
    assert!(call(499_000, 10).ok().len() > 499_000 * 10);
    call(5_000_000, 0).fails(1, "500,000 values");
    call(1, 40 << 20).fails(1, "32 MiB");
}
