//! The logins for registries that `docker login` stored.

use std::time::Duration;

use docker_credential::{CredentialRetrievalError, DockerCredential};

use super::Progress;

/// A credential helper may wait for a keychain to be unlocked.
const HELPER_WITHIN: Duration = Duration::from_secs(60);

/// Docker keeps the Hub's login under its old address.
pub fn server_of(registry: &str) -> &str {
    if registry == "docker.io" || registry.ends_with(".docker.io") {
        "https://index.docker.io/v1/"
    } else {
        registry
    }
}

/// Without one, the pull is anonymous.
pub async fn stored_for(
    registry: &str,
    progress: &mut dyn FnMut(Progress),
) -> Option<DockerCredential> {
    let (sender, answer) = tokio::sync::oneshot::channel();
    let server = server_of(registry).to_owned();
    std::thread::spawn(move || sender.send(docker_credential::get_credential(&server)));
    match tokio::time::timeout(HELPER_WITHIN, answer).await {
        Ok(Ok(Ok(login))) => Some(login),
        Ok(Ok(Err(
            CredentialRetrievalError::NoCredentialConfigured
            | CredentialRetrievalError::ConfigNotFound,
        ))) => None,
        // The error is not shown: it may hold the helper's output.
        _ => {
            progress(Progress::Line(format!(
                "Docker's settings gave no login for {registry}; pulling without one"
            )));
            None
        }
    }
}
