//! A package's archive: making one, and checking one before any of it is used.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use flate2::read::MultiGzDecoder;
use tar::EntryType;

use super::manifest::{self, Manifest};
use crate::error::{Code, Context, Error, Result};
use crate::text;
use crate::wire::bundle;

pub const MAX_SIZE: u64 = 500 << 20;
const MAX_MEMBERS: usize = 500;
const MAX_MEMBER: u64 = 10 << 20;
/// Directories are members too, and long names have members of their own.
const MAX_ENTRIES: usize = 10 * MAX_MEMBERS;
const MAX_HEADERS: u64 = 64 << 10;
const LEFT_OUT: &str = ".git .hg .venv node_modules __pycache__ .pytest_cache .mypy_cache .ruff_cache .tox .DS_Store \
    agentnode.lock agentnode.lock.lk";
const LEFT_OUT_AT_TOP: [&str; 3] = ["build", "dist", "venv"];

/// An archive that has passed every check.
pub struct Artifact {
    /// `sha256:` and the hash of the archive's bytes.
    pub hash: String,
    /// Its files, without their top directory.
    pub bundle: File,
    manifest: Option<Vec<u8>>,
    /// Whether pip is to build it. Otherwise its modules are used as they are.
    pub is_project: bool,
}

impl Artifact {
    /// `origin` names it in errors, and `scratch` is a directory for temporary files.
    pub fn read(archive: File, origin: &str, scratch: &Path) -> Result<Self> {
        Self::try_read(archive, scratch)
            .context(Code::PackageInvalid, || {
                format!("`{origin}` is not a valid package archive")
            })
            .map_err(|error| error.fix("make it with `agentnode pack DIR`, or tell its publisher"))
    }

    fn try_read(mut archive: File, scratch: &Path) -> io::Result<Self> {
        if archive.metadata()?.len() > MAX_SIZE {
            return Err(io::Error::other("it is larger than 500 MiB"));
        }
        archive.rewind()?;
        let hash = format!("sha256:{}", crate::state::files::sha256_of(&mut archive)?);
        let mut names = BTreeSet::new();
        each_file(&archive, |name, _, _| {
            if !names.insert(name.to_owned()) {
                return Err(io::Error::other(format!("it has `{name}` twice")));
            }
            Ok(())
        })?;
        let tops: BTreeSet<_> = names
            .iter()
            .map(|name| name.split_inclusive('/').next().unwrap_or_default())
            .collect();
        let top = tops
            .first()
            .copied()
            .filter(|top| tops.len() == 1 && top.ends_with('/'))
            .unwrap_or_default();

        let mut files = bundle::Writer::new(tempfile::tempfile_in(scratch)?);
        let mut manifest = None;
        each_file(&archive, |name, is_executable, content| {
            let name = &name[top.len()..];
            if name == manifest::FILE {
                manifest = Some(content.to_vec());
            }
            files.add_bytes(name, is_executable, content)
        })?;
        let is_project = ["pyproject.toml", "setup.py"]
            .iter()
            .any(|file| names.contains(&format!("{top}{file}")));
        Ok(Self {
            hash,
            bundle: files.finish()?,
            manifest,
            is_project,
        })
    }

    pub fn manifest(&self) -> Result<Manifest> {
        let refuse = |cause: &str| {
            Error::new(
                Code::PackageInvalid,
                format!("the package's {} {cause}", manifest::FILE),
            )
            .fix("a package has that file at its top, of up to 1 MiB")
        };
        match &self.manifest {
            None => Err(refuse("is missing")),
            Some(bytes) => Manifest::parse(bytes),
        }
    }
}

/// The tar reader keeps long names and extended headers in memory, whatever size they claim.
struct Rationed<'a, R> {
    source: R,
    /// How many more bytes may be read.
    left: &'a Cell<u64>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        let Some(left) = self.left.get().checked_sub(count as u64) else {
            return Err(io::Error::other("a member's header is larger than 64 KiB"));
        };
        self.left.set(left);
        Ok(count)
    }
}

