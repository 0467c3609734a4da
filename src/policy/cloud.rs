//! The clouds that resell other makers' models, and their names for those.

use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cloud {
    Bedrock,
    Vertex,
    Azure,
}

/// What starts the id of one of Bedrock's inference profiles.
const GEOGRAPHIES: [&str; 8] = ["global", "us", "us-gov", "eu", "apac", "jp", "au", "ca"];

impl Cloud {
    /// The maker's name for the model with this id. Only forms that the cloud itself gives out are
    /// read, since the name decides the price.
    pub(super) fn makers_name(self, id: &str) -> String {
        match self {
            Self::Bedrock => name_in_bedrock_id(id).unwrap_or(id).into(),
            Self::Vertex => id.trim_end_matches("@default").replace('@', "-"),
            Self::Azure => id.into(),
        }
    }
}

fn name_in_bedrock_id(mut id: &str) -> Option<&str> {
    if let Some((arn, last)) = id.split_once('/')
        && (arn.ends_with(":inference-profile") || arn.ends_with(":foundation-model"))
    {
        id = last;
    }
    if let Some((geography, rest)) = id.split_once('.')
        && GEOGRAPHIES.contains(&geography)
    {
        id = rest;
    }
    let name = id
        .strip_prefix("anthropic.")
        .or(id.strip_prefix("openai."))?;
    Some(name.trim_end_matches("-v1:0").trim_end_matches("-v1"))
}

/// The name and the date of one such as `claude-haiku-4-5-20251001`.
pub fn split_date(model: &str) -> Option<(&str, &str)> {
    model
        .rsplit_once('-')
        .filter(|(_, date)| date.len() == 8 && date.bytes().all(|byte| byte.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_gives_the_makers_name_unless_its_owner_could_have_chosen_it() {
        let arn = "arn:aws:bedrock:us-east-1:123456789012";
        for id in [
            "us.anthropic.claude-opus-4-6-v1",
            "anthropic.claude-opus-4-6",
            &format!("{arn}:inference-profile/global.anthropic.claude-opus-4-6-v1"),
        ] {
            assert_eq!(Cloud::Bedrock.makers_name(id), "claude-opus-4-6");
        }
        let own = format!("{arn}:application-inference-profile/anthropic.claude-haiku-5-5");
        assert_eq!(Cloud::Bedrock.makers_name(&own), own);
        assert_eq!(
            Cloud::Vertex.makers_name("claude-haiku-4-5@20251001"),
            "claude-haiku-4-5-20251001"
        );
    }
}
