//! Serves the files stream: writes what the host sends, then lists and reads back what changed.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata, OpenOptions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, UNIX_EPOCH};

use crate::disk::open_up;
use crate::listing::{self, kind_of, naming, stamp};
use crate::sys;
use crate::wire::codec::Codec;
use crate::wire::files::{FileKind, FileReply, FileRequest};
use crate::wire::message::{TREE, WORKSPACE};

const BUFFER: usize = 64 * 1024;
const MAX_REQUEST: u64 = 16 << 20;

/// Starts the server on a thread, since file operations block, and returns the socket to it.
pub fn serve() -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    thread::Builder::new().spawn(move || serve_on(&theirs, &theirs))?;
    Ok(ours)
}

/// Returns when the input ends.
pub fn serve_on(input: impl Read, output: impl Write) -> io::Result<()> {
    let mut server = Server {
        input: BufReader::with_capacity(BUFFER, input),
        output: BufWriter::with_capacity(BUFFER, output),
        stamps: Vec::new(),
        last_change: (0, 0),
        last_parent: PathBuf::new(),
        is_in_workspace: std::env::set_current_dir(WORKSPACE).is_ok(),
    };
    let Err(error) = server.run();
    // In the middle of a file, a reply would pass for content.
    if error.kind() == io::ErrorKind::UnexpectedEof {
        return Ok(());
    }
    let _ = FileReply::Failed {
        reason: error.to_string(),
    }
    .write_to(&mut server.output);
    let _ = server.output.flush();
    // The host reads the reply only when it has finished sending.
    io::copy(&mut server.input, &mut io::sink()).map(drop)
}

struct Server<R, W: Write> {
    input: BufReader<R>,
    output: BufWriter<W>,
    stamps: Vec<u64>,
    last_change: (i64, i64),
    last_parent: PathBuf,
    is_in_workspace: bool,
}

impl<R: Read, W: Write> Server<R, W> {
    fn run(&mut self) -> io::Result<std::convert::Infallible> {
        loop {
            match FileRequest::read_from(&mut self.input, MAX_REQUEST)? {
                FileRequest::Put {
                    path,
                    kind,
                    size,
                    modified,
                } => {
                    let path = resolve(&path);
                    self.put(&path, kind, size, modified)
                        .map_err(naming(&path))?;
                }
                FileRequest::MakeDirectory { path } => make_directory(&resolve(&path))?,
                FileRequest::Sync => self.sync()?,
                FileRequest::List { except } => listing::list(except, &mut self.output)?,
                FileRequest::Survey => listing::survey(&mut self.output)?,
                FileRequest::Export { path, only, except } => {
                    self.export(&resolve(&path), &only, &except)?
                }
                FileRequest::Remove { path } => {
                    let path = resolve(&path);
                    clear(&path);
                    // As git does. This fails at the first directory that isn't empty.
                    for dir in path.ancestors().skip(1) {
                        if fs::remove_dir(dir).is_err() {
                            break;
                        }
                    }
                    self.last_parent.clear();
                }
                FileRequest::Look { path } => look(&resolve(&path)).write_to(&mut self.output)?,
                FileRequest::Rename { from, to } => {
                    let (from, to) = (resolve(&from), resolve(&to));
                    if let Err(error) = fs::rename(&from, &to) {
                        let _ = fs::remove_file(from);
                        return Err(naming(&to)(error));
                    }
                }
                FileRequest::Fetch { paths } => {
                    for path in paths.iter().map(|path| resolve(path)) {
                        self.fetch(&path).map_err(naming(&path))?;
                    }
                }
            }
            self.output.flush()?;
        }
    }

    fn put(&mut self, path: &Path, kind: FileKind, size: u64, modified: u64) -> io::Result<()> {
        if let Some(parent) = path.parent().filter(|parent| *parent != self.last_parent) {
            make_directory(parent)?;
            self.last_parent = parent.to_owned();
        }
        let mut content = (&mut self.input).take(size);
        let metadata = if kind == FileKind::Link {
            let mut target = Vec::new();
            content.read_to_end(&mut target)?;
            replacing(path, || symlink(OsStr::from_bytes(&target), path))?;
            fs::symlink_metadata(path)?
        } else {
            let mode = if kind == FileKind::Executable {
                0o755
            } else {
                0o644
            };
            // Each path from the root may cost a call to the storage driver.
            let near = match path.strip_prefix(WORKSPACE) {
                Ok(relative) if self.is_in_workspace => relative,
                _ => path,
            };
            let mut file = replacing(path, || {
                OpenOptions::new()
                    .write(true)
                    .create_new(true)
                    .mode(mode)
                    .open(near)
            })?;
            if let Err(error) = copy_exactly(&mut content, size, &mut file) {
                let _ = fs::remove_file(path);
                return Err(error);
            }
            // Build tools compare these times.
            file.set_modified(UNIX_EPOCH + Duration::from_nanos(modified))?;
            file.metadata()?
        };
        if path.starts_with(WORKSPACE) {
            self.last_change = (metadata.ctime(), metadata.ctime_nsec());
        }
        self.stamps.push(stamp(&metadata));
        Ok(())
    }

    fn sync(&mut self) -> io::Result<()> {
        // A command may remove it before the next file comes.
        self.last_parent.clear();
        // An edit within the clock tick of the copy would leave the stamp as it was.
        let (seconds, nanoseconds) = self.last_change;
        let tick_end = if nanoseconds == 0 {
            (seconds, 999_999_999)
        } else {
            self.last_change
        };
        for _ in 0..2000 {
            if sys::file_clock() > tick_end {
                break;
            }
            thread::sleep(Duration::from_millis(1));
        }
        FileReply::Stamps {
            stamps: std::mem::take(&mut self.stamps),
        }
        .write_to(&mut self.output)
    }

