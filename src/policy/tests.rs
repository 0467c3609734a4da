use proptest::prelude::*;

use super::network::{Host, Request};
use super::*;

fn stacked(sources: &[&str]) -> Layer {
    sources.iter().fold(Layer::default(), |below, source| {
        below.stack(parse(source, "test").unwrap())
    })
}

/// The policy of these files, each extending the one before.
pub fn policy(sources: &[&str]) -> Policy {
    stacked(sources).resolve(Limits::default(), &|_| Vec::new())
}

#[test]
fn every_built_in_policy_loads() {
    assert_eq!(
        built_in_names().collect::<Vec<_>>(),
        ["ci", "coding", "review", "sealed"]
    );
    for name in built_in_names() {
        let layer = parse(built_in(name).unwrap(), name).unwrap();
        assert!(layer.description.is_some());
    }
}

#[test]
fn grants_add_up_limits_are_replaced_and_an_empty_list_grants_nothing() {
    let base = r#"agent = "claude"
        limits = {memory = "1g", pids = 100}
        network = {allow = ["a.test"], deny = ["x.test"], rule = [{host = "a.test", methods = ["GET"]}, {host = "b.test", methods = ["GET"]}]}"#;
    let child = r#"limits.memory = "3g"
        model.providers = ["OpenAI"]
        network = {allow = ["b.test"], deny = [], rule = [{host = "B.test.", methods = ["PUT"]}]}"#;
    insta::assert_snapshot!(to_toml(&policy(&[base, child])));
    let emptied = policy(&[
        base,
        "network.allow = []\nmodel.providers = []\nworkspace.enabled = false",
    ]);
    assert!(
        emptied.network.allow.is_empty()
            && emptied.providers.is_empty()
            && emptied.workspace.is_none()
    );
    assert_eq!(policy(&[&to_toml(&emptied)]).sha256(), emptied.sha256());
}

#[test]
fn an_error_gives_the_line_and_the_fix_and_no_value() {
    let mut transcript = String::new();
    for source in [
        "version = 1\n\n[network]\nalow = []",
        "[Network]",
        "timeout = '1m'",
        "[limits]\nagent = 'claude'",
        "[network]\nallow = 'hidden.test'",
        "[network]\nallow = [\n  'a.test',\n  '*.com',\n]",
        "[network]\nallow = [443]",
        "[network]\nallow = ['https://me:hidden@a.test/?hidden']",
        "[network.rule]\nhost = 'a.test'",
        "\n[[network.rule]]\nhost = 'a.test'\nbranches = ['x']",
        "[[network.rule]]\nhost = 'a.test'\nmethods = ['GTE']",
        "[[network.rule]]\nhost = 'a.test'\npaths = ['/x?key=hidden']",
        "[secrets]\nTOKEN = 'hidden'",
        "[secrets.TOKEN]\nfrom = 'hidden'\nhosts = []",
        "[secrets.TOKEN]\nhosts = ['hidden']",
        "agent = “claude”",
        "[limits]\nmemory = 2g",
        "agent = 'claude'\nagent = 'codex'",
        "version = 2\nfuture = true",
    ] {
        let error = parse(source, "p.toml").unwrap_err();
        assert!(!format!("{error:?}").contains("hidden"), "{error:?}");
        transcript += &format!(
            "{source:?}\n  {error}\n  fix: {}\n",
            error.fix.as_ref().unwrap()
        );
    }
    insta::assert_snapshot!(transcript);
}

#[test]
fn grants_beyond_the_ceiling_refuse_the_turn() {
    let ceiling = parse(
        r#"env = ["A"]
        workspace.dir = "/work"
        model.providers = ["anthropic"]
        network.resolve = {"a.test" = "10.0.0.1"}
        secrets.T = {hosts = ["*.a.test"]}"#,
        "ceiling",
    );
    let holds = |source| {
        policy(&[source])
            .hold_under(
                ceiling.as_ref().unwrap(),
                network::BoundKind::Ceiling,
                &|_| Vec::new(),
            )
            .is_ok()
    };
    assert!(holds(
        "env = ['A=1']\nagent = 'claude'\nworkspace.dir = '/work/x'\nsecrets.T.hosts = ['x.a.test:443']"
    ));
    for beyond in [
        "env = ['B']",
        "workspace.dir = '/workshop'",
        "model.providers = ['openai']",
        "network.resolve = {'a.test' = '10.0.0.2'}",
        "secrets.T.hosts = ['a.test']",
        "secrets.T = {from = 'env:OTHER', hosts = ['x.a.test']}",
    ] {
        assert!(!holds(beyond), "{beyond}");
    }
}

