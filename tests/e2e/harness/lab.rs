//! A node whose host is inside `tests/stack/lab.py`: network namespaces with servers of our own.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use base64::Engine;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use super::Node;
use super::engine::docker;

/// The lab's certificate has these names, and no other.
const NAMES: [&str; 5] = ["a.test", "b.test", "*.a.test", "*.b.test", "*.example.com"];

pub struct Lab {
    process: Child,
    servers: Option<String>,
}

/// The option for the image that has Node, Java, Maven, Gradle and psql.
pub fn with_clients() -> String {
    format!(
        "--image {}",
        docker("image inspect --format {{.Id}} agentnode-clients")
    )
}

fn pem(label: &str, der: &[u8]) -> String {
    let lines: String = der
        .chunks(48)
        .map(|line| base64::engine::general_purpose::STANDARD.encode(line) + "\n")
        .collect();
    format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n")
}

impl Node {
    pub fn in_lab() -> Self {
        Self::new().enter_lab(None)
    }

    /// With real sshd and PostgreSQL servers too.
    pub fn in_lab_with_servers() -> Self {
        let postgres = "pg_ctlcluster --foreground 15 main start";
        Self::new().enter_lab(Some(docker(&format!(
            "run --detach --init --rm --network none agentnode-clients {postgres}"
        ))))
    }

    fn enter_lab(mut self, servers: Option<String>) -> Self {
        let dir = self.path("lab");
        std::fs::create_dir_all(dir.join("www/files")).unwrap();
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority
            .distinguished_name
            .push(DnType::CommonName, "the company's CA");
        let (authority, key) = (
            CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap(),
            KeyPair::generate().unwrap(),
        );
        let server = CertificateParams::new(NAMES.map(String::from))
            .unwrap()
            .signed_by(&key, &authority)
            .unwrap();
        std::fs::write(dir.join("ca.pem"), pem("CERTIFICATE", authority.der())).unwrap();
        std::fs::write(
            dir.join("server.pem"),
            pem("CERTIFICATE", server.der()) + &pem("PRIVATE KEY", &key.serialize_der()),
        )
        .unwrap();

        let mut lab = Command::new("unshare");
        lab.args(["--net", "--mount"])
            .args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
        lab.args([
            "python3",
            concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stack/lab.py"),
        ])
        .arg(&dir)
        .args(&servers);
        let mut process = lab.stdout(Stdio::piped()).spawn().unwrap();
        let ready = BufReader::new(process.stdout.take().unwrap())
            .lines()
            .next();
        self.lab = Some(Lab { process, servers });
        assert_eq!(ready.expect("the lab did not start").unwrap(), "ready");
        self.with_env("SSL_CERT_FILE", dir.join("ca.pem").to_str().unwrap())
    }

    /// Serves a wheel of the package `toy` from this directory under `/files`.
    pub fn publish_wheel(&self, dir: &str) {
        self.host(&format!(
            r"mkdir -p ../wheel/toy-1.dist-info ../lab/www/files/{dir}; cd ../wheel; touch toy.py toy-1.dist-info/RECORD
            printf 'Metadata-Version: 2.1\nName: toy\nVersion: 1\n' > toy-1.dist-info/METADATA
            printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > toy-1.dist-info/WHEEL
            python3 -m zipfile -c ../lab/www/files/{dir}/toy-1-py3-none-any.whl *"
        ));
    }

    /// What the lab's servers have seen since the last call.
    pub fn events(&self) -> String {
        let events = std::fs::read_to_string(self.path("lab/events")).unwrap_or_default();
        std::fs::write(self.path("lab/events"), "").unwrap();
        events
    }
}

impl Lab {
    pub(super) fn program(&self, program: &str, dir: &std::path::Path) -> Command {
        let mut command = Command::new("nsenter");
        command.args([
            "--target",
            &self.process.id().to_string(),
            "--net",
            "--mount",
        ]);
        if !rustix::process::geteuid().is_root() {
            command.args(["--user", "--preserve-credentials"]);
        }
        command.args(["--", "env", "--chdir"]).arg(dir).arg(program);
        command
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        if let Some(container) = &self.servers {
            let _ = Command::new("docker")
                .args(["rm", "--force", container])
                .output();
        }
    }
}
