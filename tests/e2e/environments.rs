//! `[environment]`, pins, and an agent in another image.

use crate::harness::engine::TestImage;
use crate::harness::engines::Kind;
use crate::harness::packages::Site;
use crate::harness::provider::{Provider, key, with_agent};
use crate::harness::{Node, Ran};

const BUILDING: &str = "building the policy's environment";

/// Removes the images that a test's environments became.
struct Built<'a>(&'a Node);

impl Drop for Built<'_> {
    fn drop(&mut self) {
        self.0.agentnode("gc --all --unapplied");
    }
}

fn run_in(node: &Node, environment: &str, script: &str) -> Ran {
    node.write(
        "../policy.toml",
        &format!("workspace.dir = '.'\n[environment]\n{environment}"),
    );
    node.sh("--policy ../policy.toml", script)
}

/// An apt repository that has the package `greeter`.
fn repository(node: &Node) -> Site {
    node.host(
        "cd ..; mkdir -p deb/DEBIAN deb/usr/bin; printf '#!/bin/sh\\necho greetings\\n' > deb/usr/bin/greet; chmod -R 755 deb
        printf 'Package: greeter\\nVersion: 1\\nArchitecture: all\\nMaintainer: a\\nDescription: a\\n' > deb/DEBIAN/control
        dpkg-deb --root-owner-group --build deb greeter.deb
        { cat deb/DEBIAN/control; echo Filename: greeter.deb; echo Size: $(stat -c %s greeter.deb)
          echo SHA256: $(sha256sum < greeter.deb | cut -d' ' -f1); } > Packages",
    );
    let site = Site::start();
    for (path, file) in [
        ("/greeter.deb", "greeter.deb"),
        ("/./Packages", "Packages"),
        ("/Packages", "Packages"),
    ] {
        site.put(path, "", std::fs::read(node.path(file)).unwrap());
    }
    site
}

pub fn an_environment_is_built_under_the_gate_once_and_the_turn_stays_sealed(kind: Kind) {
    let node = Node::on(kind)
        .with_provider("http://127.0.0.1:1")
        .with_repository(&[("tool/input", "one\n"), ("unnamed", "")]);
    let _built = Built(&node);
    let site = repository(&node);
    let place = site.url.replace("http://127.0.0.1", "localhost");
    node.write("Dockerfile", &format!("FROM base\nENV SET='a \"b\" $c'\nRUN rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] http://{place} ./' > /etc/apt/sources.list\n"));
    let environment = format!(
        "dockerfile = 'Dockerfile'\npackages = ['greeter']\nfiles = ['tool/']\nallow = ['{place}']
        run = ['id -u > seen; find . /workspace -type f | sort >> seen; getent hosts a.test >> seen || ls /sys/class/net >> seen; env > variables']"
    );
    let look = format!(
        "greet; echo \"$SET\"; cat /build/seen /build/tool/input; id -u; touch /build/x || curl -s {place} || echo sealed; grep -c {} /build/variables; true",
        &key()[..9]
    );
    let seen = |input| {
        format!("greetings\na \"b\" $c\n0\n./seen\n./tool/input\nlo\n{input}\n1000\nsealed\n0\n")
    };
    assert_eq!(
        run_in(&node, &environment, &look).fails(0, BUILDING).stdout,
        seen("one")
    );
    let first = node.last_receipt();
    assert!(
        node.agentnode("sandbox list")
            .ok()
            .contains(first["image"].as_str().unwrap())
    );
    assert!(
        first["grants"]["environment"]["packages"][0] == "greeter"
            && !first.to_string().contains("getent")
    );

    node.write("unnamed", "edited");
    assert!(
        !run_in(&node, &environment, "greet")
            .fails(0, "")
            .stderr
            .contains(BUILDING)
    );
    assert_eq!(node.last_receipt()["image"], first["image"]);
    node.write("tool/input", "two\n");
    assert_eq!(
        run_in(&node, &environment, &look).fails(0, BUILDING).stdout,
        seen("two")
    );
    assert_ne!(node.last_receipt()["image"], first["image"]);
    node.assert_nothing_left();
    assert_eq!(
        node.agentnode("gc --all")
            .ok()
            .matches("removed environment")
            .count(),
        2
    );
    assert!(
        !node
            .docker("images --quiet --no-trunc")
            .contains(first["image"].as_str().unwrap())
    );
}