fn any_source() -> impl Strategy<Value = String> {
    let hosts = || {
        prop::collection::vec(
            r"'((\*\.|x\.)?(a|b)\.test(:80)?|@public|localhost:80)'",
            0..3,
        )
        .prop_map(|hosts| hosts.join(","))
    };
    let lines = [
        hosts()
            .prop_map(|hosts| format!("network.allow = [{hosts}]"))
            .boxed(),
        hosts()
            .prop_map(|hosts| format!("network.deny = [{hosts}]"))
            .boxed(),
        r"network\.rule = \[\{host = '(\*\.)?a\.test', methods = \['(GET|PUT)'\]\}\]".boxed(),
        r"limits\.memory = '[1-4]g'".boxed(),
        r"limits\.timeout = '([1-4]h|none)'".boxed(),
        r"model\.providers = \[('openai'|'anthropic')?\]".boxed(),
    ];
    lines
        .map(prop::option::of)
        .prop_map(|lines| lines.into_iter().flatten().collect::<Vec<_>>().join("\n"))
}

/// Every request of a small world that the policy lets through.
fn reachable(policy: &Policy) -> BTreeSet<(&'static str, u16, &'static str)> {
    let names = [
        "a.test",
        "x.a.test",
        "y.a.test",
        "b.test",
        "x.b.test",
        "c.test",
        "localhost",
    ];
    let world = names
        .into_iter()
        .flat_map(|name| [(name, 80, "GET"), (name, 443, "GET"), (name, 443, "PUT")]);
    let network = &policy.network;
    world
        .filter(|(name, port, method)| {
            let permit = network.connect(&Host::parse(name).unwrap(), *port);
            permit
                .and_then(|permit| network.request(&permit, &Request::new(method, "/", "")))
                .is_ok()
        })
        .collect()
}

proptest! {
    #![proptest_config(crate::testing::seeded(500))]

    #[test]
    fn nothing_exceeds_the_ceiling_and_nothing_within_it_is_lost(base in any_source(), child in any_source(), ceiling in any_source()) {
let asked = policy(&[&base, &child]);
let bounds = parse(&ceiling, "ceiling").unwrap();
        // As a policy of its own, a ceiling with no `allow` would allow nothing instead of
        // anything.
        let everything = if bounds.network.allow.is_none() { "network.allow = ['@public', 'localhost:80']" } else { "" };
        let most = policy(&[everything, &ceiling]);
        let mut held = asked.clone();
        let exceeds = bounds.model.providers.is_some() && !asked.providers.is_subset(&most.providers);
        prop_assert_eq!(held.hold_under(&bounds, network::BoundKind::Ceiling, &|_| Vec::new()).is_err(), exceeds);
        if !exceeds {
            prop_assert_eq!(reachable(&held), &reachable(&asked) & &reachable(&most));
            prop_assert!(bounds.limits.memory.is_none() || held.limits.memory_bytes <= most.limits.memory_bytes);
            if bounds.limits.timeout.is_some() && most.limits.timeout_ms.is_some() {
                prop_assert!(held.limits.timeout_ms.is_some() && held.limits.timeout_ms <= most.limits.timeout_ms);
            }
        }
    }

    #[test]
    fn no_later_layer_lifts_a_denial(base in any_source(), child in any_source()) {
        let denied = policy(&[&base]).network.deny;
        for (name, port, _) in reachable(&policy(&[&base, &child])) {
            prop_assert!(!denied.iter().any(|pattern| pattern.matches(&Host::parse(name).unwrap(), port)));
        }
    }

    #[test]
    fn an_empty_layer_changes_nothing_and_a_printed_policy_means_the_same(base in any_source(), child in any_source()) {
        let merged = policy(&[&base, &child]);
        prop_assert_eq!(policy(&["", &base, "", &child, ""]).sha256(), merged.sha256());
        prop_assert_eq!(policy(&[&to_toml(&merged)]).sha256(), merged.sha256());
    }
}
