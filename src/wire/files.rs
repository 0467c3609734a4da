//! The conversation on the files stream: a request, then its replies, strictly in turn.

use super::codec::wire_enum;

wire_enum! {
    #[derive(Copy)]
    FileKind {
        0 File,
        1 Executable,
        /// Its content is its target.
        2 Link,
    }
}

wire_enum! {
    /// Relative paths start at the workspace.
    FileRequest {
        /// Followed by `size` bytes. It replaces what is there, and has no reply.
        0 Put { path: Vec<u8>, kind: FileKind, size: u64, modified: u64 },
        /// Has no reply.
        1 MakeDirectory { path: Vec<u8> },
        /// Answered by `Stamps`.
        2 Sync,
        /// Answered by an `Entry` or `Unusable` for each file outside `.git` and these directories, then `Done`.
        3 List { except: Vec<Vec<u8>> },
        /// Answered by a `Content` for each path.
        4 Fetch { paths: Vec<Vec<u8>> },
        /// Answered by an `Entry` and its content for each file beneath `path`, then `Done`. Its `stamp`
        /// is the time of the last write, in seconds. `only` has names, and `except` beginnings of names.
        5 Export { path: Vec<u8>, only: Vec<Vec<u8>>, except: Vec<Vec<u8>> },
        /// Has no reply.
        6 Remove { path: Vec<u8> },
        /// Answered by an `Entry` for a file, `Directory`, `Unusable`, or `Done` if nothing is there.
        7 Look { path: Vec<u8> },
        /// Has no reply. It replaces a file, and no directory. If it fails, `from` is removed.
        8 Rename { from: Vec<u8>, to: Vec<u8> },
        /// As `List`, with `.git` too. It removes the empty directories, and makes the others as new ones are.
        9 Survey,
    }
}

wire_enum! {
    /// A stamp changes whenever its file does, so unchanged files are never read back.
    FileReply {
        /// One for each `Put` since the last `Sync`, in order.
        0 Stamps { stamps: Vec<u64> },
        1 Entry { path: Vec<u8>, kind: FileKind, size: u64, stamp: u64 },
        /// A socket, a FIFO, or a directory too deep to enter.
        2 Unusable { path: Vec<u8> },
        3 Done,
        /// Followed by `size` bytes.
        4 Content { size: u64 },
        /// May replace any reply.
        5 Failed { reason: String },
        6 Directory,
    }
}
