//! Chooses what to leave out when a turn made more new files than a set of changes can hold.
//!
//! The most populous new directory goes first, so that a cache or a data set doesn't crowd out the work.

use std::collections::{HashMap, HashSet};

use crate::workspace::path::RelPath;

const MAX_NEW_FILES: usize = 200_000;
const MAX_NEW_NAME_BYTES: usize = 32 << 20;
/// Past this, a file counts for the nearest directory above it that is known.
const MAX_DIRECTORIES: usize = 50_000;
const MAX_DEPTH: usize = 16;
const TOP: usize = 0;

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub files: usize,
    name_bytes: usize,
}

impl Tally {
    fn add(&mut self, path: &RelPath) {
        self.files += 1;
        self.name_bytes += path.as_bytes().len();
    }

    pub fn fits(self) -> bool {
        self.files <= MAX_NEW_FILES && self.name_bytes <= MAX_NEW_NAME_BYTES
    }

    /// Its share of the tighter limit, in files.
    fn weight(self) -> usize {
        self.files
            .max(self.name_bytes / (MAX_NEW_NAME_BYTES / MAX_NEW_FILES))
    }
}

#[derive(Default)]
struct Directory {
    children: HashMap<Vec<u8>, usize>,
    /// The new files that are in no child.
    direct: Tally,
    beneath: Tally,
    /// Some of `direct` are really in children that there was no room to count.
    has_uncounted_children: bool,
}

/// How many new files each directory has.
pub struct Census {
    directories: Vec<Directory>,
}

/// New files that are left out together.
pub struct Crowd {
    /// With a slash at its end, or empty for the top of the workspace.
    pub directory: Vec<u8>,
    pub tally: Tally,
    place: usize,
    has_children: bool,
}

/// The crowds that are left out, the largest first.
pub struct LeftOut {
    census: Census,
    pub crowds: Vec<Crowd>,
    places: HashSet<usize>,
}

fn directories_of(path: &RelPath) -> impl Iterator<Item = &[u8]> {
    let mut names = path.as_bytes().split(|byte| *byte == b'/');
    names.next_back();
    names.take(MAX_DEPTH)
}

impl Default for Census {
    fn default() -> Self {
        Self {
            directories: vec![Directory::default()],
        }
    }
}

impl Census {
    pub fn add(&mut self, path: &RelPath) {
        let mut place = TOP;
        self.directories[place].beneath.add(path);
        for (depth, name) in directories_of(path).enumerate() {
            // One huge tree must not use up the room for those beside it.
            let room = if depth < 2 {
                2 * MAX_DIRECTORIES
            } else {
                MAX_DIRECTORIES
            };
            let next = self.directories.len();
            place = match self.directories[place].children.get(name) {
                Some(child) => *child,
                None if next < room => {
                    self.directories[place].children.insert(name.into(), next);
                    self.directories.push(Directory::default());
                    next
                }
                None => {
                    self.directories[place].has_uncounted_children = true;
                    break;
                }
            };
            self.directories[place].beneath.add(path);
        }
        self.directories[place].direct.add(path);
    }

    pub fn total(&self) -> Tally {
        self.directories[TOP].beneath
    }

    /// `existing` has the directories that were sent, each with a slash at its end.
    pub fn leave_out(self, existing: &HashSet<Vec<u8>>) -> LeftOut {
        let mut candidates = self.crowds(existing);
        candidates.sort_by(|a, b| {
            b.tally
                .weight()
                .cmp(&a.tally.weight())
                .then(a.directory.cmp(&b.directory))
        });
        let mut rest = self.total();
        let mut crowds = Vec::new();
        let mut places = HashSet::new();
        for crowd in candidates {
            if rest.fits() {
                break;
            }
            rest.files -= crowd.tally.files;
            rest.name_bytes -= crowd.tally.name_bytes;
            let mut unvisited = vec![crowd.place];
            while let Some(place) = unvisited.pop() {
                places.insert(place);
                if crowd.has_children {
                    unvisited.extend(self.directories[place].children.values());
                }
            }
            crowds.push(crowd);
        }
        LeftOut {
            census: self,
            crowds,
            places,
        }
    }

    /// Divides all the new files into crowds. A new directory is one crowd, unless one part has a quarter of it.
    fn crowds(&self, existing: &HashSet<Vec<u8>>) -> Vec<Crowd> {
        let mut crowds = Vec::new();
        let mut unvisited = vec![(TOP, Vec::new())];
        while let Some((place, name)) = unvisited.pop() {
            let directory = &self.directories[place];
            let parts = directory
                .children
                .values()
                .map(|child| self.directories[*child].beneath);
            let direct = (!directory.has_uncounted_children).then_some(directory.direct);
            let has_large_part = parts
                .chain(direct)
                .any(|part| part.files * 4 > directory.beneath.files);
            if place != TOP && !existing.contains(&name) && !has_large_part {
                crowds.push(Crowd {
                    directory: name,
                    tally: directory.beneath,
                    place,
                    has_children: true,
                });
                continue;
            }
            for (child_name, child) in &directory.children {
                unvisited.push((*child, [&name, child_name.as_slice(), b"/"].concat()));
            }
            if directory.direct.files > 0 {
                crowds.push(Crowd {
                    directory: name,
                    tally: directory.direct,
                    place,
                    has_children: false,
                });
            }
        }
        crowds
    }
}

impl LeftOut {
    pub fn has(&self, path: &RelPath) -> bool {
        let mut place = TOP;
        for name in directories_of(path) {
            let Some(child) = self.census.directories[place].children.get(name) else {
                break;
            };
            place = *child;
        }
        self.places.contains(&place)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names of the crowds that go, which must not take `work` along.
    fn left_out(name_of: fn(usize) -> String, work: &str) -> Vec<String> {
        let path = |name: String| RelPath::new(name).unwrap();
        let mut census = Census::default();
        for number in 0..201_000 {
            census.add(&path(name_of(number)));
        }
        census.add(&path(work.into()));
        let left_out = census.leave_out(&[b"src/".to_vec()].into());
        assert!(left_out.has(&path(name_of(0))) && !left_out.has(&path(work.into())));
        left_out
            .crowds
            .iter()
            .map(|crowd| String::from_utf8_lossy(&crowd.directory).into())
            .collect()
    }

    #[test]
    fn the_crowd_goes_and_the_work_beside_it_stays() {
        assert_eq!(
            left_out(
                |number| format!("app/deps/{}/lib/{number}", number / 2),
                "app/main.py"
            ),
            ["app/deps/"]
        );
        assert_eq!(
            left_out(|number| format!("src/gen/{number}"), "src/new.py"),
            ["src/gen/"]
        );
        assert_eq!(left_out(|number| format!("{number}"), "src/new.py"), [""]);
    }
}
