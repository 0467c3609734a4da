//! Secrets by placeholder, and limits on git pushes.

use base64::Engine;

use crate::harness::{Node, command_lines, finish};

const TOKEN_PARTS: [&str; 2] = ["ghp_canary/5d1", "e77b20c9a"];

fn token() -> String {
    TOKEN_PARTS.concat()
}

fn basic(user: &str) -> String {
    base64::engine::general_purpose::STANDARD.encode(format!("{user}:{}", token()))
}

#[test]
fn a_secret_goes_only_into_authentication_headers_over_https_to_its_hosts() {
    let node = Node::in_lab().with_env("TOKEN", token());
    let script = r#"send() { curl -fsS -o /dev/null -H "Authorization: Bearer $TOKEN" "$@"; }
        send https://a.test/yes -H "X-Api-Key: $TOKEN"; curl -fsS -o /dev/null -u "me:$TOKEN" https://a.test:8443/basic
        send http://a.test/plain; send https://b.test/other; curl -fsS -o /dev/null -A $TOKEN -d $TOKEN https://a.test/$TOKEN?$TOKEN"#;
    node.sh(
        "--allow a.test,a.test:8443,a.test:80,b.test --secret TOKEN=a.test",
        script,
    )
    .ok();
    let events = node.events();
    let counts: Vec<_> = events
        .lines()
        .filter(|line| line.starts_with("http"))
        .map(|line| {
            (
                line.matches(&token()).count(),
                line.matches("placeholder").count(),
            )
        })
        .collect();
    assert_eq!(counts, [(2, 0), (0, 0), (0, 1), (0, 1), (0, 4)], "{events}");
    assert!(events.contains(&basic("me")));
}

#[test]
fn an_echo_of_a_secret_is_masked() {
    let node = Node::in_lab().with_env("TOKEN", token());
    let script = r#"for path in echo echo-gzip; do curl -si --compressed -H "Authorization: Bearer $TOKEN" https://a.test/$path; curl -si --compressed -u me:$TOKEN https://a.test/$path; done"#;
    let replies = node.sh("--allow a.test --secret TOKEN=a.test", script).ok();
    assert_eq!(
        (
            replies.matches("Bearer ****").count(),
            replies.matches("Basic ****").count()
        ),
        (3, 3),
        "{replies}"
    );
    assert!(!replies.contains(TOKEN_PARTS[1]) && !replies.contains(&basic("me")));
}

#[test]
fn a_secret_is_not_sent_to_a_server_that_cannot_prove_its_name() {
    let node = Node::in_lab().with_env("TOKEN", token());
    let ran = node.sh(
        "--allow impostor.test --secret TOKEN=impostor.test",
        r#"curl -s -H "Authorization: $TOKEN" https://impostor.test"#,
    );
    assert!(
        ran.fails(0, "could not reach impostor.test:443")
            .stdout
            .contains("certificate")
    );
    assert!(!node.events().contains("http"));
}

#[test]
fn a_secret_comes_from_its_source_or_is_an_error_that_names_it() {
    let node = Node::in_lab();
    node.write(
        "p.toml",
        "network.allow = ['a.test']\n[secrets.TOKEN]\nfrom = 'env:ELSEWHERE'\nhosts = ['a.test']",
    );
    node.sh("--policy p.toml", "true")
        .fails(125, "ELSEWHERE is not set");
    node.sh("--secret TOKEN=a.test", "true")
        .fails(125, "the key store has no `token`");
    let stored = serde_json::json!({"version": 1, "providers": {"token": {"storage": "file", "access_token": token()}}});
    node.write("../state/credentials.json", &stored.to_string());
    node.sh(
        "--allow a.test --secret TOKEN=a.test",
        r#"curl -s -H "Authorization: $TOKEN" https://a.test"#,
    )
    .ok();
    assert!(node.events().contains(&token()));

    node.sh("--secret TOKEN=a.test", "! curl -s https://a.test")
        .fails(0, "no host of the secret TOKEN is allowed");
    for mistake in [
        format!("--secret TOKEN={}", token()),
        format!("--secret {}", token()),
        format!("--secret TOKEN=a.test --env COPY={}", token()),
    ] {
        assert!(
            !node
                .sh(&mistake, "true")
                .fails(125, "secret")
                .stderr
                .contains(TOKEN_PARTS[1])
        );
    }
}