const DOCKERFILE: &str = r#"# syntax=docker/dockerfile:1
ARG BASE=base
FROM never-pinned:1 AS unused
FROM ${BASE} AS tools
ARG NAME=tool
WORKDIR /src
COPY src/*.c ./
RUN --mount=type=cache,target=/root/.cache gcc -o "/src/$NAME" \
    # a comment between the lines
    main.c

FROM base
ENV PATH=/opt/bin:$PATH \
    GREETING="hello there"
COPY --from=tools /src/tool /opt/bin/
RUN useradd --uid 1500 --create-home app
COPY --chown=app src /app/src
ADD ["conf", "/app/renamed"]
COPY <<END /app/inline
$GREETING
END
USER app
WORKDIR /app/own
SHELL ["bash", "-c"]
RUN <<END
echo $(id -un) $HOME ${BASH_VERSION:+bash} > who
END
EXPOSE 80
CMD ["false"]
"#;

#[test]
fn a_dockerfile_is_built_as_docker_would_build_it() {
    let files = [
        (
            "src/main.c",
            "#include <stdio.h>\nint main() { puts(\"compiled\"); }",
        ),
        ("src/deep/kept", ""),
        ("src/deep/notes.log", ""),
        ("conf", "settings\n"),
        (".dockerignore", "**/*.log\r\n"),
    ];
    let node = Node::on_docker().with_repository(&files);
    let _built = Built(&node);
    node.write("src/.env", "KEY=1");
    node.write(
        "Dockerfile",
        &format!("\u{feff}{}", DOCKERFILE.replace('\n', "\r\n")),
    );
    let look = "tool; cd /app; cat renamed inline own/who; find src -type f -user app | sort; ls /src; id -u";
    assert_eq!(
        run_in(&node, "dockerfile = './Dockerfile'\nallow = []", look).ok(),
        "compiled\nsettings\nhello there\napp /home/app bash\nsrc/deep/kept\nsrc/main.c\n1000\n"
    );
    let image = node.last_receipt()["image"].as_str().unwrap().to_owned();
    // Otherwise `gc` would take the user's own containers of it for turns.
    let described: serde_json::Value =
        serde_json::from_str(&node.docker(&format!("image inspect {image}"))).unwrap();
    assert_eq!(described[0]["Config"]["Labels"]["agentnode.role"], "");
    assert_eq!(
        node.docker(&format!("run --rm --network none {image} tool")),
        "compiled"
    );
}

#[test]
fn a_build_that_fails_says_why_and_leaves_nothing() {
    let node = Node::new().with_repository(&[]);
    let _built = Built(&node);
    let from_file = |text: &str| {
        node.write("Dockerfile", text);
        run_in(&node, "dockerfile = 'Dockerfile'\nallow = []", "echo ran")
    };
    from_file("FROM python:3.12").fails(125, "agentnode sandbox pull python:3.12 --as NAME");
    from_file("FROM base\nFORM a").fails(125, "line 2");
    from_file("FROM base\nRUN --mount=type=ssh true")
        .fails(125, "line 2: `RUN --mount=type=ssh` is not supported");
    from_file("FROM base\nCOPY ../state/images.json /").fails(125, "was not found");
    from_file("FROM base\nRUN echo output; curl -s a.test")
        .fails(125, "blocked a.test")
        .fails(125, "exited 6")
        .fails(125, "output\n");
    assert_eq!(node.last_receipt()["outcome"]["code"], "build_failed");
    node.host("rm Dockerfile; ln -s ../policy.toml Dockerfile");
    run_in(&node, "dockerfile = 'Dockerfile'", "true").fails(125, "leads out of the workspace");
    run_in(&node, "dockerfile = 'Dockerfile'\nbase = 'base'", "true")
        .fails(125, "both `dockerfile` and `base`");
    run_in(&node, "packages = ['-o x']", "true").fails(125, "not a package's name");
    run_in(
        &node,
        "allow = []\nrun = ['head -c 2G /dev/zero > /big; sleep 60']\n[limits]\ndisk = '1g'",
        "true",
    )
    .fails(125, "the build reached its disk limit");
    node.write("../state/policy.toml", "environment = {}");
    run_in(&node, "run = ['true']", "true")
        .fails(125, "your ceiling doesn't allow building that environment");
    assert!(!node.agentnode("sandbox list").ok().contains("environment"));
    node.assert_nothing_left();
}

