//! A record's contents, one after another in one file. Each is there once, and has no known secret.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};

use serde::{Deserialize, Serialize};

use crate::net::mask::Mask;
use crate::state::files::sha256_of;
use crate::wire::bundle::{self, Export, Member};
use crate::wire::files::FileKind;
use crate::wire::message::HOME;
use crate::workspace::changes::{Side, Span};

const MAX_HOME_FILES: u64 = 256 << 20;

pub struct Store {
    file: File,
    length: u64,
    /// How much more the record may grow.
    room: u64,
    mask: Mask,
    /// By the hash of what was given.
    known: HashMap<String, Stored>,
}

#[derive(Clone)]
pub(super) struct Stored {
    pub side: Side,
    pub is_masked: bool,
}

/// A file from beneath the agent's home directory.
#[derive(Clone, Serialize, Deserialize)]
pub struct SavedFile {
    name: String,
    /// In seconds. An agent goes on with its newest conversation.
    modified: u64,
    #[serde(flatten)]
    side: Side,
}

impl Store {
    /// `file` is empty.
    pub fn new(file: File, room: u64, mask: Mask) -> Self {
        Self {
            file,
            length: 0,
            room,
            mask,
            known: HashMap::new(),
        }
    }

    pub fn take_room(&mut self, bytes: u64) -> io::Result<()> {
        self.room = self.room.checked_sub(bytes).ok_or(ErrorKind::StorageFull)?;
        Ok(())
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    pub(super) fn has_secret(&self, name: &[u8]) -> bool {
        self.mask.finds(name)
    }

    pub(super) fn add(&mut self, side: &Side, content: &File) -> io::Result<Stored> {
        let mut stored = match self.known.get(&side.sha256) {
            Some(stored) => stored.clone(),
            None => self.append(side.content.size, side.content.reader(content))?,
        };
        self.known.insert(side.sha256.clone(), stored.clone());
        stored.side.kind = side.kind;
        Ok(stored)
    }

    fn append(&mut self, size: u64, mut content: impl Read) -> io::Result<Stored> {
        self.take_room(size)?;
        let offset = self.file.seek(SeekFrom::Start(self.length))?;
        let is_masked = self.mask.copy(&mut content, &mut self.file)?;
        let content = Span { offset, size };
        let sha256 = sha256_of(&mut content.reader(&self.file))?;
        self.length += size;
        let side = Side {
            kind: FileKind::File,
            sha256,
            content,
        };
        Ok(Stored { side, is_masked })
    }

    /// Stores the plain files at or beneath these names in the home directory.
    pub fn save_home_files(
        &mut self,
        names: &[String],
        guest: impl Read + Write,
    ) -> io::Result<Vec<SavedFile>> {
        let only = Vec::from_iter(names.iter().map(|name| name.as_bytes().to_vec()));
        let export = Export {
            from: HOME.as_bytes(),
            only: &only,
            except: &[],
            keeps_times: true,
            max_bytes: MAX_HOME_FILES,
        };
        let mut saved = Vec::new();
        bundle::receive(&export, guest, |member, content| {
            if member.kind != FileKind::Link
                && let Ok(name) = str::from_utf8(&member.name)
            {
                saved.push(SavedFile {
                    name: name.into(),
                    modified: member.modified,
                    side: self.append(member.size, content)?.side,
                });
            }
            Ok(())
        })?;
        Ok(saved)
    }
}

impl SavedFile {
    /// Writes a bundle for the home directory.
    pub fn bundle(files: &[Self], content: &File, into: File) -> io::Result<File> {
        let mut out = bundle::Writer::new(into);
        for file in files {
            let member = Member {
                name: file.name.clone().into_bytes(),
                kind: FileKind::File,
                size: file.side.content.size,
                modified: file.modified,
            };
            out.add(&member, file.side.content.reader(content))?;
        }
        out.finish()
    }
}
