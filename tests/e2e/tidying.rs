//! `gc` reports what it did.

use serde_json::json;

use crate::harness::Node;
use crate::harness::engine::docker;

#[test]
fn gc_reports_only_the_volumes_that_it_removed() {
    let node = Node::on_docker();
    node.sh("--session lost", "true").ok();
    node.host("rm -r ../state/sessions/lost");
    let mut volumes = node.volumes("session");
    volumes.sort();
    let [free, held] = &volumes[..] else {
        panic!("{volumes:?}")
    };
    let holder = docker(&format!(
        "create --volume {held}:/held {} true",
        node.pin("base")
    ));
    let foretold = node.agentnode("gc --dry-run --json");
    // The engine finds each request to remove something malformed.
    let refusing = node.forgetful_engine("DELETE /", "DELETE %");
    let refused = crate::harness::Ran::of(node.command(["gc"]).env("DOCKER_HOST", refusing));
    let done = node.agentnode("gc --json");
    docker(&format!("rm {holder}"));

    let only = |name| json!([{"kind": "volume", "name": name, "kept": null}]);
    assert_eq!(foretold.json(), only(free));
    assert_eq!(
        refused.ok(),
        format!("kept volume {free}, as it could not be removed\n")
    );
    assert_eq!(done.json(), only(free));
    assert_eq!(node.volumes("session"), std::slice::from_ref(held));
    assert_eq!(node.agentnode("gc --json").json(), only(held));
}
