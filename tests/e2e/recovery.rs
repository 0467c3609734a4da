//! Work that a kill, a full disk or a damaged file must not lose.
