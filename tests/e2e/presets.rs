//! What a package manager needs beyond its main index.

use crate::harness::Node;
use crate::harness::packages::Site;

#[test]
fn pips_extra_indexes_are_granted_and_used_without_their_logins() {
    let [main, first, second] = [(); 3].map(|()| Site::start());
    let node = main.as_index_of(Node::new());
    first.add_wheel(node.wheel("one", "1", "def main(): print(1)"));
    second.add_wheel(node.wheel("two", "1", "def main(): print(2)"));
    let with_login = second.url.replace("//", "//me:hidden@");
    node.write(
        "../home/.config/pip/pip.conf",
        &format!(
            "[global]\nextra-index-url =\n {}\n {with_login}\n",
            first.url
        ),
    );
    let script = "pip install --quiet one two && one && two && ! env | grep hidden";
    assert_eq!(node.sh("--allow @pip", script).ok(), "1\n2\n");
    assert!(
        !node
            .host("cat $AGENTNODE_CONFIG/*.json*")
            .contains("hidden")
    );

    // The variable beats the file, as it does for pip.
    let node = node.with_env("PIP_EXTRA_INDEX_URL", &first.url);
    node.sh(
        "--allow @pip",
        &format!("pip download --quiet one && ! curl -s {}", second.url),
    )
    .ok();
}

#[test]
fn gos_checksum_database_is_granted_unless_it_is_switched_off() {
    let [proxy, sums] = [(); 2].map(|()| Site::start());
    sums.put("/latest", "", "tree\n");
    let node = Node::new().with_env("GOPROXY", format!("{},direct", proxy.url));
    // It prints what `go env` does.
    let go = r#"#!/bin/sh
        if [ "$2" ]; then echo "$GOPROXY"; else echo "GONOSUMDB='own.test/*'"; echo "GOSUMDB='$GOSUMDB'"; fi"#;
    node.write("../bin/go", go);
    node.host("chmod +x ../bin/go");
    let path = format!(
        "{}:{}",
        node.path("bin").display(),
        std::env::var("PATH").unwrap()
    );
    let script = format!(
        "echo \"$GOSUMDB $GONOSUMDB\"; curl -s {}/latest || true",
        sums.url
    );

    let database = format!("sums+key {}", sums.url);
    let node = node.with_env("PATH", path).with_env("GOSUMDB", &database);
    assert_eq!(
        node.sh("--allow @go", &script).ok(),
        format!("{database} own.test/*\ntree\n")
    );
    assert_eq!(
        node.with_env("GOSUMDB", "off")
            .sh("--allow @go", &script)
            .ok(),
        "off own.test/*\n"
    );
}
