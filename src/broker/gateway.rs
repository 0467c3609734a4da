//! The headers that a company's gateway needs. They come from the host's variables, as the SDKs
//! read them, and never from the agent.

use hyper::header::{HeaderMap, HeaderName, HeaderValue};

use crate::error::{Code, Error, Result};
use crate::net::mask::Mask;
use crate::policy::{Dialect, Provider};
use crate::state::variable;

const OPENAI_ACCOUNT: [(&str, &str); 2] = [
    ("OPENAI_ORG_ID", "openai-organization"),
    ("OPENAI_PROJECT_ID", "openai-project"),
];
/// With these the reply could not be read, or the request would not be the one that was checked.
const OURS: [&str; 7] = [
    "accept-encoding",
    "connection",
    "content-encoding",
    "content-length",
    "host",
    "transfer-encoding",
    "upgrade",
];
/// Other values, such as a team's name, are words that a reply may well contain.
const SECRET_WORDS: [&str; 6] = ["auth", "cookie", "key", "password", "secret", "token"];

#[derive(Default)]
pub struct GatewayHeaders(HeaderMap);

impl GatewayHeaders {
    /// Only the maker and the clouds get them: another server that speaks the dialect is a stranger.
    pub fn of_host(provider: &Provider, dialect: Dialect) -> Result<Self> {
        let mut headers = Self::default();
        if provider.cloud.is_none() && provider.name != dialect.maker() {
            return Ok(headers);
        }
        let list = match dialect {
            Dialect::Anthropic => "ANTHROPIC_CUSTOM_HEADERS",
            Dialect::OpenAi => "OPENAI_CUSTOM_HEADERS",
            Dialect::Gemini => return Ok(headers),
        };
        if dialect == Dialect::OpenAi {
            for (source, name) in OPENAI_ACCOUNT {
                if let Some(value) = variable(source) {
                    headers.set(source, name, &value)?;
                }
            }
        }
        headers.set_all(list, &variable(list).unwrap_or_default())?;
        Ok(headers)
    }

    /// A line with no colon is passed over, as it is by the SDKs.
    fn set_all(&mut self, source: &str, lines: &str) -> Result<()> {
        for (name, value) in lines.lines().filter_map(|line| line.split_once(':')) {
            self.set(source, name.trim(), value.trim())?;
        }
        Ok(())
    }

    /// The messages quote no value, which may be a key.
    fn set(&mut self, source: &str, name: &str, value: &str) -> Result<()> {
        let invalid = |cause: &str, fix: &str| {
            Error::new(Code::ConfigInvalid, format!("{source} {cause}")).fix(fix)
        };
        let (Ok(name), Ok(mut value)) = (HeaderName::try_from(name), HeaderValue::try_from(value))
        else {
            return Err(invalid(
                "has a character that no header may have",
                "write each header on a line of its own, as `Name: value`",
            ));
        };
        if OURS.contains(&name.as_str()) {
            let cause = format!("sets `{name}`, which is the broker's to set");
            return Err(invalid(&cause, "leave that line out"));
        }
        value.set_sensitive(SECRET_WORDS.iter().any(|word| name.as_str().contains(word)));
        self.0.insert(name, value);
        Ok(())
    }

    /// They replace those of the same name, but flags for betas add up.
    pub fn add_to(&self, headers: &mut HeaderMap) {
        for (name, value) in &self.0 {
            if name == "anthropic-beta" {
                headers.append(name, value.clone());
            } else {
                headers.insert(name, value.clone());
            }
        }
    }

    pub fn mask(&self) -> Mask {
        let secret = self.0.values().filter(|value| value.is_sensitive());
        // The last word leaves out a scheme, such as `Bearer`.
        Mask::new(secret.filter_map(|value| value.to_str().ok()?.rsplit(' ').next()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(lines: &str) -> Result<GatewayHeaders> {
        let mut headers = GatewayHeaders::default();
        headers.set_all("LIST", lines).map(|()| headers)
    }

    #[test]
    fn only_a_header_that_holds_a_secret_is_masked() {
        let headers =
            parsed(" X-Team : platform-tools\r\n\r\nnote\nHelicone-Auth: Bearer gw:0123456789\n");
        assert_eq!(
            headers.unwrap().mask().text("platform-tools gw:0123456789"),
            "platform-tools *************"
        );
    }

    #[test]
    fn a_bad_line_is_refused_without_being_quoted() {
        for lines in ["X Key: hidden", "Host: hidden", "X-Key: hidden\0"] {
            let error = parsed(lines).err().unwrap();
            assert!(error.message.starts_with("LIST") && !error.message.contains("hidden"));
        }
    }
}
