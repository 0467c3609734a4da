//! How each kind of project installs its dependencies.

use std::path::Path;

use crate::state::files;

/// What projects call the extra, or the group, that their tests need.
const FOR_TESTS: [&str; 4] = ["test", "tests", "testing", "dev"];
const REQUIREMENTS: [&str; 11] = [
    "requirements.txt",
    "requirements-dev.txt",
    "requirements_dev.txt",
    "dev-requirements.txt",
    "requirements-test.txt",
    "requirements_test.txt",
    "test-requirements.txt",
    "requirements/dev.txt",
    "requirements/test.txt",
    "requirements/tests.txt",
    "tests/requirements.txt",
];

pub struct Language {
    pub name: &'static str,
    pub preset: &'static str,
    pub steps: Vec<String>,
    /// Those that say what is installed.
    pub files: Vec<String>,
    pub path: Option<&'static str>,
    /// Debian's, where our base image lacks it; and the name of its makers' image.
    pub packages: &'static [&'static str],
    pub image: &'static str,
}

pub fn found_in(dir: &Path) -> Vec<Language> {
    [python(dir), node(dir), rust(dir), go(dir)]
        .into_iter()
        .flatten()
        .collect()
}

fn present(dir: &Path, names: &[&str]) -> Vec<String> {
    names
        .iter()
        .filter(|name| dir.join(name).is_file())
        .map(ToString::to_string)
        .collect()
}

fn python(dir: &Path) -> Option<Language> {
    let has = |name: &str| dir.join(name).is_file();
    let text = |name: &str| {
        files::read_text(&dir.join(name))
            .ok()
            .flatten()
            .unwrap_or_default()
    };
    let requirements = present(dir, &REQUIREMENTS);
    let mut files = present(dir, &["pyproject.toml", "setup.py", "setup.cfg", "uv.lock"]);
    files.extend(requirements.iter().cloned());
    let has_scripts = || {
        dir.read_dir().into_iter().flatten().flatten().any(|entry| {
            entry
                .path()
                .extension()
                .is_some_and(|ending| ending == "py")
        })
    };
    if files.is_empty() && !has_scripts() {
        return None;
    }
    let project = serde_json::json!(
        text("pyproject.toml")
            .parse::<toml::Table>()
            .unwrap_or_default()
    );
    let setup = text("setup.py") + &text("setup.cfg");
    let is_extra = |name: &&str| {
        let in_setup = setup.contains("extras_require")
            && [
                format!("\"{name}\":"),
                format!("'{name}':"),
                format!("\n{name} ="),
            ]
            .iter()
            .any(|key| setup.contains(key));
        in_setup || !project["project"]["optional-dependencies"][name].is_null()
    };
    let extra = FOR_TESTS.into_iter().find(is_extra);
    let group = FOR_TESTS
        .into_iter()
        .find(|name| !project["dependency-groups"][name].is_null());
    let mut steps = Vec::new();
    if has("uv.lock") {
        let options = [
            extra.map(|name| format!(" --extra {name}")),
            group.map(|name| format!(" --group {name}")),
        ];
        steps.push(format!(
            "uv sync{}",
            options.into_iter().flatten().collect::<String>()
        ));
        steps.push("test -e .venv/bin/pytest || uv pip install pytest".into());
    } else {
        steps.push("python3 -m venv ~/venv".into());
        if group.is_some() {
            steps.push("pip install --upgrade pip".into());
        }
        let mut install = String::from("pip install pytest");
        if has("setup.py") || !project["project"].is_null() || !project["tool"]["poetry"].is_null()
        {
            install += &extra.map_or(" -e .".into(), |name| format!(" -e '.[{name}]'"));
        }
        install.extend(group.map(|name| format!(" --group {name}")));
        install.extend(requirements.iter().map(|file| format!(" -r {file}")));
        steps.push(install);
    }
    Some(Language {
        name: "Python",
        preset: "@pip",
        steps,
        files,
        path: Some(if has("uv.lock") {
            ".venv/bin"
        } else {
            "~/venv/bin"
        }),
        packages: &[],
        image: "python",
    })
}

fn node(dir: &Path) -> Option<Language> {
    let files = present(
        dir,
        &[
            "package.json",
            "pnpm-lock.yaml",
            "yarn.lock",
            "package-lock.json",
        ],
    );
    let step = match files.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["package.json", "pnpm-lock.yaml", ..] => "npx --yes pnpm@9 install --frozen-lockfile",
        ["package.json", "yarn.lock", ..] => "npx --yes yarn install --frozen-lockfile",
        ["package.json", "package-lock.json"] => "npm ci",
        ["package.json"] => "npm install --no-package-lock",
        _ => return None,
    };
    Some(Language {
        name: "Node",
        preset: "@npm",
        steps: vec![step.into()],
        files,
        path: Some("node_modules/.bin"),
        packages: &["nodejs", "npm"],
        image: "node",
    })
}

fn rust(dir: &Path) -> Option<Language> {
    dir.join("Cargo.toml").is_file().then(|| Language {
        name: "Rust",
        preset: "@cargo",
        steps: vec!["cargo fetch".into()],
        files: present(dir, &["Cargo.toml", "Cargo.lock"]),
        path: None,
        packages: &["cargo"],
        image: "rust",
    })
}

fn go(dir: &Path) -> Option<Language> {
    dir.join("go.mod").is_file().then(|| Language {
        name: "Go",
        preset: "@go",
        steps: vec!["go mod download".into()],
        files: present(dir, &["go.mod", "go.sum"]),
        path: None,
        packages: &["golang-go"],
        image: "golang",
    })
}