#[test]
fn a_local_image_is_named_listed_and_unnamed() {
    let node = Node::on_docker();
    let image = TestImage::on_base(&node, "RUN touch /mine");
    let tag = format!("agentnode-test-{}:one", std::process::id());
    node.docker(&format!("tag {} {tag}", image.0));
    assert_eq!(
        node.agentnode(&format!("sandbox pin {tag} --as mine")).ok(),
        format!("mine is pinned to {}\n", image.0)
    );
    node.agentnode("sandbox pin no-such-image --as other")
        .fails(1, "the engine has no image no-such-image:latest");
    node.sh("--image mine", "test -e /mine").ok();
    let listed = node.agentnode("sandbox list --json").json();
    assert!(
        listed
            .as_array()
            .unwrap()
            .iter()
            .any(|pin| pin["name"] == "mine" && pin["source"] == tag)
    );
    node.agentnode("sandbox remove mien").fails(1, "mine");
    node.agentnode("sandbox remove mine").ok();
    node.sh("--image mine", "true")
        .fails(125, "no image is pinned as `mine`");
    node.sh(
        &format!("--image {}", image.0),
        "make --version && cc --version && patch -v && jq -V && rg -V && uv -V && nano -V",
    )
    .ok();
}

#[test]
fn an_agent_is_brought_into_an_image_that_lacks_it_and_cannot_be_changed_there() {
    let provider = Provider::running("touch /pack/x || cat /data/file > found");
    let node = with_agent(&provider);
    for (agent, is_first) in [("claude", true), ("claude", false), ("codex", true)] {
        let ran = node
            .agentnode(&format!(
                "run --agent {agent} {} --apply hello",
                node.awkward()
            ))
            .fails(0, "applied: 1 added");
        assert_eq!(ran.stderr.contains("from its own image"), is_first);
        assert_eq!(node.host("cat found; rm found"), "kept\n");
        assert_eq!(node.last_receipt()["agent_image"], node.pin(agent));
    }
    node.agentnode("sandbox remove claude").ok();
    node.agentnode("run --agent claude --image base hello")
        .fails(125, "agentnode sandbox build claude");
}

#[test]
fn a_dockerfile_that_ships_the_source_is_built_without_it_and_an_edit_builds_nothing() {
    let dockerfile = "FROM base AS built\nCOPY . /src\nRUN touch /src/program\n\
        FROM base\nCOPY deps /\nCOPY --from=built /src/program /\nRUN /program";
    let node = Node::new().with_repository(&[("Dockerfile", dockerfile), ("deps", "needed")]);
    let _built = Built(&node);
    let drafted = node.agentnode("init --dry-run").ok();
    assert!(drafted.contains("\nwithout_source = true\n"), "{drafted}");
    let environment = "dockerfile = 'Dockerfile'\nwithout_source = true\nallow = []";
    assert_eq!(
        run_in(&node, environment, "cat /deps; ls /src /program")
            .fails(2, BUILDING)
            .stdout,
        "needed"
    );
    node.write("source", "edited");
    assert!(
        !run_in(&node, environment, "true")
            .fails(0, "")
            .stderr
            .contains(BUILDING)
    );

    let image = node.last_receipt()["image"].as_str().unwrap().to_owned();
    let built = node
        .agentnode("sandbox build environment --policy ../policy.toml")
        .ok();
    node.agentnode(&format!(
        "sandbox pin {} --as mine",
        built.split(' ').next().unwrap()
    ))
    .ok();
    node.agentnode("gc --all").ok();
    node.sh("--image mine", "test -e /deps").ok();
    node.agentnode("sandbox remove mine").ok();
    assert!(!node.docker("images --quiet --no-trunc").contains(&image));
}
