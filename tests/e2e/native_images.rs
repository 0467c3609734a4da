//! The native engine's store: `sandbox import`, `pull` and `build`, and `gc`.

use std::fs;

use serde_json::{Value, json};

use crate::harness::Node;
use crate::harness::engine::TestImage;
use crate::harness::engines::Kind;
use crate::harness::registry::{LOGIN, Registry, digest_of};

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const OWN: &str = if cfg!(target_arch = "x86_64") {
    "amd64"
} else {
    "arm64"
};

/// With no image, and no daemon in reach.
fn node() -> Node {
    Node::bare().with_env("AGENTNODE_ENGINE", "native")
}

/// Whether a turn on the image finds a program of that name at its top.
fn has_program(node: &Node, image: &str, name: &str) -> bool {
    let ran = node.agentnode(&format!(
        "run --image {image} --env PATH=/ -- /etc/agentnode/guest has {name}"
    ));
    assert!(ran.status < 2, "{ran:#?}");
    ran.status == 0
}

/// Returns the descriptor of its manifest, and its one layer's digest.
fn publish(node: &Node, registry: &Registry, architecture: &str, word: &str) -> (Value, String) {
    node.host(&format!("install /dev/null {word}; head -c 300K /dev/urandom > noise; tar -cf layer {word} noise; gzip -kf layer"));
    let [layer, compressed] =
        ["layer", "layer.gz"].map(|name| fs::read(node.path("project").join(name)).unwrap());
    let configuration = json!({"architecture": architecture, "os": "linux", "config": {"Volumes": null}, "rootfs": {"diff_ids": [digest_of(&layer)]}});
    let config = registry.add(
        "application/vnd.oci.image.config.v1+json",
        configuration.to_string().into(),
    );
    let layer = registry.add("application/vnd.oci.image.layer.v1.tar+gzip", compressed);
    let mut manifest = registry.add(
        MANIFEST,
        json!({"schemaVersion": 2, "config": config, "layers": [layer]})
            .to_string()
            .into(),
    );
    manifest["platform"] = json!({"os": "linux", "architecture": architecture});
    (manifest, layer["digest"].as_str().unwrap().into())
}

/// Returns the index's digest.
fn tag(registry: &Registry, tag: &str, manifests: &[&Value]) -> String {
    let index = json!({"schemaVersion": 2, "manifests": manifests})
        .to_string()
        .into_bytes();
    registry.stock().served.insert(tag.into(), index.clone());
    registry.add(INDEX, index)["digest"]
        .as_str()
        .unwrap()
        .into()
}

fn log_in(node: &Node, registry: &Registry) {
    node.write(
        "../home/.docker/config.json",
        &json!({"auths": {&registry.address: {"auth": LOGIN}}}).to_string(),
    );
}

#[test]
fn a_pull_takes_this_machines_image_with_dockers_login_and_goes_on_where_it_was_cut() {
    let (node, registry) = (node(), Registry::start());
    let (foreign, _) = publish(&node, &registry, "s390x", "foreign");
    let (own, _) = publish(&node, &registry, OWN, "own");
    let digest = tag(&registry, "v1", &[&foreign, &own]);
    tag(&registry, "other", &[&foreign]);
    let pull = |tag: &str| {
        node.agentnode(&format!(
            "sandbox pull {}/tools:{tag} --as tools",
            registry.address
        ))
    };
    pull("v1")
        .fails(1, "401")
        .fails(1, &format!("docker login {}", registry.address));
    log_in(&node, &registry);
    pull("absent").fails(1, "manifest unknown");
    pull("other").fails(
        1,
        &format!("no image for linux/{OWN}, only for: linux/s390x"),
    );

    registry.stock().cuts = vec![0, 0, 0, 0, 50_000, 100_000];
    pull("v1").fails(1, "cannot pull");
    assert_eq!(
        pull("v1").ok(),
        format!("tools is pinned to {}/tools@{digest}\n", registry.address)
    );
    assert_eq!(
        registry.stock().starts,
        [0, 100_000, 150_000, 150_000, 150_000, 150_000, 150_000]
    );
    assert!(has_program(&node, "tools", "own") && !has_program(&node, "tools", "foreign"));
    pull("v1").fails(0, "Already exists");
    assert!(registry.stock().starts.len() == 7 && node.native("downloads").is_empty());
    assert!(!registry.stock().has_leaked);
}

#[test]
fn a_registry_cannot_serve_other_bytes_under_a_digest() {
    let (node, registry) = (node(), Registry::start());
    log_in(&node, &registry);
    let (manifest, layer) = publish(&node, &registry, OWN, "honest");
    let index = tag(&registry, "v1", &[&manifest]);
    let pull = || {
        node.agentnode(&format!(
            "sandbox pull {}/tools@{index} --as tools",
            registry.address
        ))
    };
    let digests: Vec<_> = registry
        .stock()
        .served
        .keys()
        .filter(|name| *name != "v1")
        .cloned()
        .collect();
    assert_eq!(digests.len(), 4);
    for digest in digests {
        let honest = registry.stock().served[&digest].clone();
        registry.stock().served.get_mut(&digest).unwrap()[20] ^= 1;
        pull().fails(1, &format!("should have {digest}"));
        registry.stock().served.insert(digest, honest);
    }
    registry.stock().served.get_mut(&layer).unwrap().push(0);
    pull().fails(1, "larger than its manifest says");
    assert_eq!(node.native("images"), [""; 0]);
    registry.stock().served.get_mut(&layer).unwrap().pop();
    pull().ok();
    assert!(has_program(&node, "tools", "honest") && !has_program(&node, "tools", "foreign"));
}

