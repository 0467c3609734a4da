//! `install`, `remove`, `pack`, `key` and `trust`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::signature::{Ed25519KeyPair, KeyPair};
use serde_json::{Value, json};

use crate::harness::engines::LOCAL;
use crate::harness::packages::{Site, downloaded};
use crate::harness::{Node, Ran};

const ECHO: &str = "def run(**given): return given";
const ARCHIVE: &str = "otter-1.0.0.tar.gz";

fn sdk(node: &Node, words: &str) -> Ran {
    Ran::of(
        node.program(downloaded("python-sdk/bin/agentnode").to_str().unwrap())
            .args(words.split(' ')),
    )
}

#[test]
fn a_build_reaches_the_index_alone_and_another_machine_gets_the_pinned_bytes() {
    let (index, other_site) = (Site::start(), Site::start());
    let node = index.as_index_of(Node::new());
    index.add_wheel(node.wheel("dep", "1", "WORD = 'first'"));
    other_site.put("/", "", "reached");
    node.write_package("otter", "", "import dep\ndef run(): return dep.WORD");
    let probe = "import urllib.request as web\nweb.urlopen('INDEX/dep/')\ntry: web.urlopen('OTHER')\nexcept OSError: pass\nelse: exit('it has a network')";
    node.make_project(
        "otter",
        &probe
            .replace("INDEX", &index.url)
            .replace("OTHER", &other_site.url),
    );
    node.agentnode("install ./otter")
        .fails(1, "its trust level is unverified");
    assert_eq!(node.read("agentnode.lock"), None);
    assert!(
        node.agentnode("install ./otter --trust verified")
            .stderr
            .contains("warning: otter is not signed")
    );
    assert_eq!(node.result("otter", "{}"), "first");
    let lockfile = node.read("agentnode.lock");
    assert!(
        node.agentnode("install ./otter")
            .ok()
            .starts_with("already built")
    );
    assert_eq!(node.read("agentnode.lock"), lockfile);

    index.add_wheel(node.wheel("dep", "2", "WORD = 'second'"));
    let clone = index.as_index_of(Node::new());
    clone.host(&format!("cp -r {}/. .", node.path("project").display()));
    clone
        .call("otter", "{}")
        .fails(1, "run `agentnode install`");
    clone
        .agentnode("install")
        .fails(1, "its trust level is unverified");
    clone.agentnode("install --trust verified").ok();
    assert_eq!(
        (clone.result("otter", "{}"), clone.read("agentnode.lock")),
        (json!("first"), lockfile.clone())
    );

    index.add_wheel(node.wheel("dep", "1", "WORD = 'swapped'"));
    clone.host("rm -r ../state/packages");
    clone
        .agentnode("install")
        .fails(1, "DO NOT MATCH THE HASHES");
    assert_eq!(clone.read("agentnode.lock"), lockfile);
    clone.agentnode("install --refresh").ok();
    assert_eq!(clone.result("otter", "{}"), "second");
    node.write("agentnode.lock", &clone.read("agentnode.lock").unwrap());
    node.agentnode("install")
        .fails(1, "pins other dependencies");
    node.agentnode("install --yes").ok();
}

#[test]
fn the_built_tree_is_read_only_and_is_checked_before_each_run() {
    for kind in LOCAL {
        let node = Node::on(kind);
        node.install(
            "otter",
            "",
            "import os\ndef run(): return [os.access(d, os.W_OK) for d in ('/pack', '/tmp')]",
        );
        assert_eq!(node.result("otter", "{}"), json!([false, true]));
        assert_eq!(node.volumes("tree").len(), 1);
        node.tamper_with_volume("tree", "", "cp /etc/passwd toy.py");
        let ran = node.call("otter --raw", "{}");
        assert!(
            ran.stderr.contains("filled again") && ran.stdout == "[false,true]\n",
            "{ran:?}"
        );

        node.lose_volumes("tree");
        node.host("echo x >> ../state/trees/*/tree.tar");
        node.call("otter", "{}")
            .fails(1, "is missing or has changed");
        node.agentnode("install").ok();
        node.result("otter", "{}");

        node.agentnode("remove otter").fails(1, "add `--yes`");
        node.agentnode("remove otter -y").ok();
        assert_eq!(
            (
                node.volumes("tree"),
                node.host("find ../state/trees ../state/packages -type f")
            ),
            (vec![], String::new())
        );
        node.agentnode("remove otter -y")
            .fails(1, "is not installed");
        node.agentnode("lock verify --strict").ok();
        node.assert_nothing_left();
    }
}

