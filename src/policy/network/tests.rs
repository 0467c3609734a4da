use proptest::prelude::*;

use super::*;
use crate::policy::tests::policy;
use crate::policy::{FromText, Policy};

fn host(name: &str) -> Host {
    Host::parse(name).unwrap()
}

fn verdict(policy: &Policy, name: &str, port: u16) -> Result<(), Denial> {
    policy.network.connect(&host(name), port).map(drop)
}

#[test]
fn every_spelling_of_a_name_has_one_form() {
    for spelling in ["a.test", "A.TEST", "a.test.", "ａ．test"] {
        assert_eq!(host(spelling).as_str(), "a.test");
    }
    assert_eq!(host("Bücher.test").as_str(), "xn--bcher-kva.test");
    let long = format!("{}.test", "a".repeat(64));
    for malformed in [
        "",
        ".",
        "a..test",
        "a.test..",
        ".a.test",
        "a\0.test",
        "a\n.test",
        "a b.test",
        "a%2etest",
        "a$(x).test",
        &long,
    ] {
        assert!(Host::parse(malformed).is_err(), "{malformed:?}");
    }
    for address in [
        "127.0.0.1",
        "2130706433",
        "0x7f.1",
        "127.1.",
        "[::1]",
        "[::ffff:127.0.0.1]",
    ] {
        assert!(
            Host::parse(address)
                .unwrap_err()
                .message
                .contains("is an address"),
            "{address}"
        );
    }
}

#[test]
fn a_bad_entry_is_refused_with_the_spelling_to_use() {
    for (entry, fix) in [
        ("https://user:hidden@A.test:8443/x?hidden", "`a.test:8443`"),
        ("http://a.test", "`a.test:80`"),
        ("a.test/path", "`a.test`"),
        ("api-*.a.test", "`*.a.test`"),
        ("x.*.a.test", "`*.a.test`"),
        (".a.test", "`*.a.test`"),
        ("*", "@public"),
        ("*.com", "`*.NAME.com`"),
        ("*.co.uk", "`*.NAME.co.uk`"),
        ("*.github.io", "`NAME.github.io`"),
        ("localhost", "`localhost:PORT`"),
        ("app.localhost:80", "`localhost:PORT`"),
        ("127.0.0.1:5432", "`localhost:5432`"),
        ("10.0.0.5:22", "--resolve server.internal=10.0.0.5"),
        ("a.test:*", "each port"),
        ("a.test:0", "each port"),
        ("user:hidden", "each port"),
        ("@pipp", "`@pip`"),
    ] {
        let error = Grant::from_text(entry).unwrap_err();
        assert!(
            error.fix.as_ref().unwrap().contains(fix) && !format!("{error:?}").contains("hidden"),
            "{entry}: {error:?}"
        );
    }
}

#[test]
fn ports_count_and_a_denial_beats_any_grant() {
    let policy = policy(&[
        r#"network = {allow = ["a.test", "*.b.test:8080", "*.b.test:22", "*.amazonaws.com"], deny = ["X.b.test.:22", "y.b.test"]}"#,
    ]);
    for (name, port, expected) in [
        ("a.test", 443, Ok(())),
        ("a.test", 80, Err(Denial::NotAllowed)),
        ("sub.a.test", 443, Err(Denial::NotAllowed)),
        ("x.b.test", 8080, Ok(())),
        ("deep.x.b.test", 22, Ok(())),
        ("x.b.test", 22, Err(Denial::Denied)),
        ("y.b.test.", 8080, Err(Denial::Denied)),
        ("b.test", 8080, Err(Denial::NotAllowed)),
        ("xb.test", 8080, Err(Denial::NotAllowed)),
        ("sts.amazonaws.com", 443, Ok(())),
        (
            "anyones-bucket.s3.amazonaws.com",
            443,
            Err(Denial::NotAllowed),
        ),
    ] {
        assert_eq!(verdict(&policy, name, port), expected, "{name}:{port}");
    }
}

