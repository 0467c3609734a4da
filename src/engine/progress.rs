//! News of a pull or a build. The text comes from a registry or a recipe's commands.

pub enum Progress {
    Layer {
        id: String,
        status: String,
        bytes: Option<(u64, u64)>,
    },
    Line(String),
}