#[test]
fn a_signature_brings_trust_and_no_flag_passes_a_bad_one_or_a_new_key() {
    let node = Node::new();
    node.write_package("otter", "", ECHO);
    let key = node.agentnode("key new").ok();
    node.agentnode("key new").fails(1, "move it away");
    let hash = node.agentnode("pack otter --sign").ok();
    node.host(
        "touch -d 2001-01-01 otter/src/toy.py; chmod g+w otter/src/toy.py; echo KEY=1 > otter/.env",
    );
    assert_eq!(node.agentnode("pack otter --sign").ok(), hash);
    assert_eq!(
        node.host(&format!("tar tzf {ARCHIVE}")),
        "otter/agentnode.yaml\notter/src/toy.py\n"
    );

    node.agentnode(&format!("install {ARCHIVE}"))
        .fails(1, "unverified");
    node.agentnode(&format!("trust add {key} --level trusted --name me"))
        .ok();
    assert_eq!(
        node.agentnode(&format!("install {ARCHIVE}")).ok(),
        "installed otter 1.0.0 (trusted)\n"
    );
    node.install(
        "heron",
        "package_type: agent\nagent: {goal: é, weight: 1.5e-7}\n",
        ECHO,
    );
    let verified = sdk(&node, "lock verify --strict --json").json();
    assert_eq!(
        (
            &verified["verified"],
            &verified["signatures"]["otter"]["status"]
        ),
        (&json!(["heron", "otter"]), &json!("valid"))
    );
    assert_eq!(
        sdk(&node, "audit --json -e client_install")
            .json()
            .as_array()
            .unwrap()
            .len(),
        3
    );

    let lockfile = node.read("agentnode.lock");
    node.write("otter/src/toy.py", "def run(): return 'changed'");
    node.agentnode("pack otter").ok();
    let install = format!("install {ARCHIVE} --trust curated --yes");
    node.agentnode(&install)
        .fails(1, "its signature is invalid");
    node.write(&format!("{ARCHIVE}.sig"), "null");
    node.agentnode(&install)
        .fails(1, "its signature is invalid");
    node.host("rm *.sig; $AGENTNODE key new --key ../other");
    node.agentnode(&install).fails(1, "and now is unsigned");
    node.agentnode("pack otter --key ../other").ok();
    node.agentnode(&install).fails(1, "and now is signed by");
    assert_eq!(node.read("agentnode.lock"), lockfile);

    node.result("otter", "{}");
    node.agentnode("trust remove me").ok();
    node.call("otter", "{}")
        .fails(1, "its trust level is unverified");
}

