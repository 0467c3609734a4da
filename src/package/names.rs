//! The forms of a package's name, its version, its tools' names and its entrypoints.

/// Splits `SLUG[:TOOL]`.
pub fn parse_target(text: &str) -> Result<(&str, Option<&str>), String> {
    let text = text.trim();
    let Some((slug, tool)) = text.split_once(':') else {
        check_slug(text)?;
        return Ok((text, None));
    };
    check_slug(slug)?;
    check_tool_name(tool)?;
    Ok((slug, Some(tool)))
}

pub fn check_slug(slug: &str) -> Result<(), String> {
    let is_plain = slug
        .bytes()
        .all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-');
    if is_plain && (3..=60).contains(&slug.len()) && !slug.starts_with('-') && !slug.ends_with('-')
    {
        return Ok(());
    }
    Err(format!(
        "`{slug:.80}` is not a package's name, which is 3 to 60 of a-z, 0-9 and inner `-`"
    ))
}

pub fn check_tool_name(name: &str) -> Result<(), String> {
    if (1..=128).contains(&name.len())
        && name
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || "_.-/".contains(letter))
    {
        return Ok(());
    }
    Err(format!(
        "`{name:.80}` is not a tool's name, which is up to 128 letters, digits and `_.-/`"
    ))
}

pub(super) fn check_version(version: &str) -> Result<(), String> {
    let (core, rest) = version.split_once(['-', '+']).unwrap_or((version, "0"));
    let is_number = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let is_label = !rest.is_empty()
        && rest
            .chars()
            .all(|letter| letter.is_ascii_alphanumeric() || ".-+".contains(letter));
    if version.len() <= 64
        && core.split('.').count() == 3
        && core.split('.').all(is_number)
        && is_label
    {
        return Ok(());
    }
    Err(format!(
        "the version `{version:.80}` must have three numbers, as in \"1.0.0\""
    ))
}

pub fn module_and_function(entrypoint: &str) -> (&str, &str) {
    entrypoint.rsplit_once(':').unwrap_or((entrypoint, "run"))
}

pub(super) fn check_entrypoint(entrypoint: &str) -> Result<(), String> {
    let is_name = |part: &str| {
        !part.is_empty()
            && part
                .chars()
                .all(|letter| letter.is_alphanumeric() || letter == '_')
    };
    let (module, function) = module_and_function(entrypoint);
    if module.split('.').all(is_name) && is_name(function) {
        return Ok(());
    }
    Err(format!(
        "the entrypoint `{entrypoint}` must be `module` or `module:function`"
    ))
}