    fn export(&mut self, top: &Path, only: &[Vec<u8>], except: &[Vec<u8>]) -> io::Result<()> {
        let mut starts: Vec<_> = only
            .iter()
            .map(|name| top.join(OsStr::from_bytes(name)))
            .collect();
        if only.is_empty() && top.is_dir() {
            starts.push(top.join(""));
        }
        starts.retain(|start| start.symlink_metadata().is_ok());
        walk(starts, &mut |path, metadata| {
            let name = path
                .strip_prefix(top)
                .unwrap_or(path)
                .as_os_str()
                .as_bytes()
                .to_vec();
            if except.iter().any(|start| name.starts_with(start)) {
                return Ok(());
            }
            let Some(kind) = kind_of(metadata) else {
                return Ok(());
            };
            FileReply::Entry {
                path: name,
                kind,
                size: metadata.len(),
                stamp: metadata.mtime().try_into().unwrap_or(0),
            }
            .write_to(&mut self.output)?;
            if kind == FileKind::Link {
                return self
                    .output
                    .write_all(fs::read_link(path)?.as_os_str().as_bytes());
            }
            open_up(path);
            copy_exactly(
                &mut BufReader::with_capacity(BUFFER, File::open(path)?.take(metadata.len())),
                metadata.len(),
                &mut self.output,
            )
        })?;
        FileReply::Done.write_to(&mut self.output)
    }

    fn fetch(&mut self, path: &Path) -> io::Result<()> {
        if let Ok(target) = fs::read_link(path) {
            let target = target.as_os_str().as_bytes();
            FileReply::Content {
                size: target.len() as u64,
            }
            .write_to(&mut self.output)?;
            return self.output.write_all(target);
        }
        open_up(path);
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        FileReply::Content { size }.write_to(&mut self.output)?;
        copy_exactly(
            &mut BufReader::with_capacity(BUFFER, file.take(size)),
            size,
            &mut self.output,
        )
    }
}

fn look(path: &Path) -> FileReply {
    let name = path.as_os_str().as_bytes().to_vec();
    let metadata = match fs::symlink_metadata(path) {
        Ok(metadata) => metadata,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return FileReply::Done,
        Err(_) => return FileReply::Unusable { path: name },
    };
    match kind_of(&metadata) {
        Some(kind) => FileReply::Entry {
            path: name,
            kind,
            size: metadata.len(),
            stamp: stamp(&metadata),
        },
        None if metadata.is_dir() => FileReply::Directory,
        None => FileReply::Unusable { path: name },
    }
}

/// A session's earlier turn may have left anything there, under any permissions.
fn clear(path: &Path) {
    if let Some(parent) = path.parent() {
        make_writable(parent);
    }
    if fs::remove_file(path).is_err()
        && fs::remove_dir_all(path).is_err()
        && path.symlink_metadata().is_ok()
    {
        make_writable(path);
        for entry in fs::read_dir(path).into_iter().flatten().flatten() {
            clear(&entry.path());
        }
        let _ = fs::remove_dir(path);
    }
}

fn make_writable(dir: &Path) {
    if let Ok(metadata) = dir.metadata() {
        let _ = fs::set_permissions(dir, fs::Permissions::from_mode(metadata.mode() | 0o700));
    }
}

fn replacing<T>(path: &Path, make: impl Fn() -> io::Result<T>) -> io::Result<T> {
    make().or_else(|_| {
        clear(path);
        make()
    })
}

fn make_directory(dir: &Path) -> io::Result<()> {
    if fs::create_dir_all(dir).is_ok() {
        return Ok(());
    }
    if let Some(parent) = dir.parent() {
        make_directory(parent)?;
        make_writable(parent);
    }
    if dir.is_dir() {
        Ok(())
    } else {
        replacing(dir, || fs::create_dir(dir))
    }
}

/// Visits all but the directories, in the order of their names.
fn walk(
    mut pending: Vec<PathBuf>,
    visit: &mut dyn FnMut(&Path, &Metadata) -> io::Result<()>,
) -> io::Result<()> {
    while let Some(path) = pending.pop() {
        let metadata = fs::symlink_metadata(&path).map_err(naming(&path))?;
        if !metadata.is_dir() {
            visit(&path, &metadata).map_err(naming(&path))?;
            continue;
        }
        open_up(&path);
        let first = pending.len();
        for entry in fs::read_dir(&path).map_err(naming(&path))? {
            pending.push(entry?.path());
        }
        pending[first..].sort_unstable_by(|one, other| other.cmp(one));
    }
    Ok(())
}

pub fn survey_tree() -> io::Result<(u64, u64)> {
    let mut files = 0;
    let mut hasher = DefaultHasher::new();
    walk(vec![TREE.into()], &mut |path, metadata| {
        files += 1;
        (path, stamp(metadata)).hash(&mut hasher);
        Ok(())
    })?;
    Ok((files, hasher.finish()))
}

/// `io::copy` would probe both ends with several system calls for every small file.
fn copy_exactly(from: &mut impl io::BufRead, mut size: u64, to: &mut impl Write) -> io::Result<()> {
    while size > 0 {
        let chunk = from.fill_buf()?;
        let count = chunk.len();
        if count == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        to.write_all(chunk)?;
        from.consume(count);
        size -= count as u64;
    }
    Ok(())
}

fn resolve(path: &[u8]) -> PathBuf {
    Path::new(WORKSPACE).join(OsStr::from_bytes(path))
}
