//! The native engine's images. Each is a directory that holds all of its files, named by the image's ID.
//!
//! A registry, an archive and every layer are hostile: each digest is checked, and no name leads out of the
//! image. Start reading at [`Store::add`], and then at `unpack.rs`.

mod archive;
mod commit;
mod formats;
mod linking;
mod pull;
mod registry;
mod root;
#[cfg(test)]
mod tests;
mod unpack;

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::entries_in;
use super::owner::Owner;
use crate::error::Result;
use crate::policy::Pin;
use crate::state::files;
pub use formats::Stored;
pub use root::Root;
pub use unpack::Unpacker;

const IMAGES: &str = "images";
const DOWNLOADS: &str = "downloads";
const RECORD: &str = "image.json";

#[derive(Clone)]
pub struct Store {
    /// The engine's.
    dir: PathBuf,
    owner: Owner,
}

/// From the engine's directory. Another digest of the same image is a link to it.
pub fn dir_of_image(digest: &str) -> String {
    format!("{IMAGES}/{}", digest.trim_start_matches("sha256:"))
}

impl Store {
    pub(super) fn new(dir: &Path, owner: Owner) -> Self {
        Self {
            dir: dir.into(),
            owner,
        }
    }

    fn image_dir(&self, digest: &str) -> PathBuf {
        self.dir.join(dir_of_image(digest))
    }

    pub fn find(&self, pin: &Pin) -> Result<Option<Stored>> {
        files::read_json(&self.image_dir(pin.digest()).join(RECORD), formats::VERSION)
    }

    /// Each digest that leads to an image, with that image.
    pub fn all(&self) -> Vec<(Pin, Stored)> {
        let names = entries_in(&self.dir.join(IMAGES));
        let pins = names
            .iter()
            .filter_map(|hex| Pin::parse(&format!("sha256:{hex}")).ok());
        pins.filter_map(|pin| Some((pin.clone(), self.find(&pin).ok()??)))
            .collect()
    }

    /// Whether its files are in this store, and not in one that it links to.
    pub fn holds(&self, image: &Stored) -> bool {
        !self.image_dir(image.id.digest()).is_symlink()
    }

    /// The stored image that has the most of this one's first layers, and no others.
    fn nearest(&self, image: &Stored) -> Option<Stored> {
        let beneath = self.all().into_iter().map(|(_, stored)| stored);
        beneath
            .filter(|stored| image.layers.starts_with(&stored.layers))
            .max_by_key(|stored| stored.layers.len())
    }

    /// Unpacks the layers that no stored image has. `open` gives a layer by its place, compressed or not.
    fn add<R: Read>(
        &self,
        image: &Stored,
        mut open: impl FnMut(usize) -> io::Result<R>,
    ) -> io::Result<()> {
        let place = self.image_dir(image.id.digest());
        if place.exists() {
            return Ok(());
        }
        let staged = tempfile::tempdir_in(self.scratch_dir()?)?;
        let root = staged.path().join("root");
        let mut unpacker = Unpacker::create(&root, self.owner)?;
        let mut first = 0;
        if let Some(nearest) = self.nearest(image) {
            let dir = self.image_dir(nearest.id.digest());
            let in_use = File::open(&dir)?;
            in_use.lock_shared()?;
            linking::link_all(&dir.join("root"), &root, self.owner)?;
            first = nearest.layers.len();
        }
        for (number, digest) in image.layers.iter().enumerate().skip(first) {
            let added = open(number).and_then(|layer| unpacker.add_layer(layer, digest));
            added.map_err(|cause| io::Error::other(format!("layer {}: {cause}", number + 1)))?;
        }
        fs::write(staged.path().join(RECORD), files::pretty_json(image))?;
        // After a loss of power, an image must be whole or absent.
        rustix::fs::syncfs(File::open(staged.path())?)?;
        files::create_private_dir(&self.dir.join(IMAGES))?;
        match fs::rename(staged.path(), &place) {
            // Another run has added it meanwhile.
            Err(_) if place.exists() => Ok(()),
            renamed => renamed,
        }
    }

    /// Only for the digest of a manifest or an index that was seen to lead to this image.
    fn add_name(&self, digest: &str, image: &Stored) -> io::Result<()> {
        let name = self.image_dir(digest);
        if !name.exists() {
            let _ = fs::remove_file(&name);
        }
        match std::os::unix::fs::symlink(image.id.digest().trim_start_matches("sha256:"), name) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            made => made,
        }
    }

    pub(super) fn remove_names_of_nothing(&self) {
        for name in entries_in(&self.dir.join(IMAGES)) {
            if !self.image_dir(&name).exists() {
                let _ = fs::remove_file(self.image_dir(&name));
            }
        }
    }

    /// For downloads, and for images that are being unpacked.
    fn scratch_dir(&self) -> io::Result<PathBuf> {
        let dir = self.dir.join(DOWNLOADS);
        files::create_private_dir(&dir).map(|()| dir)
    }

    /// Drops what pulls and imports left that never finished. None may be under way.
    pub fn remove_unfinished(&self) {
        let _ = fs::remove_dir_all(self.dir.join(DOWNLOADS));
    }
}
