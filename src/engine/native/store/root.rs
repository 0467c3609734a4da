//! An image's files, reached as its container would reach them: a link, even an absolute one, stays inside.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

pub struct Root(OwnedFd);

impl Root {
    pub fn open(dir: &Path) -> io::Result<Self> {
        Ok(Self(File::open(dir)?.into()))
    }

    fn open_within(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS | ResolveFlags::NO_XDEV;
        let path = Path::new("/").join(path);
        loop {
            match rustix::fs::openat2(
                &self.0,
                &path,
                flags | OFlags::CLOEXEC,
                Mode::empty(),
                within,
            ) {
                // The kernel gives up on `..` when anything on the machine is renamed meanwhile.
                Err(Errno::AGAIN) => {}
                opened => return Ok(opened?),
            }
        }
    }

    pub fn directory(&self, path: &Path) -> io::Result<OwnedFd> {
        self.open_within(path, OFlags::RDONLY | OFlags::DIRECTORY)
    }

    pub fn has(&self, path: &str) -> bool {
        self.open_within(path.as_ref(), OFlags::PATH).is_ok()
    }

    /// Its first `limit` bytes. An image has no device and no FIFO that could be opened here.
    pub fn read(&self, path: &str, limit: usize) -> io::Result<Vec<u8>> {
        let mut content = Vec::new();
        let file = File::from(self.open_within(path.as_ref(), OFlags::RDONLY)?);
        file.take(limit as u64).read_to_end(&mut content)?;
        Ok(content)
    }

    /// The absolute path with no link in it. What the image lacks of it is taken as it is written.
    pub fn real_path(&self, path: &Path) -> io::Result<PathBuf> {
        let on_host =
            |dir: &OwnedFd| std::fs::read_link(format!("/proc/self/fd/{}", dir.as_raw_fd()));
        for start in path.ancestors() {
            let Ok(dir) = self.directory(start) else {
                continue;
            };
            let found = on_host(&dir)?;
            let real = found
                .strip_prefix(on_host(&self.0)?)
                .map_err(io::Error::other)?;
            let rest = path.strip_prefix(start).map_err(io::Error::other)?;
            if rest.iter().all(|name| name != "..") {
                return Ok(Path::new("/").iter().chain(real).chain(rest).collect());
            }
            break;
        }
        Err(io::Error::other(format!(
            "the image has no place for {}",
            path.display()
        )))
    }
}
