//! What only a cluster has. `make test-kubernetes` runs these, inside the cluster's network.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::engines::{Kind, cluster_dir};
use crate::harness::provider::{Provider, key};
use crate::harness::{Node, Ran, command_lines, eventually, finish};

const NODE: &str = "10.200.0.1";
const RESTRICTED: &str = "pod-security.kubernetes.io/enforce=restricted";

/// Has the node use the service account of the shipped manifest, in place of the administrator.
fn with_least_rights(node: Node) -> Node {
    node.apply(&node.agentnode("sandbox manifest").ok());
    let token = node.kubectl("create token agentnode");
    node.host(&format!(
        "sed 's/token: .*/token: {token}/' $KUBECONFIG > ../own.yaml"
    ));
    let file = node.path("own.yaml");
    node.with_env("KUBECONFIG", file.to_str().unwrap())
}

/// An ordinary pod, which nothing seals. Returns its log.
fn run_unsealed(node: &Node, script: &str) -> String {
    let container = json!({"name": "c", "image": node.pin("base"), "imagePullPolicy": "Never", "command": ["sh", "-c", script]});
    let spec = json!({"restartPolicy": "Never", "containers": [container]});
    eventually("the account", Duration::from_secs(30), || {
        node.kubectl("get serviceaccounts").contains("default")
    });
    node.apply(
        &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "plain"}, "spec": spec})
            .to_string(),
    );
    node.kubectl("wait pod/plain --for jsonpath={.status.phase}=Succeeded --timeout 120s");
    node.kubectl("logs plain")
}