#[test]
fn a_push_reaches_only_its_branches_and_the_token_never_enters() {
    let node = Node::in_lab().with_env("GH_PAT", token());
    node.write("../lab/git-login", &format!("Basic {}", basic("me")));
    node.host("cd ../lab; git init -q -b main made; git -C made commit -q --allow-empty -m first; for name in app lib; do git clone -q --bare made $name.git; done");
    node.write("p.toml", r#"
        network.allow = ["a.test"]
        network.rule = [{host = "a.test", git = "fetch"}, {host = "a.test", git = "push", paths = ["/git/app"], branches = ["agent/*"]}]
        secrets.GITHUB_TOKEN = {from = "env:GH_PAT", hosts = ["a.test"]}"#);
    let [first, second] = TOKEN_PARTS;
    let script = format!(
        r#"git clone -q https://me:$GITHUB_TOKEN@a.test/git/app.git . && head -c 3M /dev/urandom > big && git add big && git commit -qm work && git tag v1
        try() {{ git push -q "$@" && echo -n "ok " || echo -n "refused "; }}
        results=$(try origin HEAD:main; try origin HEAD:agent/fix; try origin HEAD:main; try origin :agent/fix; try origin v1
            try origin HEAD:agent/two HEAD:main; try https://me:$GITHUB_TOKEN@a.test/git/lib.git HEAD:agent/fix; try https://me:wrong@a.test/git/app.git HEAD:agent/x)
        echo pushed; read; echo $results
        search() {{ grep -rlsaF -D skip -f <(printf %s%s $1 $2) /proc/[0-9]*/{{environ,cmdline}} /workspace ~ /tmp /etc; }}
        search agentnode-place holder | grep -q .git/config && echo the placeholder is found; search {first} {second}; search 'PRIVATE K' EY | grep ^/home; true"#
    );
    let turn = node.start("-vv --policy p.toml", &script);
    let outside = [
        node.description(),
        command_lines()
            .into_iter()
            .filter(|line| line.contains("p.toml"))
            .collect(),
    ]
    .concat();
    let ran = finish(turn).fails(
        0,
        "main (agentnode: the policy doesn't allow a push to this ref)",
    );
    assert_eq!(
        ran.stdout,
        "refused ok refused refused refused refused refused refused\nthe placeholder is found\n",
        "{}",
        ran.stderr
    );
    let refs = node.host(
        "for name in app lib; do git -C ../lab/$name.git for-each-ref --format '%(refname:short) %(subject)'; done",
    );
    assert_eq!(refs, "agent/fix work\nmain first\nmain first\n");
    node.settle();
    assert!(
        ![
            outside,
            ran.stderr,
            node.host("find $AGENTNODE_CONFIG -type f -exec cat {} +")
        ]
        .concat()
        .contains(&token())
    );
}

#[test]
fn a_login_is_masked_in_later_replies_and_unusual_framing_is_kept() {
    let script = "for user in a ab abc; do curl -s -o /dev/null -u $user:$TOKEN https://a.test; done
        curl -s -o /dev/null -X GET -H 'Transfer-Encoding: chunked' -d chunked-body https://a.test; curl -s -0 https://a.test/events";
    let log = Node::in_lab()
        .with_env("TOKEN", token())
        .sh("--allow a.test --secret TOKEN=a.test", script)
        .ok();
    assert!(
        log.contains("chunked-body") && log.matches("Basic ").count() == 3,
        "{log}"
    );
    assert!(
        ["a", "ab", "abc"]
            .iter()
            .all(|user| !log.contains(&basic(user)[8..24])),
        "{log}"
    );
}
