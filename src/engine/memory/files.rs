//! A container's files, and the guest's side of the conversation about them.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::streams::Stream;
use crate::wire::codec::Codec;
use crate::wire::files::{FileKind, FileReply, FileRequest};
use crate::wire::message::WORKSPACE;

const MAX_REQUEST: u64 = 16 << 20;

/// By their whole paths. Directories are only the paths' beginnings.
#[derive(Clone, Default)]
pub struct Files(Arc<Mutex<BTreeMap<PathBuf, File>>>);

#[derive(Clone)]
struct File {
    kind: FileKind,
    content: Vec<u8>,
    stamp: u64,
}

/// A relative path starts at the workspace.
fn whole(path: &[u8]) -> PathBuf {
    Path::new(WORKSPACE).join(OsStr::from_bytes(path))
}

impl File {
    fn as_entry(&self, name: &Path) -> FileReply {
        let path = name.as_os_str().as_bytes().into();
        FileReply::Entry {
            path,
            kind: self.kind,
            size: self.content.len() as u64,
            stamp: self.stamp,
        }
    }
}

impl Files {
    pub fn read(&self, path: &[u8]) -> Option<Vec<u8>> {
        Some(self.0.lock().unwrap().get(&whole(path))?.content.clone())
    }

    /// Returns the file's new stamp.
    pub fn write(&self, path: &[u8], kind: FileKind, content: Vec<u8>) -> u64 {
        static NEXT_STAMP: AtomicU64 = AtomicU64::new(1);
        let stamp = NEXT_STAMP.fetch_add(1, Ordering::Relaxed);
        self.0.lock().unwrap().insert(
            whole(path),
            File {
                kind,
                content,
                stamp,
            },
        );
        stamp
    }

    pub fn remove(&self, path: &[u8]) {
        self.0
            .lock()
            .unwrap()
            .retain(|known, _| !known.starts_with(whole(path)));
    }

    /// Each with its path from `top`.
    fn beneath(&self, top: &Path) -> Vec<(PathBuf, File)> {
        let files = self.0.lock().unwrap();
        files
            .iter()
            .filter_map(|(path, file)| Some((path.strip_prefix(top).ok()?.into(), file.clone())))
            .collect()
    }

    /// Returns when the stream ends.
    pub fn serve(&self, mut output: Stream) -> io::Result<()> {
        let mut input = BufReader::new(output.clone());
        let mut stamps = Vec::new();
        loop {
            match FileRequest::read_from(&mut input, MAX_REQUEST)? {
                FileRequest::Put {
                    path, kind, size, ..
                } => {
                    let mut content = vec![0; size as usize];
                    input.read_exact(&mut content)?;
                    stamps.push(self.write(&path, kind, content));
                }
                FileRequest::MakeDirectory { .. } => {}
                FileRequest::Remove { path } => self.remove(&path),
                FileRequest::Sync => {
                    FileReply::Stamps {
                        stamps: std::mem::take(&mut stamps),
                    }
                    .write_to(&mut output)?;
                }
                FileRequest::Look { path } => {
                    let file = self.0.lock().unwrap().get(&whole(&path)).cloned();
                    let entry = file.map(|file| file.as_entry(&whole(&path)));
                    entry.unwrap_or(FileReply::Done).write_to(&mut output)?;
                }
                FileRequest::Rename { from, to } => {
                    let mut files = self.0.lock().unwrap();
                    let file = files.remove(&whole(&from)).ok_or(io::ErrorKind::NotFound)?;
                    files.insert(whole(&to), file);
                }
                FileRequest::List { .. } | FileRequest::Survey => self.list(&mut output)?,
                FileRequest::Fetch { paths } => self.fetch(&paths, &mut output)?,
                FileRequest::Export { path, only, except } => {
                    self.export(&whole(&path), &only, &except, &mut output)?;
                }
            }
        }
    }

    fn list(&self, output: &mut Stream) -> io::Result<()> {
        for (name, file) in self.beneath(Path::new(WORKSPACE)) {
            if !name.starts_with(".git") {
                file.as_entry(&name).write_to(output)?;
            }
        }
        FileReply::Done.write_to(output)
    }

    fn fetch(&self, paths: &[Vec<u8>], output: &mut Stream) -> io::Result<()> {
        for path in paths {
            let content = self.read(path).ok_or(io::ErrorKind::NotFound)?;
            FileReply::Content {
                size: content.len() as u64,
            }
            .write_to(output)?;
            output.write_all(&content)?;
        }
        Ok(())
    }

    fn export(
        &self,
        top: &Path,
        only: &[Vec<u8>],
        except: &[Vec<u8>],
        output: &mut Stream,
    ) -> io::Result<()> {
        for (name, file) in self.beneath(top) {
            let is_named = only.is_empty()
                || only
                    .iter()
                    .any(|named| name.starts_with(OsStr::from_bytes(named)));
            let is_left_out = except
                .iter()
                .any(|start| name.as_os_str().as_bytes().starts_with(start));
            if is_named && !is_left_out {
                file.as_entry(&name).write_to(output)?;
                output.write_all(&file.content)?;
            }
        }
        FileReply::Done.write_to(output)
    }
}