fn is_in_the_nodes_logs(words: &str) -> bool {
    let mut grep = std::process::Command::new("sh");
    grep.args(["-c", r#"grep -rqsF -- "$0" pod-logs ./*.log"#, words])
        .current_dir(cluster_dir())
        .status()
        .unwrap()
        .success()
}

#[test]
#[ignore = "`make test-kubernetes` runs it"]
fn claude_code_edits_a_repository_and_no_key_or_prompt_reaches_the_cluster() {
    const PROMPT: &str = "fix the aardvark test";
    let provider =
        Provider::running("sed -i 's/a - b/a + b/' calc.py; exec -a claudes-tool sleep 8");
    let node = with_least_rights(Node::on(Kind::RestrictedKubernetes))
        .with_provider(&provider.url)
        .with_repository(&[("calc.py", "a - b\n")]);
    let mut turn = node.command(["run", "--agent", "claude", "--apply", PROMPT]);
    let turn = turn.stdout(std::process::Stdio::piped()).spawn().unwrap();
    eventually("its tool runs", Duration::from_secs(120), || {
        command_lines()
            .iter()
            .any(|line| line.starts_with("claudes-tool"))
    });
    let (objects, private) = (
        node.kubectl("get pods,configmaps,events -o yaml"),
        [PROMPT, &key(), "calc.py", "MOCK_DONE"],
    );
    assert!(
        objects.contains(&node.pin("claude"))
            && !private.iter().any(|words| objects.contains(words))
    );
    assert!(!private.into_iter().any(is_in_the_nodes_logs));
    assert!(
        finish(turn).ok().contains("MOCK_DONE") && !private.into_iter().any(is_in_the_nodes_logs)
    );
    assert_eq!(node.read("calc.py").unwrap(), "a + b\n");
    assert!(provider.requests()[0]["body"].to_string().contains(PROMPT));
    node.assert_nothing_left();

    let control = Node::on(Kind::Kubernetes);
    run_unsealed(&control, "echo an ordinary pods words");
    assert!(is_in_the_nodes_logs("an ordinary pods words"));
}

#[test]
#[ignore = "`make test-kubernetes` runs it"]
fn a_sealed_pod_reaches_nothing_that_an_ordinary_one_does() {
    let server = TcpListener::bind((NODE, 0)).unwrap();
    let script = format!(
        r#"python3 -c 'import socket; socket.create_connection(("{NODE}", {}), 3)' 2>/dev/null && echo reached
        test -e /var/run/secrets/kubernetes.io && echo token
        chmod 700 /etc/.closed 2>/dev/null; for file in /dev/termination-log /etc/.closed/log; do test -w $file && echo status; done; true"#,
        server.local_addr().unwrap().port()
    );
    for (kind, seal) in [
        (Kind::RestrictedKubernetes, "network_policy"),
        (Kind::Kubernetes, "interfaces_down"),
    ] {
        let node = Node::on(kind);
        assert_eq!(node.sh("", &script).ok(), "");
        assert_eq!(node.last_receipt()["sealed_by"], seal);
    }
    assert_eq!(
        run_unsealed(&Node::on(Kind::Kubernetes), &script),
        "reached\ntoken\nstatus"
    );
}

#[test]
#[ignore = "`make test-kubernetes` runs it"]
fn a_pod_that_can_be_sealed_neither_way_is_refused() {
    let unenforced = Node::in_namespace(RESTRICTED);
    assert_eq!(
        unenforced
            .sh("", "echo ran")
            .fails(125, "doesn't enforce NetworkPolicy")
            .stdout,
        ""
    );
    assert_eq!(
        unenforced.last_receipt()["outcome"]["code"],
        "hardening_dropped"
    );
    unenforced.assert_nothing_left();

    let node = with_least_rights(Node::on(Kind::RestrictedKubernetes));
    node.apply("{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: dns}, spec: {podSelector: {}, egress: [{ports: [{port: 53}]}]}}");
    node.sh("", "true")
        .fails(125, "the NetworkPolicy dns would let traffic through");
    node.kubectl("delete networkpolicy dns agentnode-sealed");
    node.sh("", "true")
        .fails(125, "agentnode-sealed is missing");
    node.assert_nothing_left();
}

#[test]
#[ignore = "`make test-kubernetes` runs it"]
fn the_shipped_role_is_enough_and_a_missing_right_is_named() {
    let node = with_least_rights(Node::on(Kind::Kubernetes)).with_repository(&[]);
    node.agentnode("sandbox doctor").ok();
    node.sh("--session s --workspace .", "true").ok();
    assert_eq!(node.kubectl("get pvc -o name").lines().count(), 1);
    node.agentnode("gc --all").ok();
    eventually("nothing is left", Duration::from_secs(30), || {
        node.kubectl("get pvc,configmaps,pods -l agentnode.role -o name")
            .is_empty()
    });

    node.kubectl(r#"patch role agentnode --type json -p [{"op":"remove","path":"/rules/1"}]"#);
    assert!(
        node.agentnode("sandbox doctor")
            .stdout
            .contains("may not get pods/exec, create pods/exec")
    );
    node.sh("", "true")
        .fails(125, "pods/exec")
        .fails(125, "sandbox manifest");
    node.assert_nothing_left();
    node.kubectl("delete rolebinding agentnode");
    node.sh("", "true")
        .fails(125, "cannot get resource \"configmaps\"");
}

#[test]
#[ignore = "`make test-kubernetes` runs it"]
fn what_keeps_a_pod_from_starting_is_named_and_no_pod_is_left() {
    let node = Node::on(Kind::Kubernetes);
    node.agentnode("config set kubernetes.wait_seconds 5").ok();
    for (options, cause) in [
        (
            "--memory 2t",
            "no node took the pod in 5 s: Unschedulable: 0/1 nodes are available: 1 Insufficient memory",
        ),
        (
            &format!("--image sha256:{}", "1".repeat(64)),
            "the node doesn't have the image",
        ),
        ("--runtime gvisor", "the cluster has no runtime `gvisor`"),
        ("--engine kubernetes:absent", "has no namespace `absent`"),
    ] {
        assert_eq!(node.sh(options, "echo ran").fails(125, cause).stdout, "");
        node.assert_nothing_left();
    }
    node.agentnode("sandbox build base")
        .fails(1, "a cluster builds no image");
    node.host("sed s/6443/1/ $KUBECONFIG > ../dead.yaml; sed 's/token: .*/token: old/' $KUBECONFIG > ../old.yaml; rm ../state/engine.json");
    Ran::of(node.turn("", "true").env("KUBECONFIG", "../dead.yaml"))
        .fails(125, "no cluster answers");
    Ran::of(node.turn("", "true").env("KUBECONFIG", "../old.yaml"))
        .fails(125, "doesn't accept your credentials");
}

#[test]
#[ignore = "`make test-kubernetes` runs it"]
fn turns_wait_for_room_in_a_quota_unless_they_could_never_fit() {
    let node = Node::on(Kind::Kubernetes);
    node.kubectl("create quota own --hard pods=1,limits.memory=1Gi,limits.cpu=3,requests.ephemeral-storage=1Gi");
    node.sh("", "true")
        .fails(125, "no room for the pod")
        .fails(125, "limits.memory");
    node.write("b.jsonl", &"{\"command\": [\"true\"]}\n".repeat(3));
    node.agentnode("batch b.jsonl --memory 512m").ok();
    // Each turn takes longer than the others would wait.
    node.agentnode("config set kubernetes.wait_seconds 5").ok();
    node.write(
        "slow.jsonl",
        &"{\"command\": [\"sleep\", \"6\"]}\n".repeat(3),
    );
    node.agentnode("batch slow.jsonl --memory 512m").ok();
    node.agentnode("config set kubernetes.reserve_disk true")
        .ok();
    node.sh("--memory 512m", "true")
        .fails(125, "requests.ephemeral-storage=13072Mi");
    assert_eq!(node.last_receipt()["outcome"]["code"], "engine_full");

    let with_canaries = Node::on(Kind::RestrictedKubernetes);
    with_canaries.kubectl("create quota own --hard pods=2");
    with_canaries.write("b.jsonl", &node.read("b.jsonl").unwrap());
    with_canaries.agentnode("batch b.jsonl").ok();
}

#[test]
#[ignore = "`make test-kubernetes` runs it"]
fn a_login_plug_in_gives_the_credentials_once_for_a_batch() {
    let node = Node::on(Kind::Kubernetes);
    node.host(
        r#"cd ..; token=$(sed -n 's/.*token: //p' $KUBECONFIG)
        echo '{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": "'$token'"}}' > answer
        sed "s|token: .*|exec: {apiVersion: client.authentication.k8s.io/v1, command: sh, args: [-c, 'cat $PWD/answer; echo >> $PWD/logins']}|" $KUBECONFIG > plug-in.yaml"#,
    );
    let node = node.with_env("KUBECONFIG", "../plug-in.yaml");
    node.write("b.jsonl", &"{\"command\": [\"true\"]}\n".repeat(4));
    node.agentnode("batch b.jsonl").ok();
    // The client asks it for a certificate, and for a token.
    assert!((1..4).contains(&node.read("../logins").unwrap().len()));
}

#[test]
#[ignore = "`make test-kubernetes` runs it"]
fn an_evicted_turn_fails_and_is_not_run_again() {
    let node = Node::on(Kind::Kubernetes);
    let turn = node.start("", "echo up; sleep 600");
    let name = node.containers().remove(0).replace("pod/", "");
    node.write(
        "eviction.json",
        &json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
            .to_string(),
    );
    node.host(&format!(
        "kubectl create --raw /api/v1/namespaces/{}/pods/{name}/eviction -f eviction.json",
        node.namespace()
    ));
    assert_eq!(finish(turn).fails(125, "the pod was evicted").stdout, "");
    assert_eq!(
        (node.audit().len(), &node.last_receipt()["outcome"]["code"]),
        (1, &json!("guest_failed"))
    );
    node.assert_nothing_left();
}

#[test]
#[ignore = "`make test-kubernetes` runs it"]
fn a_link_that_goes_dead_ends_the_turn_and_its_changes_are_gathered_later() {
    let (relay, is_cut) = (
        TcpListener::bind((NODE, 0)).unwrap(),
        Arc::new(AtomicBool::new(false)),
    );
    let (node, cut) = (Node::on(Kind::Kubernetes), Arc::clone(&is_cut));
    node.host(&format!(
        "sed s/6443/{}/ $KUBECONFIG > ../far.yaml",
        relay.local_addr().unwrap().port()
    ));
    std::thread::spawn(move || {
        for client in relay.incoming().flatten() {
            let server = TcpStream::connect((NODE, 6443)).unwrap();
            for (mut from, mut to) in [
                (client.try_clone().unwrap(), server.try_clone().unwrap()),
                (server, client),
            ] {
                let (cut, mut buffer) = (Arc::clone(&cut), [0; 1 << 14]);
                std::thread::spawn(move || {
                    while let Ok(count @ 1..) = from.read(&mut buffer) {
                        let _ =
                            cut.load(Ordering::Relaxed) || to.write_all(&buffer[..count]).is_ok();
                    }
                });
            }
        }
    });
    let node = node.with_env("KUBECONFIG", "../far.yaml");
    let turn = node.start(
        "--id far --workspace . --timeout none",
        "touch made; echo up; sleep 6000",
    );
    is_cut.store(true, Ordering::Relaxed);
    finish(turn).fails(125, "the link to the pod is lost");
    is_cut.store(false, Ordering::Relaxed);
    node.agentnode("diff far").fails(0, "recovered: 1 added");
    node.assert_nothing_left();
}

#[test]
#[ignore = "`make test-kubernetes` runs it"]
fn a_batch_of_200_completes_across_a_kill_and_a_resume() {
    crate::batch::completes_across_a_kill(with_least_rights(Node::on(Kind::Kubernetes)), 200, 8);
}

#[test]
#[ignore = "`make test-kubernetes` runs it"]
fn a_trigger_runs_as_a_cronjob_with_the_pods_own_credentials() {
    let node = Node::on(Kind::RestrictedKubernetes);
    // The provider runs beside the runner, since plain HTTP goes only to loopback.
    let runner = node.host(&format!(
        r#"mkdir ../image; cd ../image; cp $AGENTNODE real; cp {}/tests/stack/scripted_provider.py .
        printf '#!/bin/sh\npython3 /own/scripted_provider.py --port 9000 --key-from ANTHROPIC_API_KEY --run true &\nsleep 1; /own/real "$@" && cat $AGENTNODE_CONFIG/triggers/*/answers/*' > agentnode
        chmod +x agentnode; printf 'FROM agentnode-base:{}\nCOPY . /own\nENV PATH=/own:$PATH' > Dockerfile
        docker build -q -t agentnode-runner .
        docker save agentnode-runner | nsenter --target {} --mount ctr -n k8s.io images import - >&2; docker rmi agentnode-runner >&2"#,
        env!("CARGO_MANIFEST_DIR"), &node.pin("base")[7..19], std::env::var("CLUSTER_PID").unwrap()
    ));
    Ran::of(&mut node.command([
        "trigger",
        "add",
        "Night_ly",
        "--cron",
        "0 3 1 1 *",
        "--agent",
        "claude",
        "--no-workspace",
        "--prompt",
        "look",
    ]))
    .ok();
    let printed = node
        .agentnode(&format!("trigger cronjob Night_ly --runner-image {runner}"))
        .ok();
    assert_eq!(
        serde_json::from_str::<Value>(&printed).unwrap()["items"][2]["spec"]["schedule"],
        "0 3 1 1 *"
    );
    node.apply(&node.agentnode("sandbox manifest").ok());
    node.apply(&printed);
    node.kubectl(&format!("create secret generic agentnode-keys --from-literal ANTHROPIC_API_KEY={} --from-literal ANTHROPIC_BASE_URL=http://127.0.0.1:9000", key()));
    // This cluster has no proxy for Services.
    node.kubectl(&format!(
        "set env cronjob/agentnode-night-ly KUBERNETES_SERVICE_HOST={NODE} KUBERNETES_SERVICE_PORT=6443"
    ));
    node.kubectl("create job now --from cronjob/agentnode-night-ly");
    eventually("the job ends", Duration::from_secs(180), || {
        !node
            .kubectl("get job now -o jsonpath={.status.conditions}")
            .is_empty()
    });
    let log = node.kubectl("logs job/now");
    assert!(
        log.contains("exited 0") && log.contains("MOCK_DONE"),
        "{log}"
    );
    node.assert_nothing_left();
}
