//! Hostile layers, each beside an honest one of the same shape.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use serde_json::json;
use tar::{EntryType, Header};

use super::formats::{Stored, digest_of};
use super::{Owner, Store};

/// Each line is a kind, a name, and the content or the target.
fn layer(entries: &str) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for line in entries.lines().map(str::trim) {
        let words: Vec<_> = line.split(' ').chain([""]).collect();
        let kind = match words[0] {
            "file" => EntryType::Regular,
            "dir" => EntryType::Directory,
            "link" => EntryType::Symlink,
            "hard" => EntryType::Link,
            "fifo" => EntryType::Fifo,
            _ => EntryType::Char,
        };
        let content = if kind.is_file() { words[2] } else { "" };
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(if kind.is_dir() { 0o555 } else { 0o644 });
        header.set_mtime(1_000_000);
        header.set_size(content.len() as u64);
        // The setters refuse what is being tried here.
        header.as_old_mut().name[..words[1].len()].copy_from_slice(words[1].as_bytes());
        if !kind.is_file() {
            header.set_link_name_literal(words[2]).unwrap();
        }
        header.set_cksum();
        archive.append(&header, content.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

fn image_of(layers: &[Vec<u8>]) -> Stored {
    let digests: Vec<_> = layers.iter().map(|layer| digest_of(layer)).collect();
    let configuration =
        json!({"architecture": "amd64", "os": "linux", "rootfs": {"diff_ids": digests}});
    Stored::of_configuration(configuration.to_string().as_bytes()).unwrap()
}

/// A store, beside a directory of the user's that has the file `secret`.
struct Machine {
    store: Store,
    top: tempfile::TempDir,
}

impl Machine {
    fn new() -> Self {
        let top = tempfile::tempdir().unwrap();
        fs::create_dir(top.path().join("user")).unwrap();
        fs::write(top.path().join("user/secret"), "theirs").unwrap();
        Self {
            store: Store::new(&top.path().join("native"), Owner::of_containers()),
            top,
        }
    }

    /// Returns its root. `USER` in an entry stands for the user's directory.
    fn add(&self, layers: &[&str]) -> io::Result<PathBuf> {
        let user = self.top.path().join("user");
        let layers: Vec<_> = layers
            .iter()
            .map(|entries| layer(&entries.replace("USER", user.to_str().unwrap())))
            .collect();
        self.add_bytes(&image_of(&layers), &layers)
    }

    fn add_bytes(&self, image: &Stored, layers: &[Vec<u8>]) -> io::Result<PathBuf> {
        let added = self.store.add(image, |place| Ok(layers[place].as_slice()));
        assert_eq!(listing(self.top.path().join("user")), "secret=theirs");
        assert_eq!(
            self.top
                .path()
                .join("user/secret")
                .metadata()
                .unwrap()
                .nlink(),
            1
        );
        assert_eq!(added.is_ok(), self.store.find(&image.id).unwrap().is_some());
        assert_eq!(listing(self.store.scratch_dir().unwrap()), "");
        added.map(|()| self.store.image_dir(image.id.digest()).join("root"))
    }

    #[track_caller]
    fn refuses(&self, layers: &[&str], words: &str) {
        let error = self.add(layers).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}

/// All but the directories, sorted.
fn listing(root: PathBuf) -> String {
    let mut found = Vec::new();
    for entry in ignore::WalkBuilder::new(&root)
        .standard_filters(false)
        .build()
        .map(Result::unwrap)
    {
        let name = entry.path().strip_prefix(&root).unwrap().display();
        match fs::read_link(entry.path()) {
            Ok(_) => found.push(format!("{name}@")),
            Err(_) if entry.path().is_dir() => {}
            Err(_) => found.push(format!(
                "{name}={}",
                fs::read_to_string(entry.path()).unwrap()
            )),
        }
    }
    found.sort();
    found.join(" ")
}

#[test]
fn a_link_leads_within_the_image_and_never_out_of_it() {
    let machine = Machine::new();
    let honest = [
        "dir run\n dir var\n link var/run /run\n link lib ../../run",
        "file var/run/a 1\n file ./lib/b 2\n hard /c lib/b",
    ];
    assert_eq!(
        listing(machine.add(&honest).unwrap()),
        "c=2 lib@ run/a=1 run/b=2 var/run@"
    );

    machine.refuses(&["file ../../../../user/secret mine"], "has `..` in it");
    machine.refuses(&["hard mine ../../../../user/secret"], "has `..` in it");
    machine.refuses(&["hard mine USER/secret"], "No such file");
    machine.refuses(&["link out USER\n hard mine out/secret"], "No such file");
    for hostile in [
        ["link out USER", "file out/secret mine\n file out/new mine"],
        [
            "link out ../../../../user",
            "file out/secret mine\n dir out/new",
        ],
        ["link out USER/secret", "file out mine"],
        ["link out USER/secret", "hard again out\n file again mine"],
        ["link out USER", "file out/.wh.secret"],
        ["link out USER", "file out/.wh..wh..opq"],
        ["link out USER", "file .wh.out"],
    ] {
        machine.add(&hostile).unwrap();
    }
}

#[test]
fn a_whiteout_hides_what_lies_beneath_its_layer_and_nothing_else() {
    let machine = Machine::new();
    let lower = "file gone 1\n file tree/deep/a 1\n file opaque/old 1\n file opaque/both/old 1\n file kept 1";
    let upper = "file .wh.gone\n file .wh.tree\n file opaque/both/new 2\n file opaque/.wh..wh..opq\n file own 2\n file .wh.own";
    assert_eq!(
        listing(machine.add(&[lower, upper]).unwrap()),
        "kept=1 opaque/both/new=2 own=2"
    );
    for name in [".wh.", ".wh..", "a/.wh..."] {
        machine.refuses(&[lower, &format!("file {name}")], "whiteout of no file");
    }
}

#[test]
fn devices_and_fifos_are_left_out() {
    let root = Machine::new();
    let image = root.add(&[
        "file dev/mem old\n file a 1",
        "device dev/mem\n fifo etc/passwd",
    ]);
    assert_eq!(listing(image.unwrap()), "a=1");
}

#[test]
fn images_share_files_and_a_later_layer_leaves_the_earlier_image_as_it_was() {
    let machine = Machine::new();
    let lower = "dir closed\n file closed/same 1\n file changed 1\n file replaced/a 1";
    let base = machine.add(&[lower]).unwrap();
    let image = machine
        .add(&[
            lower,
            "file changed 2\n file replaced 2\n file closed/new 2",
        ])
        .unwrap();
    let [first, second] = [&base, &image].map(|root| root.join("closed/same").metadata().unwrap());
    assert!(first.ino() == second.ino() && first.mtime() == 1_000_000);
    assert_eq!(listing(base), "changed=1 closed/same=1 replaced/a=1");
    assert_eq!(
        listing(image),
        "changed=2 closed/new=2 closed/same=1 replaced=2"
    );
}

#[test]
fn a_layer_that_is_cut_changed_or_too_large_adds_nothing() {
    let machine = Machine::new();
    let refuses = |named: &Vec<u8>, given: Vec<u8>, words: &str| {
        let added = machine.add_bytes(&image_of(std::slice::from_ref(named)), &[given]);
        let error = added.unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    };
    let honest = layer("file a content");
    refuses(&honest, layer("file a changed"), "should have sha256:");
    refuses(&honest, honest[..515].into(), "ends in the middle");

    let with_size = |kind, size: u64| {
        let mut header = Header::from_byte_slice(&honest[..512]).clone();
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_cksum();
        [header.as_bytes().as_slice(), &vec![b'a'; 3 << 20]].concat()
    };
    refuses(
        &honest,
        with_size(EntryType::Regular, 1 << 40),
        "it is larger than",
    );
    refuses(
        &honest,
        with_size(EntryType::GNULongName, 1 << 40),
        "a header of more than 1 MiB",
    );
    let compressed = zstd::encode_all(honest.as_slice(), 1).unwrap();
    let root = machine.add_bytes(&image_of(&[honest]), &[compressed]);
    assert_eq!(listing(root.unwrap()), "a=content");
}