#[test]
fn a_denial_covers_every_port_of_a_preset_and_every_name_for_loopback() {
    let source = "network = {allow = ['a.test:22', 'b.test'], deny = ['@github', 'localhost'], resolve = {'b.test' = '127.0.0.1'}}";
    let hosts = |_: &str| vec![Pattern::exact(host("a.test"), 443)];
    let policy = crate::policy::parse(source, "")
        .unwrap()
        .resolve(Default::default(), &hosts);
    assert_eq!(
        [
            verdict(&policy, "a.test", 22),
            verdict(&policy, "b.test", 443)
        ],
        [Err(Denial::Denied); 2]
    );
}

#[test]
fn only_public_answers_pass_unless_declared() {
    let mut network = policy(&[r#"network.allow = ["@public"]"#]).network;
    network.mirrors.insert(host("mirror.test"));
    let check = |name, address: &str| {
        network.check_answer(
            &network.connect(&host(name), 443).unwrap(),
            address.parse().unwrap(),
        )
    };
    for public in ["8.8.8.8", "172.32.0.1", "2606:4700::1", "64:ff9b::808:808"] {
        assert_eq!(check("a.test", public), Ok(()), "{public}");
    }
    for private in [
        "10.0.0.1",
        "172.16.0.1",
        "192.168.1.1",
        "100.64.0.1",
        "198.18.0.1",
        "fd12::1",
        "::ffff:10.0.0.1",
        "64:ff9b::a00:1",
        "2002:a00:1::",
    ] {
        assert_eq!(
            (check("a.test", private), check("mirror.test", private)),
            (Err(Denial::PrivateAddress), Ok(())),
            "{private}"
        );
    }
    for loopback in ["127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1"] {
        assert_eq!(
            check("mirror.test", loopback),
            Err(Denial::PrivateAddress),
            "{loopback}"
        );
    }
    for never in [
        "169.254.169.254",
        "::ffff:169.254.169.254",
        "64:ff9b::a9fe:a9fe",
        "fe80::1",
        "fd00:ec2::254",
        "100.100.100.200",
        "0.0.0.0",
        "::",
        "224.0.0.1",
        "2001::1",
        "::7f00:1",
    ] {
        assert_eq!(
            check("mirror.test", never),
            Err(Denial::ForbiddenAddress),
            "{never}"
        );
        assert!(PinnedAddress::from_text(never).is_err(), "{never}");
    }
    assert!(network.connect(&Host::localhost(), 443).is_err());
}

#[test]
fn reserved_places_are_out_of_reach_by_wildcard_name_or_address() {
    let reserved = || {
        vec![
            (Pattern::parse("api.llm.test").unwrap(), Denial::Provider),
            (Pattern::exact(Host::localhost(), 2375), Denial::Engine),
        ]
    };
    let mut wide = policy(&[r#"network.allow = ["*.llm.test", "@public"]"#]);
    wide.network.reserve(reserved()).unwrap();
    assert_eq!(
        (
            verdict(&wide, "api.llm.test", 443),
            verdict(&wide, "docs.llm.test", 443)
        ),
        (Err(Denial::Provider), Ok(()))
    );
    for named in [
        r#"allow = ["API.llm.test."]"#,
        r#"allow = ["localhost:2375"]"#,
        r#"allow = ["x.test:2375"], resolve = {"x.test" = "::1"}"#,
    ] {
        assert!(
            policy(&[&format!("network = {{{named}}}")])
                .network
                .reserve(reserved())
                .is_err(),
            "{named}"
        );
    }
}

fn ask(policy: &Policy, line: &str) -> Result<PushLimits, Denial> {
    let (method, target) = line.split_once(' ').unwrap();
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    policy.network.request(
        &policy.network.connect(&host("a.test"), 443).unwrap(),
        &Request::new(method, path, query),
    )
}

#[test]
fn no_spelling_of_a_path_escapes_its_rule() {
    let policy = policy(&[
        r#"network = {allow = ["a.test"], rule = [{host = "a.test", methods = ["get"], paths = ["/pub/**", "/@s%2f*", "/one/*/x", "/{a}"]}]}"#,
    ]);
    for allowed in [
        "/pub",
        "/pub/",
        "/pub/a/b?q=/../",
        "/%70ub/a",
        "/@s%2fp",
        "/@s%2Fp",
        "/@s/p",
        "/one/a/x",
        "/pub/a..b",
        "/{a}",
    ] {
        assert!(ask(&policy, &format!("GET {allowed}")).is_ok(), "{allowed}");
    }
    for refused in [
        "/public",
        "/pub/../x",
        "/pub/%2e%2e/x",
        "/pub/..%2fx",
        "/pub/%252e%252e/x",
        "/pub/..;/x",
        "/pub/..\\x",
        "/pub/%c0%ae",
        "/one/a%2fb/x",
        "//pub",
        "*",
        "/a",
    ] {
        assert_eq!(
            ask(&policy, &format!("GET {refused}")).err(),
            Some(Denial::NoRuleMatches),
            "{refused}"
        );
    }
    assert!(ask(&policy, "POST /pub/a").is_err());
}

#[test]
fn pushes_are_held_to_their_branches_whatever_other_rules_allow() {
    let policy = policy(&[r#"
        network.allow = ["a.test"]
        network.rule = [
            {host = "a.test", git = "fetch", paths = ["/read/*"]},
            {host = "a.test", git = "push", paths = ["/acme/app"], branches = ["agent/*"]},
            {host = "*.test", methods = ["POST"], paths = ["/other/**"]},
        ]"#]);
    for allowed in [
        "GET /read/x.git/info/refs?service=git-upload-pack",
        "POST /acme/app/git-upload-pack",
        "GET /acme/app.git/info/refs?service=git-receive-pack",
        "POST /other/api",
    ] {
        assert!(!ask(&policy, allowed).unwrap().apply(), "{allowed}");
    }
    for refused in [
        "POST /read/x.git/git-receive-pack",
        "POST /other/x/git-receive-pack",
        "POST /other/x/Git-Receive-Pack/",
        "POST /other/x/git%2dreceive-pack",
        "PUT /acme/app/git-receive-pack",
        "GET /acme/app/issues",
    ] {
        assert!(ask(&policy, refused).is_err(), "{refused}");
    }
    let limits = ask(&policy, "POST /acme/app.git/git-receive-pack").unwrap();
    assert!(limits.check("refs/heads/agent/fix/1", false).is_ok());
    for (reference, deletes) in [
        ("refs/heads/main", false),
        ("refs/heads/agent/x", true),
        ("refs/tags/agent/x", false),
        ("refs/heads/agent/../main", false),
    ] {
        assert!(limits.check(reference, deletes).is_err(), "{reference}");
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded(5000))]

    #[test]
    fn a_parsed_host_is_plain_and_parses_to_itself(text in "[aB1._%*:é\\x00 。-]{0,8}") {
        if let Ok(parsed) = Host::parse(&text) {
            prop_assert!(parsed.as_str().bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b".-_".contains(&byte)));
            prop_assert_eq!(Host::parse(parsed.as_str()).ok(), Some(parsed.clone()));
            prop_assert_eq!(Host::parse(&format!("{}.", parsed.as_str().to_uppercase())).ok(), Some(parsed));
        }
    }

    #[test]
    fn every_pattern_is_refused_or_works(text in r"(\*\.|\*|\.)?((a|B|1|é|\*|co|_x|localhost)\.){0,2}(a|test|uk|com|localhost)\.?(:(0|22|443|x))?") {
        match Grant::from_text(&text) {
            Err(error) => prop_assert!(error.fix.is_some()),
            Ok(grant) => {
                let (name, port) = text.split_once(':').map_or((text.as_str(), 443), |(name, port)| (name, port.parse().unwrap()));
                let policy = policy(&[&format!("network.allow = ['{text}']")]);
                prop_assert_eq!(verdict(&policy, &name.replace('*', "any"), port), Ok(()));
                prop_assert!(verdict(&policy, &name.replace('*', "any"), port + 1).is_err());
                let lookalike = format!("x{}", name.replace("*.", ""));
                prop_assert!(verdict(&policy, &lookalike, port).is_err());
                let Grant::Hosts(patterns) = grant else { unreachable!() };
                let Ok(Grant::Hosts(again)) = Grant::from_text(&patterns[0].as_grant()) else { panic!("not hosts") };
                prop_assert_eq!(again, patterns);
            }
        }
    }
}
