//! Toy packages, and a site on loopback that plays an index, a registry or a download server.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use super::{Node, Ran};

/// A build backend of a few lines, so that a toy needs nothing from an index to be built.
const BACKEND: &str = r#"
import pathlib, zipfile
def build_wheel(out, *_, **__):
    exec(pathlib.Path("on_build.py").read_text())
    with zipfile.ZipFile(f"{out}/own-1-py3-none-any.whl", "w") as wheel:
        wheel.write("src/toy.py", "toy.py")
        wheel.writestr("own-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: own\nVersion: 1\nRequires-Dist: dep\n")
        wheel.writestr("own-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("own-1.dist-info/RECORD", "")
    return "own-1-py3-none-any.whl"
"#;

/// What `make test` downloaded.
pub fn downloaded(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name(name)
}

impl Node {
    /// Writes a package into `./SLUG`. `code` is its module, `toy`.
    pub fn write_package(&self, slug: &str, manifest: &str, code: &str) {
        let head = format!(
            "manifest_version: '0.2'\npackage_id: {slug}\nversion: 1.0.0\nentrypoint: toy\n"
        );
        self.write(&format!("{slug}/agentnode.yaml"), &(head + manifest));
        self.write(&format!("{slug}/src/toy.py"), code);
    }

    /// Makes it a project for pip, which depends on `dep` and runs `on_build` as it is built.
    pub fn make_project(&self, slug: &str, on_build: &str) {
        let project =
            "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']\n";
        for (name, content) in [
            ("pyproject.toml", project),
            ("backend.py", BACKEND),
            ("on_build.py", on_build),
        ] {
            self.write(&format!("{slug}/{name}"), content);
        }
    }

    #[track_caller]
    pub fn install(&self, slug: &str, manifest: &str, code: &str) {
        self.write_package(slug, manifest, code);
        self.agentnode(&format!("install ./{slug} --trust verified --yes"))
            .ok();
    }

    pub fn call(&self, words: &str, input: &str) -> Ran {
        Ran::of(
            &mut self.command(
                ["run"]
                    .into_iter()
                    .chain(words.split_whitespace())
                    .chain(["--input", input]),
            ),
        )
    }

    #[track_caller]
    pub fn result(&self, words: &str, input: &str) -> Value {
        self.call(&format!("{words} --raw"), input).json()
    }

    pub fn lockfile(&self) -> Value {
        serde_json::from_str(&self.read("agentnode.lock").unwrap()).unwrap()
    }

    pub fn audited(&self, event: &str) -> Vec<Value> {
        self.audit()
            .into_iter()
            .filter(|line| line["event"] == event)
            .collect()
    }

    /// A wheel of one module, with a program of the package's name.
    pub fn wheel(&self, name: &str, version: &str, code: &str) -> (String, Vec<u8>) {
        let (dir, info) = (
            format!("../wheel-{name}-{version}"),
            format!("{name}-{version}.dist-info"),
        );
        for (file, content) in [
            (format!("{name}.py"), code.into()),
            (
                format!("{info}/METADATA"),
                format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"),
            ),
            (
                format!("{info}/WHEEL"),
                "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n".into(),
            ),
            (
                format!("{info}/entry_points.txt"),
                format!("[console_scripts]\n{name} = {name}:main\n"),
            ),
            (format!("{info}/RECORD"), String::new()),
        ] {
            self.write(&format!("{dir}/{file}"), &content);
        }
        self.host(&format!("cd {dir}; python3 -m zipfile -c ../made.whl *"));
        (
            format!("{name}-{version}-py3-none-any.whl"),
            std::fs::read(self.path("made.whl")).unwrap(),
        )
    }
}

impl Ran {
    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }
}

/// Each path's extra header lines and body.
type Pages = HashMap<String, (String, Vec<u8>)>;

pub struct Site {
    pub url: String,
    pages: Arc<Mutex<Pages>>,
}

impl Site {
    pub fn start() -> Self {
        let (listener, pages) = (
            TcpListener::bind("127.0.0.1:0").unwrap(),
            Arc::<Mutex<Pages>>::default(),
        );
        let site = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            pages: pages.clone(),
        };
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let head: Vec<_> = BufReader::new(&client)
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|line| !line.is_empty())
                    .collect();
                let path = head
                    .first()
                    .and_then(|line| line.split([' ', '?']).nth(1))
                    .unwrap_or_default();
                let page = pages.lock().unwrap().get(path).cloned();
                let (status, (headers, body)) = (
                    if page.is_some() { 200 } else { 404 },
                    page.unwrap_or_default(),
                );
                let head = format!(
                    "HTTP/1.1 {status} X\r\n{headers}Connection: close\r\nContent-Length: {}\r\n\r\n",
                    body.len()
                );
                let _ = client.write_all(&[head.as_bytes(), &body].concat());
            }
        });
        site
    }

    pub fn put(&self, path: &str, headers: &str, body: impl Into<Vec<u8>>) {
        self.pages
            .lock()
            .unwrap()
            .insert(path.into(), (headers.into(), body.into()));
    }

    /// Lists it as a package index does, beside any other versions.
    pub fn add_wheel(&self, (file, content): (String, Vec<u8>)) {
        let project = format!(
            "/{}/",
            file.split('-')
                .next()
                .unwrap()
                .to_lowercase()
                .replace(['_', '.'], "-")
        );
        let mut listing = self
            .pages
            .lock()
            .unwrap()
            .get(&project)
            .cloned()
            .unwrap_or_default()
            .1;
        listing.extend(format!("<a href=\"/{file}\">{file}</a>").bytes());
        self.put(&project, "Content-Type: text/html\r\n", listing);
        self.put(&format!("/{file}"), "", content);
    }

    pub fn as_index_of(&self, node: Node) -> Node {
        node.with_env("PIP_INDEX_URL", &self.url)
    }
}
