//! Real programs, with no proxy variable and no set-up: each reaches a listed host, and no other.

use crate::harness::Node;
use crate::harness::lab::with_clients;

/// A name for each, and a script that reaches `$HOST`.
const WEB_CLIENTS: [(&str, &str); 8] = [
    ("curl", "curl -fsS https://$HOST/"),
    (
        "python",
        "python3 -c \"import urllib.request as web; web.urlopen('https://$HOST/')\"",
    ),
    (
        "node",
        "node -e \"fetch('https://$HOST/').then(reply => process.exit(reply.ok ? 0 : 1))\"",
    ),
    ("java", "java Get.java https://$HOST/"),
    ("git", "git clone https://$HOST/git/repo.git $(mktemp -d)"),
    (
        "pip",
        "python3 -m pip install --retries 0 --target $(mktemp -d) --index-url https://$HOST/files/simple toy",
    ),
    (
        "maven",
        "sed s/HOST/$HOST/ pom.in > pom.xml && mvn -q -B validate",
    ),
    ("gradle", "gradle --no-daemon -q -Phost=$HOST fetch"),
];

fn publish_packages(node: &Node) {
    node.write("Get.java", r#"import java.net.http.*;
        class Get { public static void main(String[] url) throws Exception {
            var request = HttpRequest.newBuilder(java.net.URI.create(url[0])).build();
            System.exit(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).statusCode() - 200);
        } }"#);
    let coordinates = "<groupId>t</groupId><artifactId>toy</artifactId><version>1</version>";
    let project = |inner: &str| {
        format!(
            "<project><modelVersion>4.0.0</modelVersion>{inner}<packaging>pom</packaging></project>"
        )
    };
    let repository = "<repositories><repository><id>central</id><url>https://HOST/files/maven</url></repository></repositories>";
    node.write(
        "pom.in",
        &project(&format!(
            "<parent>{coordinates}</parent><artifactId>child</artifactId>{repository}"
        )),
    );
    node.write(
        "../lab/www/files/maven/t/toy/1/toy-1.pom",
        &project(coordinates),
    );
    node.write(
        "build.gradle",
        "repositories { maven { url \"https://$host/files/maven\" } }\nconfigurations { toy }\n\
        dependencies { toy 't:toy:1@pom' }\ntask fetch { doLast { configurations.toy.singleFile } }",
    );
    node.publish_wheel("simple/toy");
    node.host(
        "cd ../lab; git init -q made; git -C made commit -q --allow-empty -m first; git clone -q --bare made repo.git",
    );
}

fn run_each(
    node: &Node,
    options: &str,
    host: &str,
    clients: &[(&str, &str)],
) -> crate::harness::Ran {
    let each: String = clients
        .iter()
        .map(|(name, script)| format!("if ({script}) >&2; then echo -n '{name} '; fi\n"))
        .collect();
    node.sh(
        &format!(
            "{} --workspace . --env HOST={host} --timeout 5m {options}",
            with_clients()
        ),
        &format!("env | grep -i _proxy\n{each}"),
    )
}

#[track_caller]
fn assert_all_reach(node: &Node, options: &str, clients: &[(&str, &str)]) {
    let ran = run_each(node, options, "a.test", clients);
    assert_eq!(
        ran.stdout,
        clients
            .iter()
            .map(|(name, _)| format!("{name} "))
            .collect::<String>(),
        "{}",
        ran.stderr
    );
    assert!(node.events().contains("connection"));
}

#[test]
fn every_client_reaches_a_listed_host_and_an_unlisted_one_hears_nothing() {
    let node = Node::in_lab_with_servers();
    publish_packages(&node);
    let others = [
        (
            "git-over-ssh",
            "! which nc && git -c core.sshCommand='ssh -o StrictHostKeyChecking=no' clone git@$HOST:repo /tmp/$HOST && git -C /tmp/$HOST log | grep over-ssh",
        ),
        (
            "psql",
            "psql -h $HOST -U postgres -tc 'select 6 * 7' | grep 42",
        ),
    ];
    let (clients, allow) = (
        [WEB_CLIENTS.as_slice(), &others].concat(),
        "--allow a.test --allow a.test:22 --allow a.test:5432",
    );
    assert_all_reach(&node, allow, &clients);

    let ran = run_each(&node, allow, "b.test", &clients).fails(
        0,
        "blocked b.test, as it is not allowed; to allow it, add `--allow b.test`",
    );
    assert_eq!((ran.stdout, node.events()), (String::new(), String::new()));
}

#[test]
fn every_client_trusts_the_turns_own_ca() {
    let node = Node::in_lab().with_env("TOKEN", "any-value-will-do");
    publish_packages(&node);
    let strict = "python3 -c \"import ssl, urllib.request as web; tls = ssl.create_default_context(); \
        tls.verify_flags |= ssl.VERIFY_X509_STRICT; web.urlopen('https://$HOST/', context=tls)\"";
    let checks = [
        ("strict-python", strict),
        (
            "issuer",
            "curl -sv https://$HOST/ 2>&1 | grep 'issuer: CN=agentnode turn'",
        ),
    ];
    assert_all_reach(
        &node,
        "--allow a.test --secret TOKEN=a.test",
        &[WEB_CLIENTS.as_slice(), &checks].concat(),
    );
}
