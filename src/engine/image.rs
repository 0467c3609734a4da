//! An image, as its engine describes it.

use crate::policy::Pin;

#[derive(Clone, Debug)]
pub struct Image {
    pub id: String,
    pub(super) pin: Pin,
    /// As Rust names it. A cluster doesn't say.
    pub(super) architecture: Option<String>,
    /// The directories that it declares as `VOLUME`, sorted.
    pub(super) volumes: Vec<String>,
}