fn each_file(
    mut archive: &File,
    mut visit: impl FnMut(&str, bool, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    archive.rewind()?;
    let ration = Cell::new(MAX_HEADERS);
    let mut files = 0;
    let mut total = 0;
    let mut members = tar::Archive::new(Rationed {
        source: MultiGzDecoder::new(BufReader::new(archive)),
        left: &ration,
    });
    for (index, member) in members.entries()?.enumerate() {
        let mut member = member?;
        let name = String::from_utf8_lossy(&member.path_bytes()).into_owned();
        let refuse = |why: &str| Err(io::Error::other(format!("`{name:.200}` {why}")));
        let parts: Vec<_> = name
            .split('/')
            .filter(|part| !["", "."].contains(part))
            .collect();
        let kind = member.header().entry_type();
        files += usize::from(kind.is_file());
        total = member.size().saturating_add(total);
        if name.starts_with('/') || name.contains('\\') || parts.contains(&"..") {
            return refuse("would be outside the package");
        } else if !matches!(
            kind,
            EntryType::Regular | EntryType::Directory | EntryType::XGlobalHeader
        ) {
            return refuse("is a link or a device");
        } else if member.size() > MAX_MEMBER {
            return refuse("is larger than 10 MiB");
        } else if files > MAX_MEMBERS || index > MAX_ENTRIES || total > MAX_SIZE {
            return Err(io::Error::other(
                "it has more than 500 files, or unpacks to more than 500 MiB",
            ));
        }
        ration.set(member.size() + MAX_HEADERS);
        let mut content = Vec::new();
        if member.read_to_end(&mut content)? as u64 != member.size() {
            return refuse("is cut short");
        }
        ration.set(MAX_HEADERS);
        // macOS's tar adds a `._` file beside each that has attributes.
        if kind.is_file() && parts.last().is_some_and(|last| !last.starts_with("._")) {
            visit(
                &parts.join("/"),
                member.header().mode()? & 0o100 != 0,
                &content,
            )?;
        }
    }
    Ok(())
}

/// Archives a package's directory. The same files give the same bytes, on any machine and at any
/// time. Also returns the likely secrets that were left out.
pub fn pack(dir: &Path, scratch: &Path) -> Result<(File, Vec<PathBuf>)> {
    let path = dir.join(manifest::FILE);
    let mut source = Vec::new();
    File::open(&path)
        .and_then(|file| file.take(manifest::MAX_SIZE + 1).read_to_end(&mut source))
        .context(Code::PackageInvalid, || {
            format!("cannot read `{}`", path.display())
        })
        .map_err(|error| error.fix("name a package's directory"))?;
    let slug = Manifest::parse(&source)?.slug().to_owned();
    write_archive(dir, &slug, scratch)
        .context(Code::PackageInvalid, || {
            format!("cannot pack `{}`", dir.display())
        })
        .map_err(|error| {
            error
                .fix("remove what the package doesn't need, or list it in the package's .gitignore")
        })
}

fn write_archive(dir: &Path, slug: &str, scratch: &Path) -> io::Result<(File, Vec<PathBuf>)> {
    let mut members = bundle::Writer::new(tempfile::tempfile_in(scratch)?);
    let mut secrets = Vec::new();
    for name in files_of(dir, slug)? {
        let file = dir.join(&name);
        if crate::state::secret_files::is_likely_secret(&file) {
            secrets.push(name);
            continue;
        }
        let metadata = file.symlink_metadata()?;
        if name.to_str().is_none() || !metadata.is_file() || metadata.len() > MAX_MEMBER {
            let limit = text::size(MAX_MEMBER);
            return Err(io::Error::other(format!(
                "`{}` must be a plain file of up to {limit}, named in UTF-8",
                name.display()
            )));
        }
        let is_executable = metadata.permissions().mode() & 0o100 != 0;
        let member = format!("{slug}/{}", name.display());
        members.add_bytes(&member, is_executable, &std::fs::read(file)?)?;
    }
    let archive = tempfile::tempfile_in(scratch)?;
    gzip_stored(members.finish()?, BufWriter::new(&archive))?;
    Ok((archive, secrets))
}

fn files_of(dir: &Path, slug: &str) -> io::Result<BTreeSet<PathBuf>> {
    let own_archives = format!("{slug}-");
    let is_packed = move |entry: &ignore::DirEntry| {
        let name = entry.file_name().to_string_lossy();
        let is_archive = name.starts_with(&own_archives)
            && [".tar.gz", ".tar.gz.sig"]
                .iter()
                .any(|ending| name.ends_with(ending));
        !(LEFT_OUT.split_whitespace().any(|left_out| left_out == name)
            || (entry.depth() == 1 && (is_archive || LEFT_OUT_AT_TOP.contains(&&*name)))
            || [".pyc", ".egg-info"]
                .iter()
                .any(|ending| name.ends_with(ending)))
    };
    let mut walk = ignore::WalkBuilder::new(dir);
    walk.standard_filters(false)
        .git_ignore(true)
        .require_git(false)
        .filter_entry(is_packed);
    let mut files = BTreeSet::new();
    for entry in walk.build() {
        let entry = entry.map_err(io::Error::other)?;
        if entry.file_type().is_some_and(|kind| !kind.is_dir()) {
            files.insert(
                entry
                    .path()
                    .strip_prefix(dir)
                    .map_err(io::Error::other)?
                    .to_owned(),
            );
        }
        if files.len() > MAX_MEMBERS {
            return Err(io::Error::other("it has more than 500 files"));
        }
    }
    Ok(files)
}

/// Gzip without compression. A compressor's output changes between versions, and lockfiles hold the
/// hash.
fn gzip_stored(mut plain: File, mut out: impl Write) -> io::Result<()> {
    plain.rewind()?;
    out.write_all(&[0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff])?;
    let mut checksum = flate2::Crc::new();
    loop {
        let mut block = Vec::new();
        let size = (&plain).take(u16::MAX.into()).read_to_end(&mut block)? as u16;
        let is_last = size < u16::MAX;
        checksum.update(&block);
        out.write_all(&[u8::from(is_last)])?;
        out.write_all(&size.to_le_bytes())?;
        out.write_all(&(!size).to_le_bytes())?;
        out.write_all(&block)?;
        if is_last {
            out.write_all(&checksum.sum().to_le_bytes())?;
            out.write_all(&checksum.amount().to_le_bytes())?;
            return out.flush();
        }
    }
}
