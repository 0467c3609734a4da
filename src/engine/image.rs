//! An image, as its engine describes it.

use crate::policy::Pin;
use crate::state::pins::ImageConfig;

#[derive(Clone, Debug)]
pub struct Image {
    pub id: String,
    pub(super) pin: Pin,
    /// As Rust names it. A cluster doesn't say.
    pub(super) architecture: Option<String>,
    /// A cluster doesn't say.
    pub config: Option<ImageConfig>,
    /// Each is `NAME=VALUE`.
    pub env: Vec<String>,
}

impl Image {
    /// All that is known of one that a node will pull.
    #[cfg(any(test, feature = "kubernetes"))]
    pub(super) fn undescribed(id: String, pin: &Pin) -> Self {
        Self {
            id,
            pin: pin.clone(),
            architecture: None,
            config: None,
            env: Vec::new(),
        }
    }
}
