//! A container's description, in the form that the jailer reads. The jailer is compiled with this file too.

use std::io::{self, Read};

use crate::wire::codec::Codec;

/// In a container's directory.
pub const FILE: &str = "plan";
/// In the engine's directory: what is to be deleted.
pub const TRASH: &str = "trash";

/// Declares a struct together with its encoding: the fields in order.
macro_rules! encoded {
    ($($(#[$doc:meta])* struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $kind:ty,)* })*) => {$(
        $(#[$doc])*
        pub struct $name {
            $($(#[$field_doc])* pub $field: $kind,)*
        }

        impl Codec for $name {
            fn encode(&self, out: &mut Vec<u8>) {
                $(self.$field.encode(out);)*
            }

            fn decode(input: &mut dyn Read) -> io::Result<Self> {
                Ok(Self { $($field: Codec::decode(input)?,)* })
            }
        }
    )*};
}

encoded! {
    /// A relative path of the host's starts at the engine's directory.
    struct Plan {
        /// Its ID, for whoever makes an image of a build.
        image: String,
        groups: Vec<Group>,
        /// Each is made, with this mode, unless it is there.
        directories: Vec<(String, u32)>,
        /// The directories that are locked for as long as the container runs, so that nothing removes them.
        held: Vec<String>,
        /// The flags for `clone`.
        namespaces: u64,
        /// The container's one user and group, and the uid and gid that the host knows them by.
        id: u32,
        host_ids: (u32, u32),
        hostname: String,
        sysctls: Vec<(String, String)>,
        /// The root comes first.
        mounts: Vec<Mount>,
        masked_paths: Vec<String>,
        read_only_paths: Vec<String>,
        /// A bit for each that is kept.
        capabilities: u64,
        /// Each instruction is a `struct sock_filter`.
        filter: Vec<u64>,
        argv: Vec<String>,
        env: Vec<String>,
    }

    /// A control group to make and join. Version 1 has one for each controller.
    struct Group {
        dir: String,
        is_version_2: bool,
        /// Each file, and what is written to it.
        settings: Vec<(String, String)>,
    }

    /// As the OCI runtime specification has it.
    struct Mount {
        kind: String,
        source: String,
        destination: String,
        options: Vec<String>,
    }
}
