//! Imports an archive: an OCI layout, what `docker save` writes, or the files of a root.

use std::cell::Cell;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use oci_spec::image::Descriptor;
use serde::Deserialize;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::Store;
use super::formats::{
    Compression, Document, MAX_DOCUMENT, MAX_INDEXES, Stored, check_digest, decompressed,
    digest_in, digest_of, own_architecture,
};
use super::unpack::{Metered, room_in, too_large};
use crate::policy::Pin;

/// An archive of an image has a few for each layer. One with more is a root.
const MAX_MEMBERS: usize = 20_000;
/// Of all their headers together.
const MAX_HEADERS: u64 = 64 << 20;
const USUAL_PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const SEVERAL: &str = "it holds several images; save one by itself";

/// An uncompressed archive, and where each of its files is.
struct Members {
    file: File,
    /// Each with its start and its size.
    files: HashMap<PathBuf, (u64, u64)>,
    /// `docker save` writes a layer that comes twice as a link.
    links: HashMap<PathBuf, PathBuf>,
}

/// One entry of the `manifest.json` of `docker save`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: PathBuf,
    layers: Vec<PathBuf>,
}

impl Store {
    /// Returns the image's ID.
    pub fn import(&self, file: File) -> io::Result<Pin> {
        let members = Members::of(self.uncompressed(file)?)?;
        let saved = members.document("manifest.json".as_ref());
        let image = if members.files.contains_key(Path::new("oci-layout")) {
            self.import_layout(&members)?
        } else if let Ok(saved) =
            saved.and_then(|json| Ok(serde_json::from_slice::<Vec<Saved>>(&json)?))
        {
            self.import_saved(&members, &saved)?
        } else {
            self.import_root(&members)?
        };
        Ok(image.id)
    }

    /// As a file that can be read in any order.
    fn uncompressed(&self, file: File) -> io::Result<File> {
        let mut start = [0; 8];
        if file.metadata()?.is_file()
            && let count = file.read_at(&mut start, 0)?
            && let Compression::None = Compression::of(&start[..count])?
        {
            return Ok(file);
        }
        let dir = self.scratch_dir()?;
        let room = room_in(&dir)?;
        let mut copy = tempfile::tempfile_in(dir)?;
        if io::copy(&mut decompressed(file)?.take(room + 1), &mut copy)? > room {
            return Err(too_large(room));
        }
        Ok(copy)
    }

    fn import_layout(&self, members: &Members) -> io::Result<Stored> {
        let mut json = members.document("index.json".as_ref())?;
        let mut names: Vec<String> = Vec::new();
        for depth in 0..=MAX_INDEXES {
            let entries = match Document::parse(&json)? {
                Document::Index(entries) => entries,
                Document::Manifest(manifest) => {
                    let image =
                        Stored::of_configuration(&members.checked_document(&manifest.config)?)?;
                    image.check_layer_count(manifest.layers.len())?;
                    self.add(&image, |place| {
                        members.checked_blob(&manifest.layers[place])
                    })?;
                    for name in &names {
                        self.add_name(name, &image)?;
                    }
                    return Ok(image);
                }
            };
            if depth == 0
                && entries
                    .iter()
                    .any(|entry| entry.digest() != entries[0].digest())
            {
                return Err(io::Error::other(SEVERAL));
            }
            json = members.checked_document(&entries[0])?;
            names.push(digest_of(&json));
        }
        Err(io::Error::other("its indexes are nested more than 4 deep"))
    }

    fn import_saved(&self, members: &Members, saved: &[Saved]) -> io::Result<Stored> {
        let [saved] = saved else {
            return Err(io::Error::other(SEVERAL));
        };
        let image = Stored::of_configuration(&members.document(&saved.config)?)?;
        let named = saved
            .config
            .file_stem()
            .unwrap_or_default()
            .to_string_lossy();
        check_digest(
            image.id.digest(),
            &format!("sha256:{}", named.trim_start_matches("sha256:")),
        )?;
        image.check_layer_count(saved.layers.len())?;
        self.add(&image, |place| members.open(&saved.layers[place]))?;
        Ok(image)
    }

