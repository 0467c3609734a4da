//! Runs a trusted toolpack outside any container, for a user who asked for just that.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use secrecy::ExposeSecret;

use super::conversation::{Peer, last_words, with_last_words};
use super::tool::{CALLER, job_for};
use super::{Assessment, Call, Dispatcher, Mode, Outcome, interrupted};
use crate::error::{Code, Context, Error, Result};
use crate::json::Json;
use crate::state::credentials;

/// The SDK's list, without what only Windows has.
const PASSED: &str = "PATH HOME USER LOGNAME VIRTUAL_ENV PYTHONPATH PYTHONHOME PYTHONDONTWRITEBYTECODE \
    PYTHONUNBUFFERED TEMP TMP TMPDIR LANG LC_ALL LC_CTYPE";
const LAST_WORDS_WITHIN: Duration = Duration::from_millis(200);

impl Dispatcher {
    pub(super) async fn call_on_host(&self, call: &Call, admitted: Assessment) -> Outcome {
        self.person.tell(&format!(
            "warning: {} runs on this machine with your rights; nothing that it declares is enforced",
            call.slug
        ));
        let copying = &admitted.grants.policy.copying;
        if !copying.files.is_empty() || !copying.outputs.is_empty() {
            self.person.tell(
                "warning: with `--mode`, no file is copied in or out; give the tool whole paths",
            );
        }
        let mode = if call.mode == Mode::Direct {
            "direct"
        } else {
            "subprocess"
        };
        Outcome::new(mode, self.on_host(call, &admitted).await)
    }

    async fn on_host(&self, call: &Call, admitted: &Assessment) -> Result<Json> {
        let bundle = admitted
            .found
            .package
            .tree
            .open_verified(&self.runner.state)?;
        let dir = unpack(bundle).context(Code::StateFailed, || "cannot unpack the package")?;
        let mut command = python(call.mode, dir.path());
        for name in admitted.grants.policy.secrets.keys() {
            let secret = credentials::variable_or_stored(&self.runner.state, name)?;
            command.env(name, secret.unwrap_or_default().expose_secret());
        }
        let mut child = command
            .spawn()
            .context(Code::CommandNotFound, || "cannot start python3")
            .map_err(|error| error.fix("install Python 3, or leave `--mode` out"))?;
        let (Some(stdin), Some(stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(Error::new(Code::ToolFailed, "python3 has no pipes"));
        };
        let mut peer = Peer::new(stdin, stdout);
        let words = tokio::spawn(last_words(stderr));
        let root = dir.path().join("tree");
        let job = job_for(
            &root.to_string_lossy(),
            &admitted.found.metadata,
            admitted.tool.as_deref(),
            call.tool.is_some(),
            &call.input,
        );
        let limit = admitted
            .grants
            .policy
            .limits
            .timeout_ms
            .map_or(Duration::MAX, Duration::from_millis);
        let answer = call
            .cancel
            .run_until_cancelled(tokio::time::timeout(limit, peer.exchange(&job)))
            .await;
        // Before the wait, while the group's number can't be anyone else's.
        if let Some(group) = child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            let _ = kill_process_group(group, Signal::KILL);
        }
        let _ = child.wait().await;
        let words = tokio::time::timeout(LAST_WORDS_WITHIN, words)
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or_default();
        let timed_out = |_| {
            Error::new(
                Code::TimedOut,
                format!(
                    "it reached its time limit (`--timeout`, {} s)",
                    limit.as_secs_f64()
                ),
            )
        };
        let answer = answer.ok_or_else(interrupted)?.map_err(timed_out)?;
        answer.map_err(|error| with_last_words(error, words))
    }
}

/// Makes a private directory with the package's tree, the script that calls it, and a place to
/// work.
fn unpack(bundle: File) -> io::Result<tempfile::TempDir> {
    let dir = tempfile::Builder::new().prefix("agentnode-").tempdir()?;
    fs::set_permissions(&dir, PermissionsExt::from_mode(0o700))?;
    #[expect(
        clippy::disallowed_methods,
        reason = "its links were checked at its build, and it will run with the user's rights"
    )]
    tar::Archive::new(bundle).unpack(dir.path().join("tree"))?;
    fs::create_dir(dir.path().join("work"))?;
    fs::write(dir.path().join(CALLER.0), CALLER.1)?;
    Ok(dir)
}

fn python(mode: Mode, dir: &Path) -> tokio::process::Command {
    let mut python = tokio::process::Command::new("python3");
    python
        .arg("-B")
        .arg(dir.join(CALLER.0))
        .process_group(0)
        .kill_on_drop(true);
    python
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    if mode == Mode::Subprocess {
        let passed = PASSED
            .split_whitespace()
            .filter_map(|name| Some((name, std::env::var_os(name)?)));
        python
            .env_clear()
            .envs(passed)
            .current_dir(dir.join("work"));
    }
    python
}