#[test]
fn a_root_a_docker_save_and_an_oci_layout_are_imported_and_gc_frees_what_no_pin_uses() {
    let (node, registry, saved) = (node(), Registry::start(), TestImage::static_only());
    let (manifest, _) = publish(&node, &registry, OWN, "layout");
    fs::create_dir_all(node.path("project/oci/blobs/sha256")).unwrap();
    for (digest, blob) in &registry.stock().served {
        fs::write(
            node.path("project/oci/blobs")
                .join(digest.replace(':', "/")),
            blob,
        )
        .unwrap();
    }
    node.write("oci/oci-layout", r#"{"imageLayoutVersion": "1.0.0"}"#);
    node.write(
        "oci/index.json",
        &json!({"schemaVersion": 2, "manifests": [manifest]}).to_string(),
    );
    node.host(&format!(
        "tar -cf layout.tar -C oci .; install /dev/null word; tar -czf 'a root.tgz' ./word; docker save -o saved.tar {}
        $AGENTNODE sandbox import layout.tar --as layout; $AGENTNODE sandbox import 'a root.tgz' --as root
        gzip < saved.tar | $AGENTNODE sandbox import - --as saved",
        saved.0
    ));
    assert!(has_program(&node, "layout", "layout") && has_program(&node, "root", "word"));
    assert!(has_program(
        &node,
        manifest["digest"].as_str().unwrap(),
        "layout"
    ));
    assert_eq!(node.pin("saved"), saved.0);
    assert_eq!(
        node.agentnode(&format!("run --image {} --session s -- /hello", saved.0))
            .ok(),
        "static\n"
    );

    node.host("head -c 300K saved.tar > cut.tar; tar -cJf root.txz word; head -c 2K /dev/urandom > noise; : > empty");
    for (file, cause) in [
        ("cut.tar", "cannot import"),
        ("root.txz", "compressed with xz"),
        ("noise", "not a tar archive"),
        ("empty", "no file in it"),
        ("absent", "No such file"),
    ] {
        node.agentnode(&format!("sandbox import {file} --as bad"))
            .fails(1, cause);
    }
    node.host("tar -cf source.tar oci");
    node.agentnode("sandbox import source.tar --as source")
        .fails(0, "all of its files are in /oci");
    node.host("$AGENTNODE sandbox remove source; $AGENTNODE gc");
    node.agentnode("--engine docker sandbox import saved.tar --as bad")
        .fails(2, "docker load");

    let layout = node.pin("layout");
    assert!(!node.agentnode("gc").ok().contains("image"));
    node.agentnode("sandbox remove layout saved").ok();
    assert_eq!(
        node.agentnode("gc").ok(),
        format!("removed image {layout}\n")
    );
    node.agentnode("run --session s -- /hello").ok();
    assert!(has_program(&node, "root", "word") && node.native("images").len() == 2);
}

const DOCKERFILE: &str = r#"FROM base AS tools
RUN mkdir /made && echo built > /made/file && ln -s file /made/link
FROM base
COPY --from=tools /made /copied
RUN useradd --uid 1500 --create-home app && chown app:shadow /copied/file && setpriv --reuid=1500 true \
    && rm /usr/bin/jq && rm -r /usr/share/doc && mkdir /usr/share/doc && touch /usr/share/doc/only \
    && echo secret > /closed && ln /closed /closed-too && chmod 0 /closed && ! unshare --user true && ! mknod /disk b 8 0
USER app
RUN echo $(id -un) $HOME > ~/who && ! unshare --user true
"#;

#[test]
fn a_build_deletes_and_changes_users_and_leaves_its_base_as_it_was() {
    let node = Node::on(Kind::Native).with_repository(&[("Dockerfile", DOCKERFILE)]);
    node.write(
        "../p.toml",
        "workspace.dir = '.'\n[environment]\ndockerfile = 'Dockerfile'\nallow = []",
    );
    let look = "cat /copied/link /home/app/who; ls /usr/share/doc; which jq; stat -c '%a %h' /closed; touch /copied/x";
    let seen = node
        .sh("--policy ../p.toml", look)
        .fails(1, "Read-only file system")
        .stdout;
    assert_eq!(seen, "built\napp /home/app\nonly\n0 2\n");
    node.sh("", "which jq && ! ls /copied && ! id app").ok();
    let images = node.native("images").len();
    node.agentnode("gc --all").ok();
    assert_eq!(node.native("images").len(), images - 1);
    node.assert_nothing_left();
}

#[test]
fn an_agent_is_added_with_no_daemon() {
    let mut node = Node::on(Kind::Native).with_env("DOCKER_HOST", "unix:///absent");
    for name in [
        "PIP_CERT",
        "PIP_INDEX_URL",
        "SSL_CERT_FILE",
        "HTTPS_PROXY",
        "NO_PROXY",
    ] {
        node = node.with_env(name, std::env::var(name).unwrap_or_default());
    }
    let shipped = node.pin("codex");
    node.agentnode("sandbox build codex").fails(0, "fetch.sh");
    let built = node.pin("codex");
    assert!(
        built != shipped
            && node
                .sh("--image codex", "codex --version; ! ls /recipe")
                .ok()
                .contains("codex")
    );
    assert!(
        !node
            .agentnode("sandbox build codex")
            .fails(0, "")
            .stderr
            .contains("fetch.sh")
    );
    assert_eq!(node.pin("codex"), built);
}