    /// The same archive gives the same ID.
    fn import_root(&self, members: &Members) -> io::Result<Stored> {
        if members.files.is_empty() {
            return Err(io::Error::other("it has no file in it"));
        }
        let whole = || (&members.file).rewind().map(|()| &members.file);
        let digest = crate::state::files::sha256_of(&mut whole()?)?;
        let configuration = json!({
            "architecture": own_architecture(),
            "os": "linux",
            "config": {"Env": [USUAL_PATH]},
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{digest}")]},
        });
        let image = Stored::of_configuration(configuration.to_string().as_bytes())?;
        self.add(&image, |_| whole())?;
        Ok(image)
    }
}

/// For looking names up alone, so `..` can lead nowhere.
fn plain(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => plain.push(name),
            Component::ParentDir => drop(plain.pop()),
            _ => {}
        }
    }
    plain
}

/// Passes over content by seeking, so that only headers count against the allowance.
impl<R: Seek> Seek for Metered<'_, R> {
    fn seek(&mut self, place: SeekFrom) -> io::Result<u64> {
        self.input.seek(place)
    }
}

impl Members {
    fn of(mut file: File) -> io::Result<Self> {
        let not_tar = |cause| io::Error::other(format!("it is not a tar archive: {cause:.200}"));
        file.rewind()?;
        let (mut files, mut links) = (HashMap::new(), HashMap::new());
        let allowance = Cell::new(MAX_HEADERS);
        let mut archive = tar::Archive::new(Metered {
            input: &file,
            hash: Sha256::new(),
            allowance: &allowance,
        });
        for entry in archive.entries_with_seek()?.take(MAX_MEMBERS) {
            let entry = entry.map_err(|cause| not_tar(cause.to_string()))?;
            let path = plain(&entry.path()?);
            match entry.link_name()? {
                Some(target) if entry.header().entry_type().is_symlink() => {
                    links.insert(path.clone(), plain(&path.with_file_name("").join(target)));
                }
                Some(target) => drop(links.insert(path, plain(&target))),
                None => drop(files.insert(path, (entry.raw_file_position(), entry.size()))),
            }
        }
        Ok(Self { file, files, links })
    }

    /// Only one can be read at a time.
    fn open(&self, name: &Path) -> io::Result<io::Take<&File>> {
        let name = plain(name);
        let found = self.files.get(self.links.get(&name).unwrap_or(&name));
        let (start, size) =
            found.ok_or_else(|| io::Error::other(format!("it lacks {}", name.display())))?;
        (&self.file).seek(SeekFrom::Start(*start))?;
        Ok((&self.file).take(*size))
    }

    fn document(&self, name: &Path) -> io::Result<Vec<u8>> {
        read_document(self.open(name)?)
    }

    fn checked_document(&self, descriptor: &Descriptor) -> io::Result<Vec<u8>> {
        read_document(self.checked_blob(descriptor)?)
    }

    fn checked_blob(&self, descriptor: &Descriptor) -> io::Result<io::Take<&File>> {
        let digest = digest_in(descriptor)?;
        let name = Path::new("blobs").join(digest.replace(':', "/"));
        let found = crate::state::files::sha256_of(&mut BufReader::new(self.open(&name)?))?;
        check_digest(&format!("sha256:{found}"), &digest)?;
        self.open(&name)
    }
}

fn read_document(mut member: io::Take<&File>) -> io::Result<Vec<u8>> {
    if member.limit() > MAX_DOCUMENT {
        return Err(io::Error::other("a document in it is larger than 8 MiB"));
    }
    let mut json = Vec::new();
    member.read_to_end(&mut json)?;
    Ok(json)
}
