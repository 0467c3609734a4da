//! The host's environment variables.

use secrecy::SecretString;

/// A variable of the host. Empty means unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name)
        .ok()
        .map(|value| value.trim().to_owned())
        .filter(|value| !value.is_empty())
}

pub fn secret_variable(name: &str) -> Option<SecretString> {
    variable(name).map(SecretString::from)
}

/// A variable that is set to anything but a spelling of "no".
pub fn switched_on(name: &str) -> bool {
    variable(name)
        .is_some_and(|value| !["0", "false", "no", "off"].contains(&value.to_lowercase().as_str()))
}

/// Whether the host's variables look as if they hold secrets, as the Python SDK judges that.
pub fn has_secrets() -> bool {
    const PREFIXES: [&str; 8] = [
        "AWS_",
        "OPENAI_",
        "STRIPE_",
        "GCP_",
        "AZURE_",
        "ANTHROPIC_",
        "DATABASE_URL",
        "SECRET",
    ];
    std::env::vars_os().any(|(name, _)| {
        PREFIXES
            .iter()
            .any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
    })
}
