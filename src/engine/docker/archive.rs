//! The small tar archives that the engine's file and build routes take.

use bytes::Bytes;
use tar::{Builder, EntryType, Header};

use crate::error::{Code, Context, Result};

/// Entries carry no time, so the engine's build cache recognises a context that it has seen.
#[derive(Default)]
pub struct Archive(Vec<(Header, String, Vec<u8>)>);

impl Archive {
    pub fn file(&mut self, path: &str, mode: u32, content: impl Into<Vec<u8>>) {
        self.add(EntryType::Regular, path, mode, 0, content.into());
    }

    pub fn directory(&mut self, path: &str, mode: u32, owner: u64) {
        self.add(EntryType::Directory, path, mode, owner, Vec::new());
    }

    pub fn link(&mut self, path: &str, target: &str) {
        self.add(EntryType::Symlink, path, 0o777, 0, target.into());
    }

    fn add(&mut self, kind: EntryType, path: &str, mode: u32, owner: u64, content: Vec<u8>) {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(owner);
        header.set_gid(owner);
        header.set_size(if kind.is_file() {
            content.len() as u64
        } else {
            0
        });
        self.0
            .push((header, path.trim_start_matches('/').to_owned(), content));
    }

    pub fn finish(self) -> Result<Bytes> {
        let mut builder = Builder::new(Vec::new());
        let step = || "cannot make an archive";
        for (mut header, path, content) in self.0 {
            let appended = if header.entry_type().is_symlink() {
                builder.append_link(&mut header, path, &*String::from_utf8_lossy(&content))
            } else {
                builder.append_data(&mut header, path, content.as_slice())
            };
            appended.context(Code::EngineFailed, step)?;
        }
        Ok(builder
            .into_inner()
            .context(Code::EngineFailed, step)?
            .into())
    }
}