#[test]
fn a_bad_archive_is_refused_with_its_cause_and_changes_nothing() {
    let node = Node::new();
    node.install("otter", "", ECHO);
    let lockfile = node.read("agentnode.lock");
    let with_python = |add: &str| {
        format!(
            "python3 -c \"import tarfile,io\nt=tarfile.open('bad.tgz','w:gz')\nt.add('otter')\n{add}\nt.close()\""
        )
    };
    for (make, cause) in [
        (
            "ln -s /etc/passwd otter/l; tar czf bad.tgz otter; rm otter/l".into(),
            "is a link",
        ),
        (
            with_python("t.addfile(tarfile.TarInfo('otter/../../x'))"),
            "outside the package",
        ),
        (
            with_python("t.addfile(tarfile.TarInfo('/etc/x'))"),
            "outside the package",
        ),
        (with_python("t.add('otter/src')"), "twice"),
        (
            with_python("t.addfile(tarfile.TarInfo('x'*9000000))"),
            "header is larger",
        ),
        (
            with_python("[t.addfile(tarfile.TarInfo(f'otter/{n}')) for n in range(500)]"),
            "more than 500 files",
        ),
        (
            "truncate -s 11M otter/z; tar czf bad.tgz otter; rm otter/z".into(),
            "larger than 10 MiB",
        ),
        (
            "tar cz otter | head -c 150 > bad.tgz".into(),
            "not a valid package archive",
        ),
        (
            "tar czf bad.tgz otter/src".into(),
            "agentnode.yaml is missing",
        ),
        (
            "echo 'version: 2.0.0' >> otter/agentnode.yaml; tar czf bad.tgz otter".into(),
            "duplicate",
        ),
    ] {
        node.host(&make);
        node.agentnode("install bad.tgz --trust verified")
            .fails(1, cause);
    }
    node.write_package("otter", "", "def run(:");
    node.agentnode("install ./otter --trust verified")
        .fails(1, "SyntaxError");
    node.write_package("otter", "", "def run(): 2");
    for (config, cause) in [
        ("{", "is not valid"),
        (r#"{"trust": 1, "trust": {}}"#, "twice"),
        (r#"{"guard": {"read": "sure"}}"#, "guard.read must be"),
    ] {
        node.write("../state/config.json", config);
        node.agentnode("install ./otter --trust verified")
            .fails(1, cause);
        node.call("otter", "{}").fails(1, cause);
    }
    assert_eq!(node.read("agentnode.lock"), lockfile);
}

#[test]
fn a_url_may_pin_its_hash_and_its_query_is_not_recorded() {
    let (node, site) = (Node::new(), Site::start());
    node.write_package("otter", "", ECHO);
    node.host("$AGENTNODE key new > ../key; $AGENTNODE trust add ../key");
    let hash = node.agentnode("pack otter --sign").ok()[7..71].to_owned();
    for file in [ARCHIVE.into(), format!("{ARCHIVE}.sig")] {
        site.put(
            &format!("/{file}"),
            "",
            std::fs::read(node.path("project").join(&file)).unwrap(),
        );
    }
    let url = format!("{}/{ARCHIVE}", site.url);
    node.agentnode(&format!("install {url}#SHA-256:{}", "0".repeat(64)))
        .fails(1, "has the hash");
    node.agentnode(&format!("install {url}#{hash}"))
        .fails(2, "is not a hash");
    node.agentnode(&format!("install {url}?token=hidden#sha256={hash}"))
        .ok();
    assert_eq!(node.lockfile()["packages"]["otter"]["source_location"], url);
    assert_eq!(node.result("otter", r#"{"a": 1}"#), json!({"a": 1}));
}

#[test]
fn the_registry_is_believed_only_under_its_key() {
    let (site, key) = (
        Site::start(),
        Ed25519KeyPair::from_seed_unchecked(&[7; 32]).unwrap(),
    );
    let node = Node::new().with_env("AGENTNODE_API_URL", &site.url);
    let reply = |path: &str, body: &Value| {
        let signature = STANDARD.encode(key.sign(body.to_string().as_bytes()));
        site.put(
            &format!("/v1/{path}"),
            &format!("X-AgentNode-Signature: ed25519:k:{signature}\r\n"),
            body.to_string(),
        );
    };
    node.write_package("otter", "", ECHO);
    let publisher = node.agentnode("key new").ok();
    let hash = node.agentnode("pack otter --sign").ok()[7..71].to_owned();
    let signature: Value =
        serde_json::from_str(&node.read(&format!("{ARCHIVE}.sig")).unwrap()).unwrap();
    site.put(
        "/a.tgz",
        "",
        std::fs::read(node.path("project").join(ARCHIVE)).unwrap(),
    );
    let mut info = json!({
        "slug": "otter", "version": "1.0.0", "package_type": "toolpack", "runtime": "python", "entrypoint": "toy",
        "artifact": {"url": format!("{}/a.tgz", site.url), "hash_sha256": hash}, "capabilities": [],
        "permissions": {"network_level": "none", "filesystem_level": "none", "code_execution_level": "none",
            "data_access_level": "input_only", "user_approval_level": "never", "allowed_domains": []},
        "publisher": {"slug": "toys"}, "_signatures": {"publisher": [signature]},
    });
    reply("packages/otter/install-info", &info);
    reply(
        "packages/otter",
        &json!({"publisher": {"trust_level": "trusted"}}),
    );
    node.agentnode("install otter")
        .fails(1, "not signed by the registry's key");
    node.agentnode(&format!(
        "config set registry.public_key {}",
        STANDARD.encode(key.public_key())
    ))
    .ok();
    node.agentnode("install absent")
        .fails(1, "has no package `absent`");
    node.agentnode("install otter --version 2.0.0")
        .fails(1, "another package or version");
    assert_eq!(
        node.agentnode("install otter --version 1.0.0").ok(),
        "installed otter 1.0.0 (trusted)\n"
    );
    assert_eq!(
        sdk(&node, "lock verify --strict --json").json()["signatures"]["otter"]["status"],
        "valid"
    );

    for (status, exit) in [("active", 0), ("revoked", 1)] {
        let path = format!(
            "publishers/toys/keys/{}",
            signature["key_id"].as_str().unwrap()
        );
        reply(
            &path,
            &json!({"status": status, "public_key": publisher.trim()}),
        );
        let ran = node.agentnode("lock verify --online");
        assert!(ran.status == exit && ran.stdout.contains(status), "{ran:?}");
    }
    node.host("rm -r ../state/packages; $AGENTNODE install");
    reply(
        "packages/otter",
        &json!({"publisher": {"trust_level": "trusted", "key_status": "revoked"}}),
    );
    node.agentnode("install otter").fails(1, "revoked");
    node.result("otter", "{}");
    node.host(r#"sed -i 's/"checked_at": "[0-9]*/"checked_at": "2001/' ../state/trust.json"#);
    node.call("otter", "{}")
        .fails(1, "its trust level is unverified");

    reply(
        "packages/otter",
        &json!({"publisher": {"trust_level": "trusted"}}),
    );
    info["permissions"]["network_level"] = "unrestricted".into();
    reply("packages/otter/install-info", &info);
    node.agentnode("install otter --yes")
        .fails(1, "its signature is invalid");
}

#[test]
fn cargo_finds_one_package_to_install_in_the_repository() {
    let node = Node::bare();
    let (source, cargo) = (env!("CARGO_MANIFEST_DIR"), env!("CARGO"));
    // No compiler has this target, so cargo stops once it has chosen the package, before it asks any registry.
    let said = node.host(&format!(
        "git -c safe.directory='*' -C {source} ls-files -z | tar -C {source} --null --ignore-failed-read -T - -c | tar -x
        git init -q && git add -A && git commit -qm all
        export RUSTC=$(dirname {cargo})/rustc CARGO_HTTP_PROXY=unusable://
        ! {cargo} install --git file://$PWD --target no-such-target 2>&1"
    ));
    assert!(
        said.contains("Installing agentnode v") && said.contains("no-such-target"),
        "{said}"
    );
}
